#include "providers/cpu/tile.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "providers/cpu/tile.cpp"
#include <hwy/foreach_target.h>

#include "providers/cpu/tile-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tenon::cpu::HWY_NAMESPACE {
namespace {

template <class Math, int kRows, class Element>
HWY_NOINLINE void multiply_rows(const Tile<Element>& tile) {
  Lookahead ahead = tile.ahead.over(kPanelVectors / vectors_for(kRows) * tile.depth / kTurnColumns<Element>);
  // Prefetching an address that is not mapped is slow.
  if (ahead.next == nullptr) ahead.next = reinterpret_cast<const std::byte*>(tile.panel);
  multiply_columns<Math, kRows>(tile, PanelColumns<Element>{tile.panel}, [&] { ahead.advance(); });
}

template <class Math, class Element>
HWY_INLINE void multiply_tile(const Tile<Element>& tile) {
  with_constant_rows<Math::kTileRows>(tile.rows, [&]<int kRows>() HWY_ATTR { multiply_rows<Math, kRows>(tile); });
}

}  // namespace

void Arithmetic<Unit::kVector>::multiply(const Tile<float>& tile) { multiply_tile<Arithmetic>(tile); }

#if HWY_TARGET <= HWY_AVX3
void Arithmetic<Unit::kDotProduct>::multiply(const Tile<BFloat16>& tile) { multiply_tile<Arithmetic>(tile); }
#endif

}  // namespace tenon::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
