// Calls both entry points with a different value in every place, and prints what comes back.
#include <cstdio>

#include "providers/flash_attn/library.h"

int main() {
  using namespace tenon::flash_attn;
  using T = at::Tensor;
  const Attention attention{T{"q"}, T{"k"}, T{"v"}, T{"table"}, T{"slopes"}, 0.5F, true, 7, 8, 30};
  const Packed packed{T{"out"}, T{"cu_q"}, T{"cu_k"}, 11, 12};
  const Cached cached{T{"new_k"}, T{"new_v"}, T{"lengths"}, T{"cos"}, T{"sin"}, T{"batch_idx"}, T{"leftpad"}, false, 3};
  for (const Attended& result : {attend(attention, packed), attend(attention, cached)}) {
    std::printf("%s -> %s\n", result.out.name.c_str(), result.lse.name.c_str());
  }
}
