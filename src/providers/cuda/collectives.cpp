#include <dlfcn.h>

#include <map>
#include <mutex>

#include "ops/all_gather.h"
#include "ops/all_reduce.h"
#include "providers/cuda/device.h"
#include "providers/cuda/providers.h"

#if __has_include(GPU_CCL_HEADER)
#include GPU_CCL_HEADER
#define TENON_HAS_CCL
#endif

// The vendor's collectives, and a way through the host for what those cannot do.
namespace tenon::cuda {
namespace {

#if defined(TENON_HAS_CCL)

#define TENON_QUOTE(name) #name
#define TENON_FIND(name) find<decltype(&(name))>(TENON_QUOTE(name))

/// Loaded on first use, so that one GPU needs no such library, and PyTorch may load its own first.
struct Library {
  template <class Function>
  Function find(const char* name) {
    void* const function = failure ? nullptr : dlsym(handle, name);
    if (function == nullptr && !failure) failure = text("finds no {} in {}", name, kCollectivesLibrary);
    return reinterpret_cast<Function>(function);
  }

  void check(GPU_CCL(Result_t) status, std::string_view action) const {
    if (status != GPU_CCL(Success)) throw Error(text("{}: {} failed: {}", kCollectivesName, action, describe(status)));
  }

  void* handle = dlopen(kCollectivesLibrary, RTLD_NOW | RTLD_LOCAL);
  Refusal failure = handle == nullptr ? text("cannot be loaded ({})", dlerror()) : Refusal();
  decltype(&GPU_CCL(GetErrorString)) describe = TENON_FIND(GPU_CCL(GetErrorString));
  decltype(&GPU_CCL(GetUniqueId)) make_id = TENON_FIND(GPU_CCL(GetUniqueId));
  decltype(&GPU_CCL(CommInitRank)) join = TENON_FIND(GPU_CCL(CommInitRank));
  decltype(&GPU_CCL(AllReduce)) all_reduce = TENON_FIND(GPU_CCL(AllReduce));
  decltype(&GPU_CCL(AllGather)) all_gather = TENON_FIND(GPU_CCL(AllGather));
};

const Library& library() {
  static const Library instance;
  return instance;
}

/// One for each group that the process is ever in. None is destroyed, since that would wait for ranks that have died.
GPU_CCL(Comm_t) communicator() {
  static std::mutex mutex;
  static std::map<const ProcessGroup*, GPU_CCL(Comm_t)> communicators;
  const std::scoped_lock lock(mutex);
  ProcessGroup& group = process_group();
  if (!communicators.contains(&group)) {
    GPU_CCL(UniqueId) id{};
    if (group.rank.index == 0) library().check(library().make_id(&id), "starting");
    group.broadcast(&id, sizeof id);
    GPU_CCL(Comm_t) joined = nullptr;
    library().check(library().join(&joined, group.rank.count, id, group.rank.index), "connecting the ranks");
    communicators[&group] = joined;
  }
  return communicators[&group];
}

template <class Operator>
struct Collective : Kernel<Operator> {
  static constexpr std::string_view kName = kCollectivesName;

  static Refusal supports(const Operator& /*args*/) {
    return process_group().shares_gpus ? "needs a GPU for each rank" : library().failure;
  }

  GPU_CCL(Comm_t) ranks = communicator();
};

struct AllReduce : Collective<ops::AllReduce> {
  void run(const Op& args, const Launch& launch) const {
    const Tensor& tensor = args.tensor;
    const auto half = tensor.dtype == DType::kFloat16 ? GPU_CCL(Float16) : GPU_CCL(Bfloat16);
    library().check(library().all_reduce(tensor.data(), tensor.data(), tensor.numel(),
                                         tensor.dtype == DType::kFloat32 ? GPU_CCL(Float32) : half, GPU_CCL(Sum), ranks,
                                         stream_of(launch)),
                    Op::kName);
  }
};

struct AllGather : Collective<ops::AllGather> {
  void run(const Op& args, const Launch& launch) const {
    args.check_ranks();
    library().check(library().all_gather(args.input_tensor.data(), args.output_tensor.data(), args.input_tensor.bytes(),
                                         GPU_CCL(Uint8), ranks, stream_of(launch)),
                    Op::kName);
  }
};

#endif

/// Downloads `input`, lets `work` turn it into the result, and uploads that. `work` gets room for a copy from each
/// rank.
void through_host(const Tensor& input, const Tensor& output, const Launch& launch,
                  const std::function<const void*(const Tensor& own, void* all)>& work) {
  std::vector<std::byte> own(input.bytes());
  std::vector<std::byte> all(own.size() * process_group().rank.count);
  launch.stream.download(own.data(), input.data(), input.bytes());
  launch.stream.synchronize();
  const void* result = work(Tensor::contiguous(host_device(), own.data(), input.dtype, input.shape), all.data());
  launch.stream.upload(output.data(), result, output.bytes());
  launch.stream.synchronize();
}

struct AllReduceOnHost : Kernel<ops::AllReduce> {
  static constexpr std::string_view kName = "mpi";

  static void run(const Op& args, const Launch& launch) {
    through_host(args.tensor, args.tensor, launch, [](const Tensor& own, void* all) {
      sum_over_ranks(own, all);
      return own.data();
    });
  }
};

struct AllGatherOnHost : Kernel<ops::AllGather> {
  static constexpr std::string_view kName = "mpi";

  static void run(const Op& args, const Launch& launch) {
    args.check_ranks();
    through_host(args.input_tensor, args.output_tensor, launch, [](const Tensor& own, void* all) {
      process_group().all_gather(all, own.data(), own.bytes());
      return all;
    });
  }
};

}  // namespace

void add_collectives(Registry& registry) {
#if defined(TENON_HAS_CCL)
  Provider sum = native_provider<AllReduce>(kDevice);
  // The order of the terms depends on an element's place in the tensor, which does not matter for two.
  sum.batch_invariant = process_group().rank.count <= 2;
  registry.add(std::move(sum));
  registry.add_native<AllGather>(kDevice);
#endif
  for (Provider provider : {native_provider<AllReduceOnHost>(kDevice), native_provider<AllGatherOnHost>(kDevice)}) {
    provider.capturable = false;
    provider.copies_to_host = true;
    registry.add(std::move(provider));
  }
}

}  // namespace tenon::cuda
