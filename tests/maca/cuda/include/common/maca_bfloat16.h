#pragma once

#include <cuda_bf16.h>

using __maca_bfloat16 = __nv_bfloat16;
