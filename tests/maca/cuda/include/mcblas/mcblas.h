#pragma once

#include <cublas_v2.h>

#define mcblasCreate cublasCreate
#define mcblasGemmStridedBatchedEx cublasGemmStridedBatchedEx
#define mcblasHandle_t cublasHandle_t
#define mcblasSetMathMode cublasSetMathMode
#define mcblasSetStream cublasSetStream
#define mcblasStatus_t cublasStatus_t
#define MCBLAS_COMPUTE_32F CUBLAS_COMPUTE_32F
#define MCBLAS_GEMM_DEFAULT CUBLAS_GEMM_DEFAULT
#define MCBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION
#define MCBLAS_OP_N CUBLAS_OP_N
#define MCBLAS_OP_T CUBLAS_OP_T
#define MCBLAS_STATUS_SUCCESS CUBLAS_STATUS_SUCCESS
#define MACA_R_16BF CUDA_R_16BF
#define MACA_R_16F CUDA_R_16F
#define MACA_R_32F CUDA_R_32F
