#include "runner/followers.h"

#include <variant>

#include "core/foreign_memory.h"

namespace tenon {
namespace {

// An order is followed by a message for each array whose size it holds.
struct ShareInputs {
  PlanKey key;
};

struct LoadAdapter {
  AdapterId id;
  size_t num_modules;
  size_t num_bytes;
  size_t num_kept;
};

struct PutAdapter {
  int64_t slot;
  AdapterId id;
};

struct UpdateWeight {
  size_t name_size;
  DType dtype;
  Dims shape;
};

struct Sleep {
  int level;
};

struct WakeUp {
  bool weights;
  bool cache;
};

using Order = std::variant<PlanKey, ShareInputs, LoadAdapter, PutAdapter, UpdateWeight, Sleep, WakeUp>;
static_assert(std::is_trivially_copyable_v<Order>);

void give(const Team& team, Order order) { team.send(&order, sizeof order); }
void await_all(const Team& team) { team.least(0); }

PlanInput input_of(StepPlans& plans, const PlanKey& key) {
  const StepBuffers& buffers = plans.buffers(key.buffers);
  if (key.pending) return buffers.inputs.uploaded(*key.pending);
  return key.layers ? buffers.inputs.uploaded(*key.layers) : buffers.sampler.uploaded_targets(key.head.value());
}

class Follower {
 public:
  Follower(Team& team, Worker& worker) : team_(&team), worker_(&worker) {}

  void operator()(const ShareInputs& order) {
    Stream& copies = *worker_->backend().copies;
    const auto [exchange, bytes] = input_of(worker_->plans(), order.key);
    if (Fence* const done = done_of(order.key)) done->wait();
    team_->receive(exchange->on_host<std::byte>());
    exchange->upload(copies, bytes);
    copies.synchronize();
  }

  void operator()(const PlanKey& key) {
    worker_->plans().run(key);
    if (Fence* const done = done_of(key)) done->record();
  }

  void operator()(const LoadAdapter& order) {
    LoraFactors whole;
    whole.ranks = receive<std::vector<int32_t>>(order.num_modules);
    whole.scalings = receive<std::vector<float>>(order.num_modules);
    whole.values = receive<std::vector<std::byte>>(order.num_bytes);
    const auto kept = receive<std::vector<AdapterId>>(order.num_kept);
    std::erase_if(adapters_, [&](const auto& entry) { return std::ranges::count(kept, entry.first) == 0; });
    adapters_[order.id] = worker_->model().share_of(whole);
    await_all(*team_);
  }

  void operator()(const PutAdapter& order) { worker_->model().put_adapter(order.slot, adapters_.at(order.id)); }

  void operator()(const UpdateWeight& order) {
    const auto name = receive<std::string>(order.name_size);
    const Buffer values = host_device().allocate(order.shape.product() * size_of(order.dtype));
    team_->receive(values.data());
    const NamedTensor tensor{name, Tensor::contiguous(host_device(), values.data(), order.dtype, order.shape)};
    worker_->model().update_weights({&tensor, 1});
  }

  void operator()(const Sleep& order) {
    worker_->sleep(order.level);
    await_all(*team_);
  }

  void operator()(const WakeUp& order) {
    worker_->wake_up(order.weights, order.cache);
    await_all(*team_);
  }

 private:
  Fence* done_of(const PlanKey& key) const { return worker_->plans().buffers(key.buffers).done.get(); }

  template <class Array>
  Array receive(size_t size) {
    Array received(size, typename Array::value_type{});
    team_->receive(received.data());
    return received;
  }

  Team* team_;
  Worker* worker_;
  std::map<AdapterId, std::shared_ptr<const LoraAdapter>> adapters_;
};

}  // namespace

void Followers::share_inputs(StepPlans& plans, const PlanKey& key) const {
  if (!exist()) return;
  give(*team_, ShareInputs{key});
  const auto [exchange, bytes] = input_of(plans, key);
  team_->send(exchange->on_host<std::byte>(), bytes);
}

void Followers::run(const PlanKey& key) const {
  if (exist()) give(*team_, key);
}

void Followers::load_adapter(AdapterId id, LoraFactors whole, std::vector<AdapterId> kept) const {
  if (!exist()) return;
  const auto send = [&](auto& array) { team_->send(array.data(), std::ssize(std::as_bytes(std::span(array)))); };
  give(*team_, LoadAdapter{id, whole.ranks.size(), whole.values.size(), kept.size()});
  send(whole.ranks);
  send(whole.scalings);
  send(whole.values);
  send(kept);
  await_all(*team_);
}

void Followers::put_adapter(int64_t slot, AdapterId id) const {
  if (exist()) give(*team_, PutAdapter{slot, id});
}

void Followers::update_weights(std::span<const NamedTensor> tensors) const {
  if (!exist()) return;
  for (auto [name, values] : tensors) {
    const Buffer elements = row_major_on_host(values);
    give(*team_, UpdateWeight{name.size(), values.dtype, values.shape});
    team_->send(name.data(), std::ssize(name));
    team_->send(elements.data(), values.numel() * size_of(values.dtype));
  }
}

void Followers::sleep(int level) const {
  if (!exist()) return;
  give(*team_, Sleep{level});
  await_all(*team_);
}

void Followers::wake_up(bool weights, bool cache) const {
  if (!exist()) return;
  give(*team_, WakeUp{weights, cache});
  await_all(*team_);
}

void follow_leader(Team& team, Worker& worker) {
  Follower follower(team, worker);
  for (Order order; team.receive(&order);) std::visit(follower, order);
}

}  // namespace tenon
