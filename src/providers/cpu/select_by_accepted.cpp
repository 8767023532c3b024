#include "ops/select_by_accepted.h"

#include "providers/cpu/providers.h"

namespace tenon::cpu {
namespace {

// A step has a few hundred entries at most, so nothing would beat the reference's own loop.
struct SelectByAccepted : Kernel<ops::SelectByAccepted> {
  static constexpr std::string_view kName = "by_entry";

  static void run(const Op& args, const Launch& /*launch*/) { args.reference(); }
};

}  // namespace

void add_select_by_accepted(Registry& registry) { registry.add_native<SelectByAccepted>(kDevice); }

}  // namespace tenon::cpu
