#include "providers/cuda/nvidia/tensor_map.h"

#include <array>

#include "providers/cuda/device.h"

namespace tenon::cuda {
namespace {

constexpr int64_t kLeastStrideBytes = 16;

/// The runtime finds the driver's function, so the module loads on a machine that has no driver.
decltype(&cuTensorMapEncodeTiled) find_encoder() {
  constexpr unsigned kFirstVersion = 12000;
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, kFirstVersion, cudaEnableDefault),
        "looking up the driver's tensor maps");
  if (function == nullptr) throw Error("cuda: the driver has no tensor maps");
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
}

}  // namespace

bool is_mappable(const Tensor& tensor) {
  for (int axis = 0; axis < tensor.rank() - 1; ++axis) {
    const int64_t bytes = tensor.strides[axis] * size_of(tensor.dtype);
    if (bytes <= 0 || bytes % kLeastStrideBytes != 0) return false;
  }
  return tensor.numel() > 0 && tensor.has_aligned_rows(kLeastStrideBytes);
}

TensorMap swizzled_map(const void* data, DType dtype, std::initializer_list<MapAxis> axes, Fetch fetch) {
  constexpr size_t kMostAxes = 5;
  static const auto encode = find_encoder();
  std::array<cuuint64_t, kMostAxes> sizes{};
  std::array<cuuint64_t, kMostAxes> stride_bytes{};
  std::array<cuuint32_t, kMostAxes> box{};
  const std::array<cuuint32_t, kMostAxes> steps{1, 1, 1, 1, 1};
  cuuint32_t rank = 0;
  for (const MapAxis& axis : axes) {
    sizes.at(rank) = axis.size;
    // The stride of an axis of one element may be anything, but the driver checks it.
    stride_bytes.at(rank) = axis.size == 1 ? kLeastStrideBytes : axis.stride * size_of(dtype);
    box.at(rank++) = axis.box;
  }
  TensorMap map;
  const bool is_half_wide = box[0] * size_of(dtype) < kSwizzleBytes;
  const CUresult status =
      encode(&map, size_of(dtype) == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8 : CU_TENSOR_MAP_DATA_TYPE_UINT16, rank,
             const_cast<void*>(data), sizes.data(), &stride_bytes[1], box.data(), steps.data(),
             CU_TENSOR_MAP_INTERLEAVE_NONE, is_half_wide ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
             fetch == Fetch::kOneLine ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
             CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) throw Error(text("cuda: making a tensor map failed with error {}", int{status}));
  return map;
}

}  // namespace tenon::cuda
