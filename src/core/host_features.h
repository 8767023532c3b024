#pragma once

namespace tenon {

bool has_avx512_bfloat16();

/// Asks Linux to let this process use AMX. False if it will not, or if the processor has no AMX for bfloat16.
bool enable_amx();

}  // namespace tenon
