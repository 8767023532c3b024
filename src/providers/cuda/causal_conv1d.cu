#include "providers/cuda/linear_attention.cuh"
#include "providers/cuda/norm.cuh"

// The causal convolution. A thread slides a window of a few channels along some tokens, in registers.
//
// A sequence's last token may overwrite the state that its first tokens read. So one block takes both of those edges,
// and the tokens between them, which read only x, are shared out in tiles.
namespace tenon::cuda {
namespace {

using namespace linear_attention;

constexpr int kThreads = 128;
constexpr int kTileTokens = 32;
constexpr int kTokensInFlight = 8;
constexpr int kWideChannels = 4;

template <class T>
struct Params : Convolution<T> {
  ops::StateSlots slots;
  const T* bias;
  int channels;
  bool activates;
};

template <class P, class T = typename P::Element>
class Window {
 public:
  __device__ Window(const Params<T>& args, int channel) : args_(args), channel_(channel) {
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      bias_[j] = args.bias != nullptr ? static_cast<float>(args.bias[channel + j]) : 0;
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) taps_[tap][j] = args.weight_of(channel + j, tap);
    }
  }

  /// For the few tokens at a sequence's edge, which may read a state and overwrite it.
  __device__ void slide_and_keep(int sequence, int begin, int end) {
    if (begin < end) seek(sequence, begin);
#pragma unroll 1
    for (int token = begin; token < end; ++token) {
      const int slot = args_.slots.after(sequence, token);
      take_in(P::load(args_.x[token] + channel_)).store(args_.out[token] + channel_);
      if (slot >= 0) keep(slot);
    }
  }

  /// A token's register is loaded again as soon as it is used, so kTokensInFlight are always on their way.
  __device__ void slide(int sequence, int begin, int end) {
    Held<P> inputs[kTokensInFlight];
    const T* source = args_.x[begin] + channel_;
    T* target = args_.out[begin] + channel_;
#pragma unroll
    for (int i = 0; i < kTokensInFlight; ++i, source += args_.x.stride) {
      if (begin + i < end) inputs[i].load(source);
    }
    seek(sequence, begin);
#pragma unroll 1
    for (int left = end - begin; left > 0; left -= kTokensInFlight) {
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i, source += args_.x.stride, target += args_.out.stride) {
        if (i >= left) return;
        const P input = inputs[i].get();
        if (i + kTokensInFlight < left) inputs[i].load(source);
        take_in(input).store(target);
      }
    }
  }

  /// For tokens whose states lie wholly in x.
  __device__ void keep_states(int sequence, int begin, int end) {
#pragma unroll 1
    for (int token = begin; token < end; ++token) {
      const int slot = args_.slots.after(sequence, token);
      if (slot < 0) continue;
      seek(sequence, token + 1);
      keep(slot);
    }
  }

 private:
  /// Holds what comes before `token`: earlier tokens of its sequence, and before those the initial state.
  __device__ void seek(int sequence, int token) {
    const int start = args_.slots.start(sequence);
    const int slot = token - start < kWidth - 1 ? args_.slots.initial(sequence) : ops::StateSlots::kNone;
    Held<P> rows[kWidth - 1];
#pragma unroll
    for (int tap = 0; tap + 1 < kWidth; ++tap) {
      const int earlier = token - (kWidth - 1) + tap;
      if (tap < args_.first_tap || (earlier < start && slot < 0)) continue;
      rows[tap].load((earlier >= start ? args_.x[earlier] : args_.kept(slot, tap + token - start)) + channel_);
    }
#pragma unroll
    for (int i = 0; i < (kWidth - 1) * P::kSize; ++i)
      recent_[i / P::kSize][i % P::kSize] = rows[i / P::kSize].get()[i % P::kSize];
  }

  __device__ P take_in(const P& input) {
    P result;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      float sum = bias_[j];
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) {
        const float value = tap + 1 < kWidth ? recent_[tap][j] : input[j];
        // The last two taps always exist.
        sum = tap + 2 < kWidth && tap < args_.first_tap ? sum : fmaf(taps_[tap][j], value, sum);
        if (tap > 0) recent_[tap - 1][j] = value;
      }
      const float activated = silu<T>(sum);
      result.set(j, args_.activates ? activated : sum);
    }
    return result;
  }

  __device__ void keep(int slot) const {
#pragma unroll
    for (int tap = 0; tap + 1 < kWidth; ++tap) {
      P row;
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) row.set(j, recent_[tap][j]);
      if (tap >= args_.first_tap) row.store(args_.kept(slot, tap) + channel_);
    }
  }

  const Params<T>& args_;  // NOLINT(*-avoid-const-or-ref-data-members)
  int channel_;
  float bias_[P::kSize];
  float taps_[kWidth][P::kSize];
  float recent_[kWidth - 1][P::kSize];  // The oldest first.
};

