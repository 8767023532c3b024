#pragma once

#include "speculation/model_drafter.h"

namespace tenon {

/// Leaves the drafts to the model's own MtpHead, which the runner queues as the first part of a step.
class MtpDrafter final : public ModelDrafter {
 public:
  void draft(std::span<const Chunk> /*chunks*/) override {}
  bool needs_last_tokens() const override { return false; }
};

}  // namespace tenon
