#include "providers/cuda/nvidia/coded_panels.cuh"

// Packing of weights into coded panels, which the GPU does as they load, and their unpacking on the host.
namespace tenon::cuda {
namespace {

constexpr int kThreads = kPanelBricks * kWarpSize;

/// A block takes one step of a panel, and each thread the weights that it will multiply.
class StepEncoder {
 public:
  /// `rows` are the whole piece, row-major.
  __device__ StepEncoder(const uint16_t* rows, int64_t depth) {
    const uint16_t* const weights = rows + (blockIdx.y * kPanelRows + row()) * depth + blockIdx.x * kSpanStepDepth;
    uint32_t greatest = 7;
    for_each_weight([&](int slice, int byte) {
      const uint32_t weight = weights[CodedStep::depth_of(lane_index(), slice, byte)];
      low_bytes_[slice] |= (weight & 0xFF) << 8 * byte;
      high_bytes_[slice] |= (weight >> 8) << 8 * byte;
      greatest = max(greatest, weight >> 8 & 0x7F);
    });
    base_ = warp_reduce<4>(greatest, Max()) - 7;
    uint32_t codes[kStepSlices] = {};
    for_each_weight([&](int slice, int byte) {
      const uint32_t high = high_bytes_[slice] >> 8 * byte;
      codes[slice] |= ((high & 0x80) | ((high - base_) & 7)) << 8 * byte;
    });
    codes_ = {codes[0] | codes[1] << 4 | codes[1] >> 28, codes[2] | codes[3] << 4 | codes[3] >> 28};
  }

  /// Returns whether the patches fit.
  __device__ bool store(CodedStep& step) const {
    __shared__ int of_brick[kPanelBricks];
    __shared__ int further;
    if (lane_index() == 0) of_brick[brick()] = 0, step.first_patches[brick()] = {};
    if (threadIdx.x == 0) further = 0;
    if (threadIdx.x < CodedStep::kFurtherPatches) step.further_patches[threadIdx.x] = {};
    __syncthreads();
    for_each_weight([&](int slice, int byte) {
      const uint32_t difference = (CodedStep::high_bytes(codes_, base_, slice) ^ high_bytes_[slice]) >> 8 * byte & 0xFF;
      if (difference == 0) return;
      if (atomicAdd(&of_brick[brick()], 1) == 0) {
        step.first_patches[brick()] = Patch(0, lane_index(), slice, byte, difference);
      } else if (const int index = atomicAdd(&further, 1); index < CodedStep::kFurtherPatches) {
        step.further_patches[index] = Patch(brick(), lane_index(), slice, byte, difference);
      }
    });
    __syncthreads();
    if (lane_index() == 0 && of_brick[brick()] > 1) step.first_patches[brick()].bits |= Patch(1, 0, 0, 0, 0).bits;
    step.bricks[brick()].low_bytes[lane_index()] = {low_bytes_[0], low_bytes_[1], low_bytes_[2], low_bytes_[3]};
    step.bricks[brick()].codes[lane_index()] = codes_;
    if (threadIdx.x % 4 == 0) step.bases[row()] = static_cast<uint8_t>(base_);
    return further <= CodedStep::kFurtherPatches;
  }

 private:
  template <class Visit>
  __device__ static void for_each_weight(const Visit& visit) {
#pragma unroll
    for (int i = 0; i < 4 * kStepSlices; ++i) visit(i / 4, i % 4);
  }

  __device__ static int row() { return static_cast<int>(threadIdx.x) / 4; }
  __device__ static int brick() { return static_cast<int>(threadIdx.x) / kWarpSize; }

