#include "runner/loaded_model.h"

#include <algorithm>

#include "models/config.h"
#include "ops/fused/linear_pick.h"
#include "plan/plan.h"
#include "runner/speculation_settings.h"

namespace tenon {
namespace {

bool wants_float8_cache(const EngineOptions& options) {
  return options.kv_cache_dtype == "fp8" || options.kv_cache_dtype == "fp8_e4m3";
}

Extras extras_for(const EngineOptions& options) {
  return {.mtp = SpeculationSettings::of(options.speculative_config).method == SpeculationSettings::Method::kMtp,
          .cache_scales = wants_float8_cache(options)};
}

DType cache_dtype_for(const EngineOptions& options, DType dtype) {
  if (wants_float8_cache(options)) return DType::kFloat8E4M3;
  require(options.kv_cache_dtype == "auto" || options.kv_cache_dtype == name_of(dtype),
          "kv_cache_dtype (--kv-cache-dtype) must be auto, fp8, fp8_e4m3 or the model's {}, got '{}'", dtype,
          options.kv_cache_dtype);
  return dtype;
}

}  // namespace

LoadedModel::LoadedModel(const Backend& backend, const EngineOptions& options, Rank rank, const Warn& warn,
                         const LoraSettings& lora)
    : backend_(&backend),
      opened_(open_model(options.model, options.load_format, options.seed, warn, options.hf_overrides, rank,
                         options.quantization, extras_for(options))),
      traits_(opened_.model->traits()),
      dtype_(options.dtype == "auto" ? traits_.dtype : parse_float_dtype(options.dtype)),
      cache_dtype_(cache_dtype_for(options, dtype_)),
      weights_(opened_.model->weight_table()),
      slots_(*backend.device, {lora, dtype_, opened_.model->lora_sites(), opened_.unused}) {}

void LoadedModel::forward(CallSink& sink, const Batch& batch, const Tensor& hidden, const Tensor& token_slots) const {
  AdaptedSink adapted(sink, slots_, token_slots);
  model().forward(token_slots ? adapted : sink, batch, hidden);
}

void LoadedModel::lend_to(Recorder& recorder, int64_t max_positions) {
  for (const Weight& weight : weights_) {
    *weight.tensor = recorder.temporary(weight.dtype.value_or(dtype_), weight.shape());
    weight.tensor->immutable = true;
  }
  shape_computed_tensors(max_positions);
  if (const Tensor* head = model().head().plain_weight()) {
    int8_head_ = {backend_->unplaced(DType::kInt8, head->shape),
                  backend_->unplaced(DType::kFloat32, {head->shape[0], ops::RoundRowsToInt8::kMeasures})};
    int8_head_.codes.immutable = int8_head_.measures.immutable = true;
  }
}

void LoadedModel::adopt_packings(const Recorder& recorder, std::vector<Lifetime>& lifetimes) {
  const std::vector<const Packing*> packings = recorder.agreed_packings();
  for (const Weight& weight : weights_) {
    weight.tensor->packing = packings[weight.tensor->placeholder];
    lifetimes[weight.tensor->placeholder] = {};
  }
  const auto reads_int8_head = [](const Recorder::Step& step) { return step.call.name() == ops::LinearPick::kName; };
  if (std::ranges::none_of(recorder.steps(), reads_int8_head)) drop_int8_head();
}

int64_t LoadedModel::computed_bytes() const {
  int64_t bytes = 0;
  for (const ComputedTensor& computed : computed_) bytes += computed.tensor->bytes();
  return bytes;
}

// Of the number of weights, and the first values of the first and the last plain ones.
size_t LoadedModel::fingerprint() const {
  constexpr int64_t kSampled = 64;
  std::string bytes = std::to_string(weights_.size());
  const auto is_plain = [](const Weight& weight) { return !weight.dtype && !weight.parts.front().recipe; };
  for (const Weight* weight : {&*std::find_if(weights_.begin(), weights_.end(), is_plain),
                               &*std::find_if(weights_.rbegin(), weights_.rend(), is_plain)}) {
    const Weight::Part& part = weight->parts.front();
    std::vector<float> values(std::min(kSampled, part.shape.product()));
    opened_.source->read(part.name, 0,
                         Tensor::contiguous(host_device(), values.data(), DType::kFloat32, {std::ssize(values)}));
    bytes.append(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float));
  }
  return std::hash<std::string>()(bytes);
}

void LoadedModel::load(int64_t max_positions, const Progress& progress) {
  Stream& stream = *backend_->kernels;
  weight_memory_ = load_weights(weights_, *opened_.source, stream, progress);
  opened_.source.reset();
  shape_computed_tensors(max_positions);
  computed_memory_ = place_computed_tensors();
  fill_int8_head();
  slots_.allocate(stream);
}

bool LoadedModel::has_tied_head() const { return tenon::has_tied_head(weights_); }

void LoadedModel::check_update(std::span<const NamedTensor> tensors) const {
  require(!is_asleep_, "update_weights: the model is asleep; call wake_up first");
  WeightUpdate(weights_, opened_.unused, tensors);
}

