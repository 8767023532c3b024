#include "ops/fused/add_norm_linear.h"
#include "providers/cuda/nvidia/few_rows_norm.cuh"
#include "providers/cuda/nvidia/warp_product.cuh"
#include "providers/cuda/tickets.h"

// Skinny GEMM for decode, which is bound by reading the weights, or with small ones by latency. Under PDL the copies of
// the weights start before the wait for the previous kernel, and small weights have all arrived by its end.
//
// add_norm_linear_kernel also fuses the residual add and RMSNorm before the GEMM, and the gated activation after it.
namespace tenon::cuda {
namespace {

using namespace skinny;

constexpr int kWarps = kMostSpans;
constexpr int kThreads = kWarps * kWarpSize;
constexpr int kMostTokenTiles = 2;
static_assert(kThreads == kNormThreads, "fused and separate norms must sum in the same order");

template <class T, int kTeamRows, int kTokenTiles>
__global__ void __launch_bounds__(kThreads, kTokenTiles == 1 ? 4 : 2)
    linear_mma_kernel(const __grid_constant__ Params<T> params) {
  WarpProduct<T, kTeamRows, kTokenTiles, true> product(params, params.input);
  product.multiply();
  product.write();
}

/// The normalised rows follow the buffers in shared memory.
template <class T, int kRows>
__global__ void __launch_bounds__(kThreads, 4)
    add_norm_linear_kernel(const __grid_constant__ Params<T> params, const __grid_constant__ NormParams<T> norm_params,
                           int buffers_lines, int row_stride) {
  const Matrix<T> normalized(reinterpret_cast<T*>(shared_line(buffers_lines)), row_stride);
  FewRowsNorm<T, kRows> norm(norm_params, normalized);
  WarpProduct<T, kTileRows, 1, false> product(params, normalized);
  norm.run();
  product.multiply();
  product.write();
  norm.write_in_place();
}

/// The layout and the grid of a product, whose block has `other_bytes` of shared memory after the buffers.
class Schedule {
 public:
  Schedule(KernelAddress kernel, const ops::Linear& args, int team_rows, int copied_tokens, size_t other_bytes)
      : other_bytes_(other_bytes) {
    const int64_t teams = ceil_div(args.weight.shape[0], team_rows);
    const int64_t teams_for_sm = std::max<int64_t>(ceil_div(teams, traits().multiprocessors), 1);
    layout.spans = spans_for(args.weight);
    layout.step_lines = team_rows + copied_tokens;
    if (!hold_all(kernel, teams_for_sm)) hold_part(kernel, teams_for_sm);
    grid = {dim3(ceil_div(teams, layout.teams), ceil_div(args.input.num_rows(), kMostTokenTiles * kTileTokens)),
            kThreads, bytes()};
    pace(args.weight);
  }

  int lines() const { return layout.teams * layout.spans.count * layout.buffer_lines; }

  Layout layout{};
  Grid grid{};

 private:
  size_t bytes() const { return lines() * sizeof(Line) + other_bytes_; }

  void size_buffers(int half_steps) {
    layout.half_steps = half_steps;
    layout.buffer_lines = std::min(2 * half_steps, layout.spans.steps) * layout.step_lines;
  }

  /// One block holds an SM's whole share of the weights, so that nothing is left to load after the wait. It must leave
  /// room for the next kernel, which could not otherwise start early.
  bool hold_all(KernelAddress kernel, int64_t teams_for_sm) {
    if (!traits().has_dependent_launch || teams_for_sm * layout.spans.count > kWarps) return false;
    layout.teams = static_cast<int>(teams_for_sm);
    size_buffers(layout.spans.steps);
    return bytes() <= available_shared_memory(kernel) * 2 / 3;
  }

  /// Two blocks fit an SM, so that this kernel can load while the one before it runs.
  void hold_part(KernelAddress kernel, int64_t teams_for_sm) {
    layout.teams = static_cast<int>(std::min<int64_t>(teams_for_sm, kWarps / layout.spans.count));
    const size_t room = available_shared_memory(kernel, 2);
    size_buffers(layout.spans.steps);
    while (layout.half_steps > 1 && bytes() > room) size_buffers(layout.half_steps - 1);
  }

  /// Only a grid that starts while other kernels run has to spare them.
  void pace(const Tensor& weight) {
    // Prefetching larger weights into L2 evicts more than it gains.
    constexpr int64_t kMostPrefetchedBytes = 24 << 20;
    constexpr int kLeadSteps = 5;
    const bool may_start_early = traits().has_dependent_launch && weight.immutable;
    const bool is_one_wave = int64_t{grid.blocks.x} * grid.blocks.y <= 2 * traits().multiprocessors;
    const bool is_paced = may_start_early && is_one_wave;
    layout.burst_steps = is_paced ? 1 : layout.spans.steps;
    layout.lead_steps = is_paced ? kLeadSteps : layout.spans.steps;
    layout.prefetches = traits().has_dependent_launch &&
                        weight.bytes() <= std::min<int64_t>(kMostPrefetchedBytes, traits().l2_bytes / 2);
  }

