#include "ops/ggml_experts.h"
#include "ops/ggml_get_rows.h"
#include "ops/ggml_mul_mat_a8.h"
#include "providers/cuda/quantized_kernels.cuh"

// GGUF's blocks, decoded by their table. Activations are rounded as for int8, but then kept and multiplied in float32.
namespace tenon::cuda {
namespace {

/// An ops::GgmlMatrix, as multiply_column reads it. T is the type of a plain one.
template <class T>
class BlockWeights {
 public:
  using Row = int64_t;

  explicit BlockWeights(const ops::GgmlMatrix& matrix)
      : depth(static_cast<int>(matrix.depth())),
        group_size(depth),
        data_(matrix.values.data<uint8_t>()),
        format_(matrix.format != nullptr ? *matrix.format : BlockFormat{}) {}

  __device__ static Row row(int64_t index) { return index; }
  __device__ static const int32_t* perm(int64_t /*matrix*/) { return nullptr; }
  __device__ static float scale(Row /*row*/, int /*group*/) { return 1; }

  __device__ void load(Row row, int k, int /*group*/, float (&chunk)[kChunk]) const {
    if (format_.weights == 0) {
      const T* values = reinterpret_cast<const T*>(data_) + row * depth;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) chunk[i] = k + i < depth ? static_cast<float>(values[k + i]) : 0;
      return;
    }
    const uint8_t* block = data_ + (row * (depth / format_.weights) + k / format_.weights) * format_.bytes;
    const int first = k % format_.weights;
    const int group = first / format_.group;
    const float step = half_at(block + format_.d) * static_cast<float>(format_.scale(block, group));
    const float offset =
        format_.has_min() ? half_at(block + format_.m) * static_cast<float>(format_.min(block, group)) : 0;
#pragma unroll
    for (int i = 0; i < kChunk; ++i) chunk[i] = step * static_cast<float>(format_.value(block, first + i)) - offset;
  }

  int depth;
  int group_size;

 private:
  __device__ static float half_at(const uint8_t* bytes) {
    const auto bits = static_cast<uint16_t>(bytes[0] | bytes[1] << 8);
    __half value;
    memcpy(static_cast<void*>(&value), &bits, sizeof bits);
    return static_cast<float>(value);
  }

  const uint8_t* data_;
  BlockFormat format_;
};

template <class T>
__global__ void ggml_get_rows_kernel(Rows<T> out, const BlockWeights<T> weights, Index indices, int64_t num_rows) {
  await_earlier_kernels();
  const int64_t row = indices[blockIdx.x];
  if (row < 0 || row >= num_rows) return;
  for (auto k = static_cast<int>(threadIdx.x * kChunk); k < weights.depth; k += static_cast<int>(blockDim.x) * kChunk) {
    float chunk[kChunk];
    weights.load(row, k, 0, chunk);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) out[blockIdx.x][k + i] = static_cast<T>(chunk[i]);
  }
}

/// A thread rounds one run of `size` activations. A size of 0 copies one, unrounded.
template <class T>
__global__ void ggml_round_kernel(float* out, const T* input, int64_t stride, int64_t count, int depth, int size) {
  await_earlier_kernels();
  const int64_t first = thread_in_grid() * max(size, 1);
  if (first >= count) return;
  const T* values = input + first / depth * stride + first % depth;
  if (size == 0) out[first] = static_cast<float>(*values);
  float largest = 0;
  for (int i = 0; i < size; ++i) {
    const float magnitude = fabsf(static_cast<float>(values[i]));
    largest = magnitude > largest || magnitude != magnitude ? magnitude : largest;
  }
  const ops::Int8Scale int8(largest);
  for (int i = 0; i < size; ++i) {
    out[first + i] = static_cast<float>(int8.quantize(static_cast<float>(values[i]))) * int8.scale;
  }
}

int64_t rounded_bytes(int64_t rows, int64_t depth) { return round_up(rows * depth * 4, Buffer::kAlignment); }

