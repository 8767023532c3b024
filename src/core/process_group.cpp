#include "core/process_group.h"

#include <atomic>
#include <cstring>

#include "core/tensor.h"

namespace tenon {
namespace {

std::atomic<ProcessGroup*> current_group = nullptr;

}  // namespace

void ProcessGroup::all_gather(void* target, const void* source, int64_t bytes) {
  if (bytes > 0) std::memmove(target, source, bytes);
}

ProcessGroup& process_group() {
  static ProcessGroup alone;
  ProcessGroup* const group = current_group;
  return group == nullptr ? alone : *group;
}

void set_process_group(ProcessGroup* group) { current_group = group; }

// MPI's own reduction has no 16-bit floats, and its order of summation depends on the size.
void sum_over_ranks(const Tensor& tensor, void* scratch) {
  const int ranks = process_group().rank.count;
  const int64_t count = tensor.numel();
  process_group().all_gather(scratch, tensor.data(), tensor.bytes());
  visit_float(tensor.dtype, [&]<class T>(T) {
    const T* const terms = static_cast<const T*>(scratch);
    T* const sums = tensor.data<T>();
    for (int64_t i = 0; i < count; ++i) {
      auto sum = static_cast<float>(terms[i]);
      for (int rank = 1; rank < ranks; ++rank) sum += static_cast<float>(terms[rank * count + i]);
      sums[i] = T(sum);
    }
  });
}

}  // namespace tenon
