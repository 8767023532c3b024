#pragma once

#include <gtest/gtest.h>

#include <filesystem>

#include "core/element.h"
#include "plan/modules.h"

namespace tenon {

/// Runs on each device, and is skipped on one that this machine lacks.
class DeviceTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;

  /// A tensor on the device that lives as long as the test.
  Tensor upload(DType dtype, const Dims& shape, const std::vector<double>& values);
  std::vector<double> download(const Tensor& contiguous);

  Registry registry;
  Device* device = nullptr;
  std::unique_ptr<Stream> stream;

 private:
  std::vector<Buffer> buffers_;
};

#define TENON_TEST_ON_EACH_DEVICE(Suite) \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("cpu", "cuda"), [](const auto& device) { return device.param; })

/// A temporary folder with the config.json of a small Qwen3, for dummy weights.
class TinyModel {
 public:
  TinyModel();
  TinyModel(const TinyModel&) = delete;
  TinyModel& operator=(const TinyModel&) = delete;
  ~TinyModel() { std::filesystem::remove_all(folder); }

  std::filesystem::path folder;
};

/// The message of the InvalidInput that `action` throws.
std::string refusal_from(const std::function<void()>& action);

testing::AssertionResult mentions(const std::string& message, std::initializer_list<std::string_view> parts);

}  // namespace tenon
