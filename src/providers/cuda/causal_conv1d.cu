#include "providers/cuda/linear_attention.cuh"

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

  __device__ void slide(int sequence, int begin, int end) {
    if (begin < end) seek(sequence, begin);
    for (int first = begin; first < end; first += kTokensInFlight) {
      // The compiler would move no load above a store that might alias it.
      P inputs[kTokensInFlight];
      int slots[kTokensInFlight];
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) inputs[i] = P::load(args_.x[min(first + i, end - 1)] + channel_);
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) slots[i] = args_.slots.after(sequence, min(first + i, end - 1));
#pragma unroll
      for (int i = 0; i < kTokensInFlight; ++i) {
        if (first + i < end) take_in(inputs[i], first + i, slots[i]);
      }
    }
  }

 private:
  /// Holds what comes before `token`: earlier tokens of its sequence, and before those the initial state.
  __device__ void seek(int sequence, int token) {
    const int start = args_.slots.start(sequence);
#pragma unroll
    for (int tap = 0; tap + 1 < kWidth; ++tap) {
      const int earlier = token - (kWidth - 1) + tap;
      P row = {};
      if (tap >= args_.first_tap && earlier >= start) {
        row = P::load(args_.x[earlier] + channel_);
      } else if (const int slot = args_.slots.initial(sequence); tap >= args_.first_tap && slot >= 0) {
        row = P::load(args_.kept(slot, tap + token - start) + channel_);
      }
#pragma unroll
      for (int j = 0; j < P::kSize; ++j) recent_[tap][j] = row[j];
    }
  }

  __device__ void take_in(const P& input, int token, int slot) {
    P result;
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) {
      float sum = bias_[j];
#pragma unroll
      for (int tap = 0; tap < kWidth; ++tap) {
        const float value = tap + 1 < kWidth ? recent_[tap][j] : input[j];
        sum = tap < args_.first_tap ? sum : fmaf(taps_[tap][j], value, sum);
        if (tap > 0) recent_[tap - 1][j] = value;
      }
      result.set(j, args_.activates ? silu(sum) : sum);
    }
    result.store(args_.out[token] + channel_);
    if (slot < 0) return;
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
__global__ void __launch_bounds__(kThreads) causal_conv1d_kernel(const Params<T> args) {
  // This does not let the next kernel start early. The delta rule's blocks would pair up on the first SMs to fall idle,
  // and then take twice as long.
  only_await_earlier_kernels();
  const int channel = static_cast<int>(blockIdx.y * kThreads + threadIdx.x) * P::kSize;
  if (channel >= args.channels) return;
  const ops::StateSlots& slots = args.slots;
  Window<P> window(args, channel);
  const int block = static_cast<int>(blockIdx.x);
  if (block < slots.num_sequences()) {
    const int end = slots.start(block + 1);
    const int inner = min(slots.start(block) + kWidth - 1, end);
#pragma unroll 1
    for (int edge = 0; edge < 2; ++edge) {
      window.slide(block, edge == 0 ? slots.start(block) : max(inner, end - 1), edge == 0 ? inner : end);
    }
    return;
  }
  const int first = (block - slots.num_sequences()) * kTileTokens;
  for (int n = sequence_of(slots, first); n < slots.num_sequences() && slots.start(n) < first + kTileTokens; ++n) {
    window.slide(n, max(first, slots.start(n) + kWidth - 1), min(first + kTileTokens, slots.start(n + 1) - 1));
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
