#pragma once

namespace tenon {

bool has_avx512_bfloat16();

/// AVX512-VNNI, AVX-VNNI or Arm's dot product, whichever is for vectors of this size.
bool has_int8_dot_product(int vector_bits);

/// Asks Linux to let this process use AMX. False if it will not, or if the processor has no AMX for bfloat16 and int8.
bool enable_amx();

}  // namespace tenon
