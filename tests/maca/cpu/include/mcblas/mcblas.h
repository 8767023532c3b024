#pragma once

#include <mcr/mc_runtime.h>

enum mcblasStatus_t { MCBLAS_STATUS_SUCCESS, MCBLAS_STATUS_INVALID_VALUE };
enum { MCBLAS_OP_N, MCBLAS_OP_T };
enum { MCBLAS_COMPUTE_32F, MCBLAS_GEMM_DEFAULT, MCBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION };

using mcblasHandle_t = mcStream_t*;

#pragma GCC visibility push(default)
mcblasStatus_t mcblasCreate(mcblasHandle_t* handle);
mcblasStatus_t mcblasSetStream(mcblasHandle_t handle, mcStream_t stream);
inline mcblasStatus_t mcblasSetMathMode(mcblasHandle_t /*handle*/, int /*mode*/) { return MCBLAS_STATUS_SUCCESS; }
mcblasStatus_t mcblasGemmStridedBatchedEx(mcblasHandle_t handle, int a_form, int b_form, int m, int n, int k,
                                          const void* alpha, const void* a, macaDataType a_type, int lda,
                                          int64_t a_stride, const void* b, macaDataType b_type, int ldb,
                                          int64_t b_stride, const void* beta, void* c, macaDataType c_type, int ldc,
                                          int64_t c_stride, int batch, int compute_type, int algorithm);
#pragma GCC visibility pop
