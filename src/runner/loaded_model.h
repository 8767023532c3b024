#pragma once

#include <set>

#include "models/lora/slots.h"
#include "models/open_model.h"
#include "models/weight_update.h"
#include "plan/recorder.h"
#include "runner/backend.h"

namespace tenon {

/// A model, and the device memory of its weights, computed tensors and adapters. It can be recorded before it has been
/// loaded.
class LoadedModel {
 public:
  /// Checks all that can be checked without reading the weights.
  LoadedModel(const Backend& backend, const EngineOptions& options, Rank rank, const Warn& warn,
              const LoraSettings& lora = {});

  const Model& model() const { return *opened_.model; }
  const ModelTraits& traits() const { return traits_; }
  DType dtype() const { return dtype_; }
  DType cache_dtype() const { return cache_dtype_; }

  /// `Model::forward`. `token_slots` is int32 [T] on the device: each token's adapter slot, or -1 for none. Without it,
  /// the calls are the base model's alone.
  void forward(CallSink& sink, const Batch& batch, const Tensor& hidden, const Tensor& token_slots = {}) const;

  /// Makes the weights placeholders of a recording, and gives the computed tensors their shapes.
  void lend_to(Recorder& recorder, int64_t max_positions);
  /// Gives each weight the packing that all its providers in that recording accept, and takes the weights out of the
  /// recording's `lifetimes`.
  void adopt_packings(const Recorder& recorder, std::vector<Lifetime>& lifetimes);
  /// With the adapters' slots.
  int64_t weight_bytes() const { return bytes_of(weights_) + slots_.bytes(); }
  int64_t computed_bytes() const;

  /// A copy that follows the head's weights, and changes no result. There is one if a provider of the recording reads
  /// it, unless it is dropped before `load`.
  const Int8Head& int8_head() const { return int8_head_; }
  int64_t int8_head_bytes() const {
    return int8_head_.codes ? int8_head_.codes.bytes() + int8_head_.measures.bytes() : 0;
  }
  void drop_int8_head() { int8_head_ = {}; }

  /// Before `load`: tells checkpoints of one shape apart.
  size_t fingerprint() const;
  void load(int64_t max_positions, const Progress& progress);

  /// These two are safe to call from any thread, at any time.
  LoraFactors read_adapter(const std::filesystem::path& folder) const {
    return read_lora_factors(folder, *slots_.target());
  }
  std::shared_ptr<const LoraAdapter> share_of(const LoraFactors& whole) const {
    return take_lora_share(whole, slots_.target());
  }
  /// Steps that are already queued see the slot's old adapter, and are waited for. Plans stay valid.
  void put_adapter(int64_t slot, std::shared_ptr<const LoraAdapter> adapter) {
    slots_.put(slot, std::move(adapter), *backend_->kernels);
  }

  bool has_tied_head() const;
  /// Throws what update_weights would.
  void check_update(std::span<const NamedTensor> tensors) const;
  /// Replaces some or all weights in place, after the steps that are already queued, and waits. Plans stay valid.
  /// Whatever wrote the tensors must have finished. If it throws InvalidInput, nothing has changed.
  void update_weights(std::span<const NamedTensor> tensors);

  /// Frees the device memory. Level 1 keeps the weights on the host, and level 2 only the untrained ones. Plans become
  /// invalid.
  void sleep(int level);
  /// Takes the memory again, with the adapters in their slots. If there is too little, it throws and sleeps on.
  void wake_up();
  bool is_asleep() const { return is_asleep_; }
  /// Empty, but after a sleep of level 2 until every weight has been updated.
  std::string why_incomplete() const;

 private:
  void save_untrained_weights();
  void shape_computed_tensors(int64_t max_positions);
  /// Fills all but the int8 head, which needs the weights.
  std::vector<Buffer> place_computed_tensors();
  void fill_int8_head() const;

  const Backend* backend_;
  OpenModel opened_;
  ModelTraits traits_;
  DType dtype_;
  DType cache_dtype_;
  WeightTable weights_;
  std::vector<ComputedTensor> computed_;
  Int8Head int8_head_;
  LoraSlots slots_;
  Buffer weight_memory_;  ///< The host's, during a sleep of level 1.
  std::vector<Buffer> computed_memory_;
  bool is_asleep_ = false;
  std::set<const Weight::Part*> forgotten_;
  std::vector<std::pair<const Tensor*, Buffer>> untrained_;  ///< On the host, during a sleep of level 2.
};

}  // namespace tenon