void LoadedModel::update_weights(std::span<const NamedTensor> tensors) {
  require(!is_asleep_, "update_weights: the model is asleep; call wake_up first");
  if (weight_memory_.data() == nullptr) throw Error("update_weights: the model has not been loaded");
  const WeightUpdate update(weights_, opened_.unused, tensors);
  Stream& stream = *backend_->kernels;
  // Choosing the copies' providers can refuse too, so it comes before the first write.
  Selector selector = backend_->selector;
  Recorder recorder(*backend_->device, selector);
  update.record_copies(recorder);
  Plan copies(recorder, stream, Plan::Replay::kDirect);
  Buffer staging;
  std::vector<std::pair<StagedWrite, Plan>> staged;
  for (const StagedWrite& write : update.staged_writes(staging)) {
    Recorder copy(*backend_->device, selector);
    copy.call(write.copy);
    staged.emplace_back(write, Plan(copy, stream, Plan::Replay::kDirect));
  }
  Arena arena(*backend_->device, stream);
  copies.run(arena);
  for (auto& [write, copy] : staged) {
    copy.run(arena);
    store_rows(*write.weight, write.first_row, write.copy.self, stream);
  }
  update.write_through_host(stream);
  // A step's kernels may read weights before the kernels ahead of them have ended.
  stream.synchronize();
  for (const Weight::Part* part : update.parts()) forgotten_.erase(part);
  if (update.writes_to(model().head().plain_weight())) fill_int8_head();
}

void LoadedModel::sleep(int level) {
  require(level == 1 || level == 2, "sleep: level must be 1 or 2, got {}", level);
  std::set<const Weight::Part*> parts;
  for (const Weight& weight : weights_) {
    if (!weight.is_trained) continue;
    for (const Weight::Part& part : weight.parts) {
      require(level == 1 || is_updatable(weight, part),
              "sleep: level 2 would discard {}, which is quantised and so cannot be updated; use level 1", part.name);
      parts.insert(&part);
    }
  }
  Stream& stream = *backend_->kernels;
  stream.synchronize();
  if (level == 2) {
    if (weight_memory_.data() != nullptr) save_untrained_weights();
    forgotten_ = std::move(parts);
    weight_memory_ = {};
  } else if (!is_asleep_ && !backend_->is_host()) {
    Buffer copy = host_device().allocate(weight_memory_.bytes());
    stream.download(copy.data(), weight_memory_.data(), copy.bytes());
    stream.synchronize();
    weight_memory_ = std::move(copy);
  }
  computed_memory_.clear();
  slots_.release();
  is_asleep_ = true;
}

void LoadedModel::save_untrained_weights() {
  Stream& stream = *backend_->kernels;
  untrained_.clear();
  for (const Weight& weight : weights_) {
    if (weight.is_trained) continue;
    const Buffer& copy =
        untrained_.emplace_back(weight.tensor, host_device().allocate(weight.tensor->span_bytes())).second;
    // After a sleep of level 1, the memory is the host's.
    const std::byte* const values = weight_memory_.data() + (weight.tensor->data() - weights_.front().tensor->data());
    if (is_asleep_) {
      std::copy_n(values, copy.bytes(), copy.data());
    } else {
      stream.download(copy.data(), values, copy.bytes());
    }
  }
  stream.synchronize();
}

void LoadedModel::wake_up() {
  if (!is_asleep_) return;
  Stream& stream = *backend_->kernels;
  const bool has_copy = weight_memory_.data() != nullptr;
  const bool stays = has_copy && backend_->is_host();
  // Locals hold the memory until all of it has been had.
  Buffer weights = stays ? Buffer() : place_weights(weights_);
  std::vector<Buffer> computed = place_computed_tensors();
  slots_.allocate(stream);
  if (has_copy && !stays) stream.upload(weights.data(), weight_memory_.data(), weights.bytes());
  for (const auto& [tensor, copy] : untrained_) stream.upload(tensor->data(), copy.data(), copy.bytes());
  stream.synchronize();
  untrained_.clear();
  if (!stays) weight_memory_ = std::move(weights);
  computed_memory_ = std::move(computed);
  fill_int8_head();
  is_asleep_ = false;
}

std::string LoadedModel::why_incomplete() const {
  if (forgotten_.empty()) return {};
  std::set<std::string_view> names;
  for (const Weight::Part* part : forgotten_) names.insert(part->name);
  return text("sleep of level 2 discarded the weights, and update_weights has yet to give {} of them, such as {}",
              names.size(), *names.begin());
}

std::vector<Buffer> LoadedModel::place_computed_tensors() {
  Stream& stream = *backend_->kernels;
  std::vector<Buffer> buffers;
  for (const auto& [tensor, dtype, shape, fill] : computed_) {
    buffers.push_back(backend_->place(*tensor));
    const Buffer staging = host_device().allocate(tensor->bytes());
    fill(Tensor::contiguous(host_device(), staging.data(), dtype, shape));
    stream.upload(tensor->data(), staging.data(), tensor->bytes());
    stream.synchronize();
  }
  for (Tensor* tensor : {&int8_head_.codes, &int8_head_.measures}) {
    if (*tensor) buffers.push_back(backend_->place(*tensor));
  }
  return buffers;
}

void LoadedModel::fill_int8_head() const {
  if (!int8_head_.codes) return;
  ops::RoundRowsToInt8 rounding{*model().head().plain_weight(), int8_head_.codes, int8_head_.measures};
  rounding.codes.immutable = rounding.measures.immutable = false;
  Stream& stream = *backend_->kernels;
  Selector selector = backend_->selector;
  Recorder recorder(*backend_->device, selector);
  recorder.call(rounding);
  Plan plan(recorder, stream, Plan::Replay::kDirect);
  Arena arena(*backend_->device, stream);
  plan.run(arena);
  stream.synchronize();
}

void LoadedModel::shape_computed_tensors(int64_t max_positions) {
  computed_ = opened_.model->computed_tensors(max_positions);
  for (const ComputedTensor& computed : computed_) {
    *computed.tensor = backend_->unplaced(computed.dtype, computed.shape);
    computed.tensor->immutable = true;
  }
}

}  // namespace tenon
