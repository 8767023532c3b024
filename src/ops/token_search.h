#pragma once

#include <cfloat>
#include <cstring>

#include "ops/provider.h"
#include "ops/top_k_top_p_quantile.h"
#include "ops/top_k_top_p_sampling_from_logits.h"

// How kernels sample without sorting. A token's logit and id make a key that orders it, and its probability is a whole
// number, so sums do not depend on their order. Top-k, top-p and the draw then all ask one question: at which key, from
// the greatest down, does a running sum reach a target? A device answers it a digit of the key at a time.
namespace tenon::ops {

enum class Measure : uint8_t { kCount, kMass };

class TokenSearch {
 public:
  /// The mass of the likeliest token. With kMostTokens, any sum fits 63 bits.
  static constexpr float kFullMass = 0x1p40F;
  static constexpr int64_t kMostTokens = 1 << 22;

  static Refusal supports(const Tensor& logits) {
    return logits.shape[-1] <= kMostTokens ? Refusal() : text("takes at most {} tokens", kMostTokens);
  }

  explicit TokenSearch(const Tensor& logits, bool joint = false, double temperature = 1)
      : size_(static_cast<int>(logits.shape[-1])),
        joint_(joint),
        temperature_(static_cast<float>(std::clamp<double>(temperature, FLT_MIN, FLT_MAX))) {
    while (1 << id_bits_ < size_) ++id_bits_;
  }

  TENON_HOST_DEVICE int size() const { return size_; }
  TENON_HOST_DEVICE int key_bits() const { return 32 + id_bits_; }

  /// NaN becomes -inf, and -0 becomes +0. The next two take logits that have been through this.
  TENON_HOST_DEVICE static float cleaned(float logit) { return logit > -INFINITY ? logit + 0.0F : -INFINITY; }

  TENON_HOST_DEVICE uint64_t key_of(float logit, int token) const {
    uint32_t bits = 0;
    memcpy(&bits, &logit, sizeof bits);
    const uint32_t order = (bits >> 31) != 0 ? ~bits : bits | 0x80000000;
    return uint64_t{order} << id_bits_ | (id_mask() - token);
  }

  TENON_HOST_DEVICE static uint64_t mass_of(float logit, float largest) {
    return static_cast<int64_t>((logit == largest ? 1 : expf(logit - largest)) * kFullMass);
  }

  TENON_HOST_DEVICE uint64_t tempered_mass_of(float logit, float largest) const {
    return mass_of(logit == largest ? 0 : (logit - largest) / temperature_, 0);
  }

  /// `row.first_reaching(target, measure)` answers the question above, for a target from 1 to the whole sum.
  /// `row.mass_from(key)` sums the tokens whose keys are at least that.
  template <class Row>
  TENON_HOST_DEVICE int draw(const Row& row, int64_t top_k, float top_p, double uniform_number) const {
    uint64_t last_kept = top_k >= 1 && top_k < size_ ? row.first_reaching(top_k, Measure::kCount) : 0;
    if (top_p > 0 && top_p < 1) {
      const double wanted = ceil(top_p * static_cast<double>(row.mass_from(joint_ ? 0 : last_kept)));
      const uint64_t key = row.first_reaching(static_cast<uint64_t>(wanted), Measure::kMass);
      last_kept = key > last_kept ? key : last_kept;
    }
    const uint64_t mass = row.mass_from(joint_ ? last_kept & ~id_mask() : last_kept);
    const auto passed = static_cast<uint64_t>(uniform_number * static_cast<double>(mass));
    return token_of(row.first_reaching(passed < mass ? passed + 1 : mass, Measure::kMass));
  }

  /// The draw of top_k_top_p_quantile.
  template <class Row>
  TENON_HOST_DEVICE int at_quantile(const Row& row, int64_t top_k, double top_p, double quantile) const {
    const uint64_t kept = row.mass_from(top_k >= 1 && top_k < size_ ? row.first_reaching(top_k, Measure::kCount) : 0);
    const double limit = quantile * fmin(static_cast<double>(kept), top_p * static_cast<double>(row.mass_from(0)));
    const auto target = static_cast<uint64_t>(fmax(ceil(limit), 1.0));
    return token_of(row.first_reaching(target < kept ? target : kept, Measure::kMass));
  }

  /// Picks the digit at which `sums`, from the last down, reach `target`, and takes those above it from `target`.
  template <class Sum>
  TENON_HOST_DEVICE static int pick_digit(const Sum* sums, int digits, uint64_t& target) {
    int digit = digits - 1;
    for (; digit > 0 && sums[digit] < target; --digit) target -= sums[digit];
    return digit;
  }

 private:
  TENON_HOST_DEVICE uint64_t id_mask() const { return (uint64_t{1} << id_bits_) - 1; }
  TENON_HOST_DEVICE int token_of(uint64_t key) const { return static_cast<int>(id_mask() - (key & id_mask())); }

  int size_;
  int id_bits_ = 0;
  bool joint_;
  float temperature_;
};

}  // namespace tenon::ops
