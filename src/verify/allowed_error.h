#pragma once

#include "conformance/compare.h"
#include "ops/call.h"

namespace tenon::verify {

/// What a right provider's `output` may be off by, for a call on a model's own values, which are on the host.
/// It is a unit in the last place for each time that the operator rounds, plus what float32 sums of its length lose.
conformance::Tolerance allowed_error(const Call& call, const Tensor& output);

}  // namespace tenon::verify