/// The first sequence that ends after `token`.
__device__ int sequence_of(const ops::StateSlots& slots, int token) {
  int low = 0;
  for (int high = slots.num_sequences(); low < high;) {
    const int middle = (low + high) / 2;
    slots.start(middle + 1) > token ? high = middle : low = middle + 1;
  }
  return low;
}

template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads, 6) causal_conv1d_kernel(const Params<T> args) {
  // This does not let the next kernel start early. The delta rule's blocks would pair up on the first SMs to fall idle,
  // and then take twice as long.
  only_await_earlier_kernels();
  const ops::StateSlots& slots = args.slots;
  const int channel = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * P::kSize;
  const bool has_channels = channel < args.channels;
  Window<P> window(args, has_channels ? channel : 0);
  const int block = static_cast<int>(blockIdx.x);
  if (block < slots.num_sequences()) {
    const int end = slots.start(block + 1);
    const int inner = min(slots.start(block) + kWidth - 1, end);
#pragma unroll 1
    for (int edge = 0; has_channels && edge < 2; ++edge) {
      window.slide_and_keep(block, edge == 0 ? slots.start(block) : max(inner, end - 1), edge == 0 ? inner : end);
    }
    return;
  }
  const int first = (block - slots.num_sequences()) * kTileTokens;
  for (int n = sequence_of(slots, first); n < slots.num_sequences() && slots.start(n) < first + kTileTokens; ++n) {
    const int begin = max(first, slots.start(n) + kWidth - 1);
    const int end = min(first + kTileTokens, slots.start(n + 1) - 1);
    if (begin >= end) continue;
    const int token = begin + static_cast<int>(threadIdx.x);
    const int slot = token < end ? slots.after(n, token) : ops::StateSlots::kNone;
    if (has_channels) window.slide(n, begin, end);
    if (__syncthreads_count(slot >= 0 ? 1 : 0) != 0 && has_channels) window.keep_states(n, begin, end);
  }
}

struct CausalConv1dUpdate : Kernel<ops::CausalConv1dUpdate> {
  static constexpr std::string_view kName = "causal_conv1d_kernel";

  static void run(const Op& args, const Launch& launch) {
    const bool is_wide = have_wide_rows(args.x, args.out, args.conv_state.move_axis(1, 2));
    visit_float_type(args.x.dtype, [&](auto element) {
      using T = decltype(element);
      is_wide ? start<Pack<T, kWideChannels>>(args, launch) : start<Pack<T, 1>>(args, launch);
    });
  }

  template <class P, class T = typename P::Element>
  static void start(const Op& args, const Launch& launch) {
    const int64_t tiles = args.query_start_loc ? ceil_div(args.x.shape[0], kTileTokens) : 0;
    const dim3 blocks(static_cast<unsigned>(args.conv_state_indices.numel() + tiles),
                      static_cast<unsigned>(ceil_div(args.x.shape[1], kThreads * P::kSize)));
    launch_kernel(causal_conv1d_kernel<P>, {blocks, kThreads}, launch,
                  Params<T>{Convolution<T>(args), args.slots(), args.bias.data<T>(), static_cast<int>(args.x.shape[1]),
                            !args.activation.empty()});
  }
};

}  // namespace

void add_causal_conv1d(Registry& registry) { registry.add_native<CausalConv1dUpdate>(kDevice); }

}  // namespace tenon::cuda
