#include "ops/ggml_get_rows.h"
#include "providers/cuda/nvidia/ggml_packing.cuh"

// Packing of GGUF blocks into bricks, and the look-up of rows in them, which lets tied embeddings be packed too.
namespace tenon::cuda {
namespace {

/// The addresses in a matrix of blocks, as a file has it and as it is packed.
struct BrickMatrix {
  explicit BrickMatrix(const Tensor& matrix)
      : layout(*find_block_layout(matrix.shape[-1])),
        rows(matrix.shape.without(-1).without(-1).product()),
        blocks(static_cast<int>(matrix.shape[-2])),
        slices(ceil_div(blocks, layout.blocks())) {}

  int64_t bricks() const { return ceil_div(rows, kBrickRows) * slices; }

  __host__ __device__ int64_t stored(int64_t row, int block, int byte) const {
    return (row * blocks + block) * layout.block_bytes() + byte;
  }

  __host__ __device__ int64_t brick(int64_t row, int slice) const {
    return (row / kBrickRows * slices + slice) * layout.bytes();
  }

  __host__ __device__ int64_t packed(int64_t row, int block, int byte) const {
    return brick(row, block / layout.blocks()) +
           layout.place(static_cast<int>(row % kBrickRows), block % layout.blocks(), byte);
  }

  BrickLayout layout;
  int64_t rows;
  int blocks;
  int slices;
};

/// A block of threads packs a brick, and a warp one of its rows, two bytes at a time.
__global__ void ggml_pack_kernel(uint8_t* target, const uint8_t* source, const BrickMatrix m) {
  await_earlier_kernels();
  const int64_t row = int64_t{blockIdx.x / m.slices} * kBrickRows + threadIdx.x / kWarpSize;
  const int first_block = static_cast<int>(blockIdx.x % m.slices) * m.layout.blocks();
  for (auto i = static_cast<int>(threadIdx.x % kWarpSize) * 2; i < m.layout.row_bytes(); i += 2 * kWarpSize) {
    const int block = first_block + i / m.layout.block_bytes();
    const int byte = i % m.layout.block_bytes();
    const uint8_t* const pair = source + m.stored(row, block, byte);
    *reinterpret_cast<uchar2*>(target + m.packed(row, block, byte)) =
        row < m.rows && block < m.blocks ? uchar2{pair[0], pair[1]} : uchar2{};
  }
}

/// The rows in one step of the first axis: more than one in a stack.
int64_t rows_per_index(const Tensor& matrix) { return matrix.rank() == 4 ? matrix.shape[1] : 1; }

class BrickPacking final : public Packing {
 public:
  std::string_view name() const override { return "cuda_ggml_bricks"; }

  // Providers decline plain weights, so there is nothing to pack for those.
  int64_t bytes(const Tensor& matrix) const override {
    if (matrix.dtype != DType::kUInt8) return matrix.bytes();
    const BrickMatrix m(matrix);
    return m.bricks() * m.layout.bytes();
  }

  void pack(const Tensor& packed, int64_t first_row, const Tensor& rows, Stream& stream) const override {
    if (packed.dtype != DType::kUInt8 || rows.numel() == 0) return;
    const Buffer staging = packed.device->allocate(rows.bytes());
    stream.upload(staging.data(), rows.data(), rows.bytes());
    pack_bricks(packed.data() + BrickMatrix(packed).brick(first_row * rows_per_index(packed), 0),
                Tensor::contiguous(*packed.device, staging.data(), rows.dtype, rows.shape), {stream, nullptr});
    stream.synchronize();
  }

  void unpack(const Tensor& packed, int64_t first_row, const Tensor& rows) const override {
    const BrickMatrix m(packed);
    const IndexMap targets = rows.row_map();
    for (int64_t i = 0, count = rows.num_rows(); i < count; ++i) {
      const int64_t row = first_row * rows_per_index(packed) + i / m.blocks;
      uint8_t* const target = rows.data<uint8_t>() + targets(i);
      for (int byte = 0; byte < m.layout.block_bytes(); byte += 2) {
        std::copy_n(packed.data<uint8_t>() + m.packed(row, static_cast<int>(i % m.blocks), byte), 2, target + byte);
      }
    }
  }
};

/// A block of threads takes a slice of one row, and a thread one weight.
template <class T>
__global__ void ggml_brick_rows_kernel(Rows<T> out, const uint8_t* weights, const BrickMatrix m,
                                       const BlockFormat format, bool is_packed, Index indices) {
  __shared__ __align__(2) uint8_t slice[2 * kSliceDepth];
  await_earlier_kernels();
  const int64_t row = indices[blockIdx.x];
  if (row < 0 || row >= m.rows) return;
  const auto thread = static_cast<int>(threadIdx.x);
  const int first_block = static_cast<int>(blockIdx.y) * m.layout.blocks();
  const int blocks = min(m.layout.blocks(), m.blocks - first_block);
  for (int i = thread; i < blocks * format.bytes; i += kSliceDepth) {
    const int block = first_block + i / format.bytes;
    slice[i] = weights[is_packed ? m.packed(row, block, i % format.bytes) : m.stored(row, block, i % format.bytes)];
  }
  __syncthreads();
  if (thread >= blocks * format.weights) return;
  const uint8_t* const block = slice + thread / format.weights * format.bytes;
  const auto half_at = [&](int byte) { return __half2float(*reinterpret_cast<const __half*>(block + byte)); };
  const int weight = thread % format.weights;
  const int group = weight / format.group;
  const float step = half_at(format.d) * static_cast<float>(format.scale(block, group));
  const float offset = format.has_min() ? half_at(format.m) * static_cast<float>(format.min(block, group)) : 0;
  out[blockIdx.x][blockIdx.y * kSliceDepth + thread] =
      static_cast<T>(step * static_cast<float>(format.value(block, weight)) - offset);
}

struct BrickRows : Kernel<ops::GgmlGetRows> {
  static constexpr std::string_view kName = "ggml_brick_rows_kernel";
  static const Packing* packing() { return &ggml_brick_packing(); }

  static Refusal supports(const Op& args) {
    return BrickMatrix(args.W).slices > kMaxGridHeight ? "has too long rows" : Refusal();
  }

  static void run(const Op& args, const Launch& launch) {
    const BrickMatrix m(args.W);
    visit_float_type(args.out.dtype, [&](auto element) {
      using T = decltype(element);
      launch_kernel(ggml_brick_rows_kernel<T>, {dim3(args.out.shape[0], m.slices), kSliceDepth}, launch,
                    Rows<T>(args.out), args.W.data<uint8_t>(), m, *args.matrix().format, args.W.packing != nullptr,
                    Index(args.indices));
    });
  }
};

}  // namespace

const Packing& ggml_brick_packing() {
  static const BrickPacking packing;
  return packing;
}

void pack_bricks(std::byte* target, const Tensor& blocks, const Launch& launch) {
  const BrickMatrix m(blocks);
  launch_kernel(ggml_pack_kernel, {static_cast<unsigned>(m.bricks()), kBrickRows * kWarpSize}, launch,
                reinterpret_cast<uint8_t*>(target), blocks.data<uint8_t>(), m);
}

void add_ggml_packing(Registry& registry) { registry.add_native<BrickRows>(kDevice); }

}  // namespace tenon::cuda
