#include "plan/plan.h"

#include <utility>

#include "core/async_stream.h"

namespace tenon {
namespace {

/// The call's first weights, or nothing if it has none. The range is empty unless they are one plain, immutable matrix.
std::optional<ByteRange> streamed_weights(const Call& call) {
  std::optional<ByteRange> first;
  call.for_each_tensor([&](const FieldInfo& field, const Tensor& tensor) {
    if (first || field.role != Role::kWeight) return;
    const bool is_whole = tensor.immutable && tensor.placeholder == Tensor::kPlaced && tensor.rank() == 2 &&
                          tensor.packing == nullptr && tensor.is_contiguous();
    first = is_whole ? ByteRange{tensor.data(), tensor.bytes()} : ByteRange();
  });
  return first;
}

}  // namespace

Plan::Plan(const Recorder& recording, Stream& stream, Replay replay, Trace* trace, CallObserver* observer)
    : stream_(&stream), replay_(observer == nullptr ? replay : Replay::kDirect), trace_(trace), observer_(observer) {
  const Layout layout = lay_out(recording.lifetimes());
  const std::vector<int64_t> constant_offsets = upload_constants(recording);
  temporary_bytes_ = layout.bytes;
  for (const Recorder::Step& recorded : recording.steps()) {
    Call call = recorded.call;
    call.for_each_tensor([&](const FieldInfo&, Tensor& tensor) {
      if (tensor.placeholder == Tensor::kPlaced) return;
      const bool is_constant = recording.placeholders()[tensor.placeholder].constant.has_value();
      tensor.offset_bytes += (is_constant ? constant_offsets : layout.offsets)[tensor.placeholder];
      if (is_constant) {
        tensor.base = constants_.data();
        tensor.placeholder = Tensor::kPlaced;
      }
    });
    auto prepared = recorded.provider->prepare(call);
    workspace_bytes_ = std::max(workspace_bytes_, prepared->workspace_bytes());
    // All calls share one workspace, and a trace times them one after another.
    const bool is_beside = recorded.may_run_beside_previous && prepared->workspace_bytes() == 0 && trace == nullptr;
    steps_.push_back({std::move(call), recorded.provider, recorded.layer, std::move(prepared), is_beside});
    if (trace != nullptr) descriptions_.push_back(Trace::describe(recorded));
  }
  ByteRange next_weights;
  for (size_t i = steps_.size(); i-- > 0;) {
    steps_[i].next_weights = next_weights;
    next_weights = streamed_weights(steps_[i].call).value_or(next_weights);
  }
  while (trace != nullptr && marks_.size() <= steps_.size()) marks_.push_back(stream.create_mark());
}

std::vector<int64_t> Plan::upload_constants(const Recorder& recording) {
  std::vector<int64_t> offsets;
  std::vector<std::byte> image;
  for (const Recorder::Placeholder& placeholder : recording.placeholders()) {
    offsets.push_back(std::ssize(image));
    if (!placeholder.constant) continue;
    image.insert(image.end(), placeholder.constant->begin(), placeholder.constant->end());
    image.resize(round_up(image.size(), Buffer::kAlignment));
  }
  if (!image.empty()) {
    constants_ = recording.device().allocate(std::ssize(image));
    // The plan's own stream may be busy with an earlier step.
    const std::unique_ptr<Stream> aside = recording.device().create_stream();
    aside->upload(constants_.data(), image.data(), constants_.bytes());
    aside->synchronize();
  }
  return offsets;
}

void Plan::bind(std::byte* arena) {
  bound_arena_ = arena;
  segments_.clear();
  std::vector<Segment> segments;
  for (size_t i = 0; i < steps_.size(); ++i) {
    steps_[i].call.for_each_tensor([&](const FieldInfo&, Tensor& tensor) {
      if (tensor.placeholder != Tensor::kPlaced) tensor.base = arena;
    });
    if (i == 0 || steps_[i].provider->capturable != steps_[i - 1].provider->capturable) segments.push_back({i, i, {}});
    ++segments.back().last;
  }
  for (Segment& segment : segments) {
    if (replay_ == Replay::kGraph && steps_[segment.first].provider->capturable) segment.graph = capture(segment);
  }
  segments_ = std::move(segments);
}

void Plan::enqueue_step(size_t index, Stream& stream) const {
  if (trace_ != nullptr && index == 0) marks_[0]->record();
  const Step& step = steps_[index];
  const auto run = [&] { step.prepared->run(step.call, {stream, bound_arena_ + temporary_bytes_, step.next_weights}); };
  observer_ == nullptr ? run() : observer_->observe({&step.call, step.provider, step.layer, &stream, run});
  if (trace_ != nullptr) marks_[index + 1]->record();
}

void Plan::enqueue(const Segment& segment) const {
  for (size_t i = segment.first; i < segment.last; ++i) enqueue_step(i, *stream_);
}

Graph Plan::capture(const Segment& segment) const {
  auto* const async = dynamic_cast<AsyncStream*>(stream_);
  return stream_->capture([&] {
    for (size_t i = segment.first; i < segment.last; ++i) {
      const auto trunk = [&] { enqueue_step(i, *stream_); };
      if (async != nullptr && i + 1 < segment.last && steps_[i + 1].runs_beside_previous) {
        async->capture_side_by_side(trunk, [&](Stream& side) { enqueue_step(++i, side); });
      } else {
        trunk();
      }
    }
  });
}

void Plan::set_up(Arena& arena) {
  arena.reserve(arena_bytes());
  if (segments_.empty() || arena.data() != bound_arena_) bind(arena.data());
}

void Plan::run(Arena& arena) {
  set_up(arena);
  for (const Segment& segment : segments_) {
    if (segment.graph) {
      segment.graph();
    } else {
      enqueue(segment);
    }
  }
  if (trace_ != nullptr && !steps_.empty()) {
    stream_->synchronize();
    trace_->add_run(descriptions_, marks_);
  }
  if (std::exchange(has_run_, true) && replay_ == Replay::kGraphAfterSecondRun) {
    replay_ = Replay::kGraph;
    bind(arena.data());
  }
}

}  // namespace tenon