  size_t other_bytes_;
};

/// Products of other shapes share the kernel, and so its reservation.
template <class Function>
void reserve_all_shared_memory(Function* kernel) {
  reserve_shared_memory(kernel, available_shared_memory(kernel));
  prefer(kernel, Carveout::kAll);
}

class MmaLinear : public Kernel<ops::Linear> {
 public:
  static constexpr std::string_view kName = "linear_mma_kernel";

  static Refusal supports(const Op& args) {
    return args.input.num_rows() > kMostTokens * kMaxGridHeight ? "has too many rows" : refusal_for_tensor_cores(args);
  }

  explicit MmaLinear(const Op& args) {
    visit_half_type(args.out.dtype, [&](auto element) {
      const auto kernel = kernel_for<decltype(element)>(args);
      reserve_all_shared_memory(kernel);
      const auto tokens = static_cast<int>(std::min(args.input.num_rows(), kMostTokens));
      schedule_.emplace(kernel, args, team_rows(args), tokens, /*other_bytes=*/0);
    });
  }

  void run(const Op& args, const Launch& launch) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(kernel_for<T>(args), schedule_->grid, launch,
                    Params<T>(args, /*is_gated=*/false, Activation::kSilu, schedule_->layout));
    });
  }

 private:
  static constexpr int64_t kMostTokens = kMostTokenTiles * kTileTokens;

  template <class T>
  static auto kernel_for(const Op& args) -> void (*)(Params<T>) {
    if (args.input.num_rows() > kTileTokens) return linear_mma_kernel<T, kTileRows, kMostTokenTiles>;
    return team_rows(args) == kTileRows ? linear_mma_kernel<T, kTileRows, 1> : linear_mma_kernel<T, kTileRows / 2, 1>;
  }

  /// Where whole tiles would leave half of the SMs idle, teams take half tiles.
  static int team_rows(const Op& args) {
    const bool are_few = ceil_div(args.weight.shape[0], kTileRows / 2) <= traits().multiprocessors;
    return are_few && args.input.num_rows() <= kTileTokens ? kTileRows / 2 : kTileRows;
  }

  std::optional<Schedule> schedule_;
};

class AddNormLinear : public Kernel<ops::AddNormLinear> {
 public:
  static constexpr std::string_view kName = "add_norm_linear_kernel";

  static Refusal supports(const Op& args) {
    constexpr int kMostRowBytes = 48 << 10;
    if (args.input.num_rows() > kMostRows || row_bytes(args) > kMostRowBytes) {
      return text("is for at most {} rows of {} bytes together", kMostRows, kMostRowBytes / 2);
    }
    if (args.weight.numel() == 0) return "needs weights";
    if (!have_wide_rows(args.residual, args.norm_weight)) return "needs rows aligned to 16 bytes";
    return MmaLinear::supports(args.product());
  }

  explicit AddNormLinear(const Op& args) : readers_(1) {
    visit_half_type(args.out.dtype, [&](auto element) {
      const auto kernel = kernel_for<decltype(element)>(args);
      reserve_all_shared_memory(kernel);
      schedule_.emplace(kernel, args.product(), kTileRows, /*copied_tokens=*/0, row_bytes(args));
    });
  }

  void run(const Op& args, const Launch& launch) const {
    visit_half_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const Params<T> params(args.product(), args.gated, activation_named(args.activation), schedule_->layout);
      const NormParams<T> norm{params.input,    Matrix<T>(args.residual),         args.norm_weight.data<T>(),
                               params.depth,    static_cast<float>(args.epsilon), args.gemma_norm,
                               readers_.data(), schedule_->grid.blocks.x};
      launch_kernel(kernel_for<T>(args), schedule_->grid, launch, params, norm, schedule_->lines(), row_stride(args));
    });
  }

 private:
  /// Every block computes the norm redundantly, which only pays for very few rows.
  static constexpr int kMostRows = 2;

  template <class T>
  static auto kernel_for(const Op& args) -> decltype(&add_norm_linear_kernel<T, 1>) {
    return args.input.num_rows() == kMostRows ? add_norm_linear_kernel<T, kMostRows> : add_norm_linear_kernel<T, 1>;
  }

  /// The extra chunk puts neighbouring rows in different banks.
  static int row_stride(const Op& args) {
    return static_cast<int>(round_up(args.input.shape[-1], kSpanStepDepth)) + kChunkDepth;
  }

  static size_t row_bytes(const Op& args) {
    return 2 * args.input.num_rows() * row_stride(args) * size_of(args.input.dtype);
  }

  std::optional<Schedule> schedule_;
  Tickets readers_;
};

}  // namespace

void add_linear_mma(Registry& registry) { registry.add_native<MmaLinear, AddNormLinear>(kDevice); }

}  // namespace tenon::cuda
