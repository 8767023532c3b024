#include "ops/select_by_accepted.h"
#include "providers/cuda/kernel.cuh"

// A thread for each entry. The entries of one sequence count the same drafts, and so share their loads.
namespace tenon::cuda {
namespace {

struct Sizes {
  int64_t entries;
  int64_t rows;
  int64_t drafts;
  int64_t places;
};

__global__ void select_by_accepted_kernel(Index picks, Index drafts, Index rows, Index places, Index options, Index out,
                                          Sizes sizes) {
  await_earlier_kernels();
  const int64_t entry = thread_in_grid();
  if (entry >= sizes.entries) return;
  const int64_t first_row = rows[entry];
  const int64_t place = places[entry];
  if (first_row < 0 || place < 0 || place >= sizes.places) return;
  int64_t accepted = 0;
  for (; accepted < sizes.drafts; ++accepted) {
    const int64_t row = first_row + accepted;
    if (row >= sizes.rows) return;
    if (picks[row] != drafts[row]) break;
  }
  out.set(place, options[entry * (sizes.drafts + 1) + accepted]);
}

struct SelectByAccepted : Kernel<ops::SelectByAccepted> {
  static constexpr std::string_view kName = "select_by_accepted_kernel";

  static void run(const Op& args, const Launch& launch) {
    const Sizes sizes{args.rows.numel(), args.picks.numel(), args.num_drafts(), args.out.numel()};
    launch_kernel(select_by_accepted_kernel, Grid::covering(sizes.entries), launch, Index(args.picks),
                  Index(args.drafts), Index(args.rows), Index(args.places), Index(args.options), Index(args.out),
                  sizes);
  }
};

}  // namespace

void add_select_by_accepted(Registry& registry) { registry.add_native<SelectByAccepted>(kDevice); }

}  // namespace tenon::cuda