  uint32_t low_bytes_[kStepSlices] = {};
  uint32_t high_bytes_[kStepSlices] = {};
  uint32_t base_;
  uint2 codes_;
};

/// Codes every panel, and clears the flags of those that it fails on.
__global__ void __launch_bounds__(kThreads)
    code_panels_kernel(const Panels panels, int first_panel, const uint16_t* rows, int64_t depth) {
  await_earlier_kernels();
  const int panel = first_panel + static_cast<int>(blockIdx.y);
  const bool fits = StepEncoder(rows, depth).store(panels.steps(panel)[blockIdx.x]);
  if (!fits && threadIdx.x == 0) panels.flag(panel) = 0;
}

/// Writes the panels that could not be coded. The grid is the same.
__global__ void __launch_bounds__(kThreads)
    copy_uncoded_panels_kernel(const Panels panels, int first_panel, const uint16_t* rows, int64_t depth) {
  constexpr int kBlockPacks = kPanelRows * kSpanStepDepth * sizeof(uint16_t) / sizeof(uint4);
  await_earlier_kernels();
  const int panel = first_panel + static_cast<int>(blockIdx.y);
  if (panels.is_coded(panel)) return;
  const auto* const source = reinterpret_cast<const uint4*>(rows + blockIdx.y * kPanelRows * depth);
  for (unsigned i = blockIdx.x * kBlockPacks + threadIdx.x; i < (blockIdx.x + 1) * kBlockPacks; i += kThreads) {
    reinterpret_cast<uint4*>(panels.start(panel))[i] = source[i];
  }
}

/// Writes the 64 weights that a step has of one of its rows.
void decode_row(const CodedStep& step, int row, uint16_t* weights) {
  const int brick = row / kBrickRowsOfPanel;
  const int first_lane = row % kBrickRowsOfPanel * 4;
  uint32_t masks[4][kStepSlices] = {};
  const auto apply = [&](const Patch& patch) {
    if (patch.lane() / 4 * 4 == first_lane) masks[patch.lane() % 4][patch.slice()] ^= patch.mask();
  };
  apply(step.first_patches[brick]);
  for (const Patch& patch : step.further_patches) {
    if (patch.changes(brick)) apply(patch);
  }
  for (int lane = first_lane; lane < first_lane + 4; ++lane) {
    const uint4 words = step.bricks[brick].low_bytes[lane];
    const uint32_t low[] = {words.x, words.y, words.z, words.w};
    for (int slice = 0; slice < kStepSlices; ++slice) {
      const uint32_t high =
          CodedStep::high_bytes(step.bricks[brick].codes[lane], step.bases[row], slice) ^ masks[lane % 4][slice];
      for (int byte = 0; byte < 4; ++byte) {
        weights[CodedStep::depth_of(lane, slice, byte)] =
            static_cast<uint16_t>((high >> 8 * byte) << 8 | (low[slice] >> 8 * byte & 0xFF));
      }
    }
  }
}

int64_t row_bytes(const Tensor& matrix) { return matrix.shape[1] * size_of(matrix.dtype); }

class CodedPanelPacking final : public Packing {
 public:
  std::string_view name() const override { return "cuda_coded_panels"; }

  int64_t bytes(const Tensor& matrix) const override { return matrix.bytes() + codable_panels(matrix); }

  int64_t bytes_read(const Tensor& matrix) const override {
    constexpr int64_t kSavedInStep = kPanelRows * kSpanStepDepth * sizeof(uint16_t) - sizeof(CodedStep);
    return matrix.bytes() - codable_panels(matrix) * (matrix.shape[1] / kSpanStepDepth) * kSavedInStep;
  }

  void pack(const Tensor& packed, int64_t first_row, const Tensor& rows, Stream& stream) const override {
    const Launch launch{stream, nullptr};
    const int64_t count = codable_panels(rows);
    const int64_t coded_bytes = count * kPanelRows * row_bytes(rows);
    check(cudaMemcpyAsync(packed.data() + first_row * row_bytes(rows) + coded_bytes, rows.data() + coded_bytes,
                          rows.bytes() - coded_bytes, cudaMemcpyDefault, stream_of(launch)),
          "copying weights");
    if (count == 0) return;
    const std::byte* source = rows.data();
    Buffer staging;
    if (rows.device != packed.device) {
      staging = packed.device->allocate(coded_bytes);
      stream.upload(staging.data(), source, coded_bytes);
      source = staging.data();
    }

    const Panels panels(packed);
    const auto first_panel = static_cast<int>(first_row / kPanelRows);
    check(cudaMemsetAsync(&panels.flag(first_panel), 1, count, stream_of(launch)), "marking panels as coded");
    for (const auto kernel : {code_panels_kernel, copy_uncoded_panels_kernel}) {
      launch_kernel(kernel, {dim3(rows.shape[1] / kSpanStepDepth, count), kThreads}, launch, panels, first_panel,
                    reinterpret_cast<const uint16_t*>(source), rows.shape[1]);
    }
    stream.synchronize();
  }

  void unpack(const Tensor& packed, int64_t first_row, const Tensor& rows) const override {
    const Panels panels(packed);
    for (int64_t row = first_row; row < first_row + rows.shape[0]; ++row) {
      const Tensor target = rows.row(row - first_row);
      const auto panel = static_cast<int>(row / kPanelRows);
      if (!panels.is_coded(panel)) {
        std::copy_n(packed.data() + row * row_bytes(packed), row_bytes(packed), target.data());
        continue;
      }
      for (int64_t step = 0; step < packed.shape[1] / kSpanStepDepth; ++step) {
        decode_row(panels.steps(panel)[step], static_cast<int>(row % kPanelRows),
                   target.data<uint16_t>() + step * kSpanStepDepth);
      }
    }
  }
};

}  // namespace

const Packing& coded_panel_packing() {
  static const CodedPanelPacking packing;
  return packing;
}

}  // namespace tenon::cuda
