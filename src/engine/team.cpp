#include "engine/team.h"

#include <algorithm>
#include <cstdlib>
#include <sstream>
#include <utility>

#include "plan/modules.h"

namespace tenon {
namespace {

constexpr int64_t kDismissal = -1;
constexpr size_t kSettingsBytes = 512;

// Python may exit without destroying its engine.
Team* working_team = nullptr;

std::optional<int> launch_variable(const char* name) {
  const char* const value = std::getenv(text("OMPI_COMM_WORLD_{}", name).c_str());
  int number = 0;
  return value != nullptr && std::istringstream(value) >> number ? std::optional(number) : std::nullopt;
}

std::vector<int64_t> of_each_rank(ProcessGroup& group, int64_t value) {
  std::vector<int64_t> values(group.rank.count);
  group.all_gather(values.data(), &value, sizeof value);
  return values;
}

}  // namespace

std::optional<Rank> launched_rank() {
  const std::optional<int> index = launch_variable("RANK");
  const std::optional<int> count = launch_variable("SIZE");
  return index && count ? std::optional(Rank{*index, *count}) : std::nullopt;
}

Team::Team(int64_t size) : ranks_on_machine_(launch_variable("LOCAL_SIZE").value_or(1)) {
  const std::optional<Rank> rank = launched_rank();
  require(rank.has_value(), "tensor_parallel_size={0} needs the program to run under Open MPI's `mpirun -n {0}`", size);
  require(rank.value().count == size, "tensor_parallel_size is {}, but mpirun started {} ranks", size,
          rank.value().count);
  require(
      has_module("mpi"),
      "tensor_parallel_size={} needs Open MPI, which was not found when Tenon was built: install it (libopenmpi-dev "
      "and openmpi-bin on Debian), and then Tenon again",
      size);
  choose_gpu();
  Registry unused;
  load_module(unused, "mpi");
  group_ = &process_group();
  group_->shares_gpus = std::ranges::max(of_each_rank(*group_, ranks_on_gpu_)) > 1;
}

// Tenon, its libraries and plug-ins all use the first visible GPU. The others stay visible for direct transfers.
void Team::choose_gpu() {
  const int place = launch_variable("LOCAL_RANK").value_or(0);
  std::vector<std::string> gpus;
  if (const char* const visible = std::getenv("CUDA_VISIBLE_DEVICES")) {
    std::istringstream list(visible);
    for (std::string gpu; std::getline(list, gpu, ',');) gpus.push_back(gpu);
  } else {
    while (std::ssize(gpus) < ranks_on_machine_) gpus.push_back(text("{}", gpus.size()));
  }
  gpus.resize(ranks_on_machine_);  // An empty name hides every GPU from a rank that has none.
  std::vector<std::string> order = {gpus.at(place)};
  if (!order[0].empty()) ranks_on_gpu_ = static_cast<int>(std::ranges::count(gpus, order[0]));
  for (const std::string& gpu : gpus) {
    if (!order[0].empty() && !gpu.empty() && std::ranges::count(order, gpu) == 0) order.push_back(gpu);
  }
  setenv("CUDA_VISIBLE_DEVICES", joined(order, ",").c_str(), /*replace=*/1);
}

void Team::require_same(const std::string& settings) const {
  std::string own = settings;
  own.resize(kSettingsBytes - 1);
  std::string all(kSettingsBytes * group_->rank.count, '\0');
  group_->all_gather(all.data(), own.c_str(), kSettingsBytes);
  const auto of = [&](int rank) { return std::string_view(all.c_str() + rank * kSettingsBytes); };
  for (int rank = 1; rank < group_->rank.count; ++rank) {
    require(
        of(rank) == of(0),
        "the ranks need the same model and settings, and on GPUs one each, but rank 0 has ({}) and rank {} has ({})",
        of(0), rank, of(rank));
  }
}

int64_t Team::least(int64_t value) const { return std::ranges::min(of_each_rank(*group_, value)); }

void Team::start() {
  least(0);
  is_working_ = true;
  if (group_->rank.index > 0) return;
  working_team = this;
  std::ignore = std::atexit([] {
    if (working_team != nullptr) working_team->disband();
  });
}

void Team::send(void* data, int64_t bytes) const {
  if (!is_working_) throw Error("an earlier step failed, and the ranks of tensor parallelism cannot go on after that");
  group_->broadcast(&bytes, sizeof bytes);
  group_->broadcast(data, bytes);
}

bool Team::receive(void* data) {
  int64_t bytes = 0;
  group_->broadcast(&bytes, sizeof bytes);
  if (bytes == kDismissal) {
    group_->leave();
    return false;
  }
  group_->broadcast(data, bytes);
  return true;
}

void Team::disband() {
  if (std::exchange(is_working_, false) && group_->rank.index == 0) {
    int64_t dismissal = kDismissal;
    group_->broadcast(&dismissal, sizeof dismissal);
    group_->leave();
  }
  working_team = nullptr;
  set_process_group(nullptr);
}

}  // namespace tenon
