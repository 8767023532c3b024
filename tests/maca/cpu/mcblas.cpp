#include <common/maca_bfloat16.h>
#include <common/maca_fp16.h>
#include <mcblas/mcblas.h>

mcblasStatus_t mcblasCreate(mcblasHandle_t* handle) {
  *handle = new mcStream_t();
  return MCBLAS_STATUS_SUCCESS;
}

mcblasStatus_t mcblasSetStream(mcblasHandle_t handle, mcStream_t stream) {
  *handle = stream;
  return MCBLAS_STATUS_SUCCESS;
}

mcblasStatus_t mcblasGemmStridedBatchedEx(mcblasHandle_t handle, int a_form, int b_form, int m, int n, int k,
                                          const void* alpha, const void* a, macaDataType a_type, int lda,
                                          int64_t a_stride, const void* b, macaDataType b_type, int ldb,
                                          int64_t b_stride, const void* beta, void* c, macaDataType c_type, int ldc,
                                          int64_t c_stride, int batch, int /*compute_type*/, int /*algorithm*/) {
  const bool a_plain = a_form == MCBLAS_OP_N;
  const bool b_plain = b_form == MCBLAS_OP_N;
  if (a_type != c_type || b_type != c_type || lda < (a_plain ? m : k) || ldb < (b_plain ? k : n) || ldc < m) {
    return MCBLAS_STATUS_INVALID_VALUE;
  }
  const auto multiply = [=, scale = *static_cast<const float*>(alpha),
                         kept = *static_cast<const float*>(beta)]<class T>(T) {
    for (int64_t element = 0; element < int64_t{batch} * n * m; ++element) {
      const int64_t i = element % m;
      const int64_t j = element / m % n;
      const int64_t matrix = element / m / n;
      const T* row = static_cast<const T*>(a) + matrix * a_stride + i * (a_plain ? 1 : lda);
      const T* column = static_cast<const T*>(b) + matrix * b_stride + j * (b_plain ? ldb : 1);
      double sum = 0;
      for (int64_t d = 0; d < k; ++d) {
        sum += static_cast<float>(row[d * (a_plain ? lda : 1)]) * static_cast<float>(column[d * (b_plain ? 1 : ldb)]);
      }
      T& out = static_cast<T*>(c)[matrix * c_stride + j * ldc + i];
      out = static_cast<T>(static_cast<float>(scale * sum + (kept == 0 ? 0 : kept * static_cast<float>(out))));
    }
  };
  emulator::enqueue(*handle, [=] {
    if (c_type == MACA_R_32F) return multiply(float());
    c_type == MACA_R_16F ? multiply(__half()) : multiply(__maca_bfloat16());
  });
  return MCBLAS_STATUS_SUCCESS;
}
