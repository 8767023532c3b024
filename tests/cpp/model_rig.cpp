#include "model_rig.h"

#include <barrier>
#include <cstring>
#include <future>

#include "ops/copy.h"

namespace tenon {
namespace {

constexpr int64_t kRigPageSize = 16;

class ThreadGroup final : public ProcessGroup {
 public:
  explicit ThreadGroup(int count) : sources_(count), barrier_(count) {
    rank.count = count;
    set_process_group(this);
  }
  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;
  ~ThreadGroup() override { set_process_group(nullptr); }

  void all_gather(void* target, const void* source, int64_t bytes) override {
    sources_[own_index] = source;
    barrier_.arrive_and_wait();
    for (int i = 0; i < rank.count; ++i) std::memcpy(static_cast<std::byte*>(target) + i * bytes, sources_[i], bytes);
    barrier_.arrive_and_wait();
  }

  static inline thread_local int own_index = 0;

 private:
  std::vector<const void*> sources_;
  std::barrier<> barrier_;
};

}  // namespace

EngineOptions rig_options(const TemporaryFolder& model, const std::string& device, const std::string& dtype) {
  EngineOptions options{.model = model.folder, .device = device, .dtype = dtype, .strict = true, .deterministic = true};
  // MetaX's default selection gives these to libraries that need PyTorch.
  if (device == "metax") {
    options.ops_json = R"({"argmax": {"implementations": [0]}, "index_select": {"implementations": [0]},
        "flash_attn_varlen_func": {"implementations": [0]}, "flash_attn_with_kvcache": {"implementations": [0]}})";
  }
  return options;
}

ModelRig::ModelRig(const EngineOptions& options, const LoraSettings& lora, Rank rank)
    : backend(options, {}),
      model(
          backend, options, rank, [](const std::string& /*warning*/) {}, lora),
      arena_(*backend.device, *backend.kernels) {
  make_batch();
  Recorder recorder(*backend.device, backend.selector);
  model.lend_to(recorder, kRigPageSize);
  record(recorder, /*has_adapters=*/false);
  if (lora.max_loras > 0) record(recorder, /*has_adapters=*/true);
  std::vector<Lifetime> lifetimes = recorder.lifetimes();
  model.adopt_packings(recorder, lifetimes);
  model.load(kRigPageSize, {});
}

Tensor ModelRig::on_device(DType dtype, const Dims& shape, const std::vector<double>& values) {
  Tensor tensor = backend.unplaced(dtype, shape);
  buffers_.push_back(backend.place(tensor));
  if (!values.empty()) upload(tensor, values);
  return tensor;
}

void ModelRig::upload(const Tensor& target, const std::vector<double>& values) const {
  const Buffer host = host_device().allocate(target.bytes());
  set_all(Tensor::contiguous(host_device(), host.data(), target.dtype, target.shape), values);
  backend.kernels->upload(target.data(), host.data(), host.bytes());
  backend.kernels->synchronize();
}

// Each prompt has one page, and keeps no recurrent state.
void ModelRig::make_batch() {
  using enum DType;
  const int64_t prompts = std::ssize(kLengths);
  std::vector<double> ids;
  std::vector<double> positions;
  std::vector<double> places;
  std::vector<double> pages;
  std::vector<double> starts = {0};
  for (int64_t prompt = 0; prompt < prompts; ++prompt) {
    for (int64_t position = 0; position < kLengths[prompt]; ++position) {
      ids.push_back(static_cast<double>(std::ssize(ids) * 37 % model.traits().vocab_size));
      positions.push_back(static_cast<double>(position));
      places.push_back(static_cast<double>(prompt * kRigPageSize + position));
    }
    pages.push_back(static_cast<double>(prompt));
    starts.push_back(static_cast<double>(ids.size()));
  }
  const int64_t tokens = std::ssize(ids);
  batch_.token_ids = on_device(kInt64, {tokens}, ids);
  batch_.positions = on_device(kInt64, {tokens}, positions);
  batch_.cu_seqlens_q = batch_.cu_seqlens_k = on_device(kInt32, {prompts + 1}, starts);
  batch_.seqlens_k = batch_.cu_seqlens_k.narrow(0, 0, 0);
  batch_.max_seqlen_q = batch_.max_seqlen_k = kRigPageSize;
  const PageAddresses addresses{on_device(kInt64, {tokens}, places), on_device(kInt32, {prompts, 1}, pages)};
  for (const LayerCache& layer : model.model().layer_caches()) {
    const Dims shape = {prompts, kRigPageSize, layer.num_kv_heads, layer.head_dim};
    batch_.caches.push_back(
        {on_device(model.dtype(), shape), on_device(model.dtype(), shape), addresses, layer.window});
  }
  const Tensor nowhere = on_device(kInt32, {tokens}, std::vector<double>(tokens, -1));
  for (const LayerState& layer : model.model().layer_states()) {
    batch_.states.push_back({on_device(model.dtype(), {1, layer.conv_tokens, layer.conv_channels}).move_axis(1, 2),
                             on_device(kFloat32, {1, layer.num_heads, layer.value_dim, layer.key_dim}),
                             {batch_.cu_seqlens_q, nowhere.narrow(0, 0, prompts), nowhere}});
  }
  token_slots_ = on_device(kInt32, {tokens});
  logits_ = on_device(kFloat32, {tokens, model.traits().vocab_size});
}

void ModelRig::record(Recorder& recorder, bool has_adapters) const {
  const Tensor hidden = recorder.temporary(model.dtype(), {logits_.shape[0], model.traits().hidden_size});
  model.forward(recorder, batch_, hidden, has_adapters ? token_slots_ : Tensor());
  recorder.call(ops::Copy{logits_, model.model().head().logits(recorder, hidden)});
}

std::vector<std::string_view> ModelRig::calls(bool has_adapters) {
  Recorder recorder(*backend.device, backend.selector);
  record(recorder, has_adapters);
  std::vector<std::string_view> names;
  for (const Recorder::Step& step : recorder.steps()) names.push_back(step.call.name());
  return names;
}

PromptLogits ModelRig::run(const std::vector<int>& slots) {
  const bool has_adapters = !slots.empty();
  std::vector<double> of_tokens;
  for (size_t prompt = 0; prompt < slots.size(); ++prompt)
    of_tokens.insert(of_tokens.end(), kLengths.at(prompt), slots[prompt]);
  upload(token_slots_, of_tokens);
  if (!plans_.contains(has_adapters)) {
    Recorder recorder(*backend.device, backend.selector);
    record(recorder, has_adapters);
    plans_.try_emplace(has_adapters, recorder, *backend.kernels, Plan::Replay::kGraph);
  }
  plans_.at(has_adapters).run(arena_);
  std::vector<float> all(logits_.numel());
  backend.kernels->download(all.data(), logits_.data(), logits_.bytes());
  backend.kernels->synchronize();
  PromptLogits logits;
  for (auto next = all.begin(); const int64_t length : kLengths) {
    logits.emplace_back(next, next + length * logits_.shape[1]);
    next += length * logits_.shape[1];
  }
  return logits;
}

PromptLogits on_ranks(int count, const std::function<PromptLogits(Rank)>& body) {
  ThreadGroup group(count);
  std::vector<std::future<PromptLogits>> ranks(count);
  for (int index = 0; index < count; ++index) {
    ranks[index] = std::async(std::launch::async, [&, index] {
      ThreadGroup::own_index = index;
      return body({index, count});
    });
  }
  return ranks.front().get();
}

}  // namespace tenon
