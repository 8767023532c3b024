#include "ops/argmax.h"
#include "ops/compute_topk_logprobs.h"
#include "providers/cuda/order.cuh"
#include "providers/cuda/tickets.h"

// A block searches one row, or a part of one if argmax has few.
namespace tenon::cuda {
namespace {

constexpr int kThreads = kMaxBlockThreads;

template <class P, class T = typename P::Element>
__global__ void __launch_bounds__(kThreads)
    argmax_kernel(int64_t* out, IndexMap outputs, const T* input, ops::Argmax::Search search, Key* of_parts,
                  unsigned* tickets) {
  await_earlier_kernels();
  const T* row = input + search.starts(blockIdx.x);
  Key best = 0;
#pragma unroll 4
  for (int64_t i = (int64_t{blockIdx.y} * kThreads + threadIdx.x) * P::kSize; i < search.length;
       i += int64_t{gridDim.y} * kThreads * P::kSize) {
    const P values = P::load(row + (P::kSize > 1 ? i : search.steps(i)));
#pragma unroll
    for (int j = 0; j < P::kSize; ++j) best = max(best, key_of(values[j], i + j));
  }
  best = block_reduce(best, Max());
  if (gridDim.y > 1) {
    of_parts += blockIdx.x * gridDim.y;
    if (threadIdx.x == 0) of_parts[blockIdx.y] = best;
    if (!arrives_last(tickets + blockIdx.x, gridDim.y) || threadIdx.x >= kWarpSize) return;
    best = warp_max(threadIdx.x < gridDim.y ? of_parts[threadIdx.x] : 0);
  }
  if (threadIdx.x == 0) out[outputs(blockIdx.x)] = index_of(best);
}

/// A double and its index do not fit one key, so the greatest value is found first.
__global__ void __launch_bounds__(kThreads)
    argmax_of_doubles_kernel(int64_t* out, IndexMap outputs, const double* input, ops::Argmax::Search search) {
  await_earlier_kernels();
  const auto order_at = [&](int64_t i) {
    constexpr Key kSign = Key{1} << 63;
    const double value = input[search.starts(blockIdx.x) + search.steps(i)] + 0;  // The sum makes -0 equal to +0.
    Key bits = 0;
    memcpy(&bits, &value, sizeof bits);
    return isnan(value) ? ~Key{0} : (bits >= kSign ? ~bits : bits | kSign);
  };
  Key greatest = 0;
  for (int64_t i = threadIdx.x; i < search.length; i += kThreads) greatest = Max()(greatest, order_at(i));
  greatest = block_reduce(greatest, Max());
  Key first = 0;
  for (int64_t i = threadIdx.x; i < search.length; i += kThreads) {
    if (order_at(i) == greatest) first = Max()(first, key_of(0, i));
  }
  first = block_reduce(first, Max());
  if (threadIdx.x == 0) out[outputs(blockIdx.x)] = index_of(first);
}

class Argmax : public Kernel<ops::Argmax> {
 public:
  static constexpr std::string_view kName = "argmax_kernel";

  static Refusal supports(const Op& args) {
    return args.search().length <= UINT32_MAX ? Refusal() : "searches at most 2^32 - 1 elements";
  }

  explicit Argmax(const Op& args) : parts_(parts_for(args)), tickets_(parts_ > 1 ? args.out.numel() : 0) {
    if (parts_ > 1) workspace_bytes = args.out.numel() * parts_ * int64_t{sizeof(Key)};
  }

  void run(const Op& args, const Launch& launch) const {
    if (args.input.dtype == DType::kFloat64) {
      return launch_kernel(argmax_of_doubles_kernel, {static_cast<unsigned>(args.out.numel()), kThreads}, launch,
                           args.out.data<int64_t>(), args.out.element_map(), args.input.data<double>(), args.search());
    }
    const bool along_rows = args.dim && checked_axis(*args.dim, args.input) == args.input.rank() - 1;
    visit_pack(args.input.dtype, along_rows && have_wide_rows(args.input), [&](auto pack) {
      using P = decltype(pack);
      launch_kernel(argmax_kernel<P>, {dim3(args.out.numel(), parts_), kThreads}, launch, args.out.data<int64_t>(),
                    args.out.element_map(), args.input.data<typename P::Element>(), args.search(),
                    reinterpret_cast<Key*>(launch.workspace), tickets_.data());
    });
  }

 private:
  static int parts_for(const Op& args) {
    constexpr int64_t kLeastPart = 8192;
    const int64_t idle = traits().multiprocessors / std::max<int64_t>(args.out.numel(), 1);
    return static_cast<int>(std::clamp<int64_t>(std::min(idle, args.search().length / kLeastPart), 1, kWarpSize));
  }

  int parts_;
  Tickets tickets_;
};

template <class T>
__device__ Key greatest_key_up_to(Key limit, const T* logits, int size) {
  Key best = 0;
  for (auto i = static_cast<int>(threadIdx.x); i < size; i += kThreads) {
    const Key key = key_of(static_cast<float>(logits[i]), i);
    if (key <= limit) best = max(best, key);
  }
  return block_reduce(best, Max());
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    topk_logprobs_kernel(Rows<T> rows, int size, int count, const int64_t* sampled_tokens, Rows<int64_t> tokens,
                         Rows<float> logprobs, int64_t* ranks) {
  await_earlier_kernels();
  const T* logits = rows[blockIdx.x];
  const int64_t sampled = sampled_tokens[blockIdx.x];
  if (sampled < 0 || sampled >= size) return;
  Key top = greatest_key_up_to(~Key{0}, logits, size);
  const auto most = static_cast<float>(logits[index_of(top)]);
  const Key sampled_key = key_of(static_cast<float>(logits[sampled]), sampled);
  float total = 0;
  int ahead = 0;
  for (auto i = static_cast<int>(threadIdx.x); i < size; i += kThreads) {
    total += expf(static_cast<float>(logits[i]) - most);
    ahead += key_of(static_cast<float>(logits[i]), i) > sampled_key ? 1 : 0;
  }
  const float log_total = logf(block_reduce(total, Sum()));
  ahead = block_reduce(ahead, Sum());
  if (threadIdx.x == 0) ranks[blockIdx.x] = ahead + 1;

  for (int entry = 0; entry <= count; ++entry) {
    if (entry > 1) top = greatest_key_up_to(top - 1, logits, size);
    const int64_t token = entry == 0 ? sampled : index_of(top);
    if (threadIdx.x != 0) continue;
    tokens[blockIdx.x][entry] = token;
    logprobs[blockIdx.x][entry] = static_cast<float>(logits[token]) - most - log_total;
  }
}

struct ComputeTopkLogprobs : Kernel<ops::ComputeTopkLogprobs> {
  static constexpr std::string_view kName = "topk_logprobs_kernel";

  static void run(const Op& args, const Launch& launch) {
    visit_float_type(args.logits.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(topk_logprobs_kernel<T>, {static_cast<unsigned>(args.logits.shape[0]), kThreads}, launch,
                    Rows<T>(args.logits), static_cast<int>(args.logits.shape[1]), static_cast<int>(args.num_logprobs),
                    args.sampled_token_ids.data<int64_t>(), Rows<int64_t>(args.logprob_token_ids),
                    Rows<float>(args.logprobs), args.selected_token_ranks.data<int64_t>());
    });
  }
};

}  // namespace

void add_sampling(Registry& registry) { registry.add_native<Argmax, ComputeTopkLogprobs>(kDevice); }

}  // namespace tenon::cuda