/// Writes to `memory` what `matrix` multiplies.
template <class T>
Activations<float> rounded_for(const ops::GgmlMatrix& matrix, const T* input, int64_t rows, int64_t stride,
                               std::byte* memory, const Launch& launch) {
  const Tensor out = Tensor::contiguous(*matrix.values.device, memory, DType::kFloat32, {rows, matrix.depth()});
  const int size = matrix.format != nullptr ? ops::Int8Scale::kRun : 0;
  launch_kernel(ggml_round_kernel<T>, Grid::covering(out.numel() / std::max(size, 1)), launch, out.data<float>(), input,
                stride, out.numel(), static_cast<int>(matrix.depth()), size);
  return Activations<float>(out);
}

struct GetRows : Kernel<ops::GgmlGetRows> {
  static constexpr std::string_view kName = "ggml_get_rows_kernel";

  static void run(const Op& args, const Launch& launch) {
    constexpr int kThreads = 128;
    visit_float_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(ggml_get_rows_kernel<T>, {static_cast<unsigned>(args.out.shape[0]), kThreads}, launch,
                    Rows<T>(args.out), BlockWeights<T>(args.matrix()), Index(args.indices), args.W.shape[0]);
    });
  }
};

struct MulMat : Kernel<ops::GgmlMulMatA8> {
  static constexpr std::string_view kName = "ggml_round_kernel+quantized_linear_kernel";

  explicit MulMat(const Op& args) { workspace_bytes = rounded_bytes(args.X.shape[0], args.X.shape[1]); }

  static void run(const Op& args, const Launch& launch) {
    visit_float_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      const Activations<float> input =
          rounded_for(args.matrix(), args.X.data<T>(), args.X.shape[0], args.X.strides[0], launch.workspace, launch);
      launch_quantized_linear<T>(args.out, input, BlockWeights<T>(args.matrix()), args.bias, launch);
    });
  }
};

struct Experts : Kernel<ops::GgmlExperts> {
  static constexpr std::string_view kName = "ggml_round_kernel+quantized_experts_kernel";

  explicit Experts(const Op& args)
      : inputs_offset(round_up(ExpertSteps(args.outline(), kQuantizedTileRows).workspace_bytes(), Buffer::kAlignment)),
        gates_bytes(rounded_bytes(args.topk_ids.shape[0], args.gates().depth())) {
    workspace_bytes =
        inputs_offset + std::max(2 * gates_bytes, rounded_bytes(args.topk_ids.numel(), args.downs().depth()));
  }

  template <class T, int kParts>
  void multiply(const Op& args, const ExpertProduct<T, kParts>& product, const Launch& launch) const {
    using Part = ExpertPart<float, BlockWeights<T>>;
    const auto input_for = [&](const ops::GgmlMatrix& stack, int64_t offset) {
      const int64_t rows = kParts == 2 ? args.topk_ids.shape[0] : args.topk_ids.numel();
      std::byte* const memory = launch.workspace + inputs_offset + offset;
      return rounded_for(stack, product.input, rows, product.input_stride, memory, launch);
    };
    const ops::GgmlMatrix firsts = kParts == 2 ? args.gates() : args.downs();
    const ops::GgmlMatrix lasts = kParts == 2 ? args.ups() : args.downs();
    const Activations<float> input = input_for(firsts, 0);
    const bool shares_input = (firsts.format == nullptr) == (lasts.format == nullptr);
    launch_quantized_experts(
        product, Part{input, BlockWeights<T>(firsts), 0, product.columns},
        Part{shares_input ? input : input_for(lasts, gates_bytes), BlockWeights<T>(lasts), 0, product.columns},
        activation_named(args.activation), launch);
  }

  void run(const Op& args, const Launch& launch) const {
    const ops::FusedExperts outline = args.outline();
    visit_float_type(args.out.dtype, [&](auto element) {
      ExpertSteps(outline, kQuantizedTileRows).run<decltype(element)>(launch, [&](const auto& product) {
        multiply(args, product, launch);
      });
    });
  }

  int64_t inputs_offset;
  int64_t gates_bytes;
};

}  // namespace

void add_ggml(Registry& registry) { registry.add_native<GetRows, MulMat, Experts>(kDevice); }

}  // namespace tenon::cuda
