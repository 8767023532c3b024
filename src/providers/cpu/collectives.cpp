#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "providers/cpu/providers.h"

namespace tenon::cpu {
namespace {

struct AllReduce : Kernel<ops::AllReduce> {
  static constexpr std::string_view kName = "mpi";

  explicit AllReduce(const Op& args) { workspace_bytes = process_group().rank.count * args.tensor.bytes(); }
  static void run(const Op& args, const Launch& launch) { sum_over_ranks(args.tensor, launch.workspace); }
};

struct AllGather : Kernel<ops::AllGather> {
  static constexpr std::string_view kName = "mpi";

  static void run(const Op& args, const Launch& /*launch*/) { args.reference(); }
};

}  // namespace

void add_collectives(Registry& registry) { registry.add_native<AllReduce, AllGather>(kDevice); }

}  // namespace tenon::cpu
