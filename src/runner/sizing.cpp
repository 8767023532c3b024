#include "runner/sizing.h"

#include <algorithm>
#include <numeric>
#include <ranges>

#include "core/integer.h"
#include "core/thread_pool.h"
#include "plan/recorder.h"
#include "runner/speculation_settings.h"

namespace tenon {
namespace {

constexpr int64_t kBlockSizeMultiple = 16;
// Lengths and their prefix sums are int32 on the device.
constexpr int64_t kMaxCachedTokens = 1 << 30;
// Left to the system, and to graphs and vendor libraries.
constexpr double kShareOfFreeMemory = 0.95;
// What is kept for cached prefixes alone where memory is dear: on a CPU, whose pages cost nothing until they are
// touched, and in a group with a window, whose pages would otherwise take the room of the full layers'.
constexpr int64_t kIdleTokens = 8192;
// The same for snapshots of recurrent states on a CPU. The least number serves a few conversations.
constexpr int64_t kIdleStateBytes = 1 << 30;
constexpr int64_t kLeastIdleStates = 8;
constexpr int64_t kSpareStates = 32;
// A CPU thread computes this many tokens in a few times what it takes to read the weights.
constexpr int64_t kLeastSharePerThread = 16;

int64_t in_range(std::string_view name, int64_t value, int64_t most) {
  require(value >= 1 && value <= most, "{} must be 1 to {}, got {}", name, most, value);
  return value;
}

double usable_bytes(const EngineOptions& options, const Device& device) {
  const MemoryInfo memory = device.memory();
  const double free = static_cast<double>(memory.available_bytes) * kShareOfFreeMemory;
  if (&device == &host_device()) return free;
  return std::min(free, static_cast<double>(memory.total_bytes) * options.gpu_memory_utilization);
}

// The most pages that a sequence of `length` needs at once, to compute one token after another. A window may begin
// anywhere in a page.
int64_t pages_for(int64_t length, std::optional<int64_t> window, int64_t page_size) {
  const int64_t all = ceil_div(length, page_size);
  return window ? std::min(all, ceil_div(*window - 1, page_size) + 1) : all;
}

// From 1 to `most`, for a test that holds up to some number.
int64_t greatest(int64_t most, const std::function<bool(int64_t)>& fits) {
  const auto candidates = std::views::iota(2, static_cast<int>(std::min(most, kMaxCachedTokens)) + 1);
  return 1 + (std::ranges::partition_point(candidates, fits) - candidates.begin());
}

int64_t useful_pages(const Limits& limits, std::optional<int64_t> window) {
  const auto for_all_seats = [&](std::optional<int64_t> span) {
    return limits.max_num_seqs * pages_for(limits.max_model_len, span, limits.page_size);
  };
  const int64_t beside_windows = ceil_div(limits.max_num_batched_tokens + kIdleTokens, limits.page_size);
  return std::min(for_all_seats({}), for_all_seats(window) + beside_windows);
}

// A running sequence has its own state, and snapshots in its prompt and in its answer.
int64_t useful_states(const Limits& limits) {
  return limits.enable_prefix_caching ? 3 * limits.max_num_seqs + kSpareStates : limits.max_num_seqs;
}

// To resume, a sequence reads a snapshot and writes its own slot.
int64_t least_states(const Limits& limits) {
  return std::min<int64_t>(limits.num_state_slots, limits.enable_prefix_caching ? 2 : 1);
}

}  // namespace

int64_t seats_beside_snapshots(const Limits& limits) {
  const int64_t slots = limits.num_state_slots;
  if (slots == 0) return limits.max_num_seqs;
  return std::min(limits.max_num_seqs, slots - (limits.enable_prefix_caching ? ceil_div(slots, 4) : 0));
}

Limits requested_limits(const EngineOptions& options, int64_t max_positions, const std::vector<LayerCache>& groups,
                        int64_t bytes_per_state, const Device& device, int64_t page_multiple) {
  require(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1,
          "gpu_memory_utilization must be above 0 and at most 1, got {}", options.gpu_memory_utilization);
  Limits limits{};
  limits.max_model_len = options.max_model_len.value_or(max_positions);
  require(limits.max_model_len >= 2 && limits.max_model_len <= max_positions,
          "max_model_len must be 2 to {}, the model's max_position_embeddings, got {}", max_positions,
          limits.max_model_len);
  limits.page_size =
      in_range("block_size", options.block_size.value_or(std::lcm(kBlockSizeMultiple, page_multiple)), 1 << 16);
  require(limits.page_size % kBlockSizeMultiple == 0, "block_size must be a multiple of {}, got {}", kBlockSizeMultiple,
          limits.page_size);
  // A CPU step of this size takes about a second, which bounds how long a new request waits.
  const bool is_host = &device == &host_device();
  const int64_t default_tokens = is_host ? 512 : 8192;
  limits.max_num_batched_tokens =
      in_range("max_num_batched_tokens", options.max_num_batched_tokens.value_or(default_tokens), kMostStepTokens);
  limits.max_num_seqs =
      std::min(in_range("max_num_seqs", options.max_num_seqs, 1 << 14), limits.max_num_batched_tokens);
  limits.least_share = is_host ? kLeastSharePerThread * thread_count() : limits.max_num_batched_tokens;

  const int64_t most_pages = kMaxCachedTokens / limits.page_size;
  for (const LayerCache& group : groups) {
    const int64_t useful = std::min(useful_pages(limits, group.window), most_pages);
    limits.groups.push_back(
        {group.window, in_range("num_kv_blocks", options.num_kv_blocks.value_or(useful), most_pages)});
  }
  limits.max_idle_pages = is_host && !options.num_kv_blocks ? ceil_div(kIdleTokens, limits.page_size) : most_pages;
  limits.enable_prefix_caching = options.enable_prefix_caching;
  limits.max_adapters = options.enable_lora ? options.max_loras : 0;
  if (bytes_per_state > 0) {
    limits.num_state_slots = useful_states(limits);
    limits.max_idle_states = is_host ? std::max(kLeastIdleStates, kIdleStateBytes / bytes_per_state) : INT64_MAX;
  }
  return limits;
}

Limits with_room_for_drafts(Limits limits, int64_t max_drafts) {
  limits.max_draft_tokens = std::min(
      {SpeculationSettings::kMostDraftsInStep, limits.max_num_seqs * max_drafts, limits.max_num_batched_tokens - 1});
  // Drafts take half of the free slots, while those of the step before may still hold theirs.
  if (limits.num_state_slots > 0) limits.num_state_slots += 3 * max_drafts;
  return limits;
}

Limits fit_to_memory(Limits limits, const EngineOptions& options, const MemoryNeeds& needs, const Device& device,
                     const Warn& warn) {
  const auto cache_bytes = [&](const auto& pages_of) {
    double bytes = 0;
    for (size_t index = 0; index < limits.groups.size(); ++index) {
      const CacheGroup& group = limits.groups[index];
      const int64_t pages = pages_of(group) + (group.window ? 1 : 0);
      bytes += static_cast<double>(needs.bytes_per_page[index]) * static_cast<double>(pages);
    }
    return bytes;
  };
  const auto weights = static_cast<double>(needs.weight_bytes);
  const auto activations = static_cast<double>(needs.activation_bytes);
  const double least_cache = cache_bytes([&](const CacheGroup& group) {
    return options.num_kv_blocks.value_or(pages_for(options.max_model_len.value_or(1), group.window, limits.page_size));
  });
  const double usable = usable_bytes(options, device) / needs.num_sharing;
  const auto state = static_cast<double>(needs.bytes_per_state);
  const double least_state = state * static_cast<double>(least_states(limits));
  const double least = weights + activations + least_cache + least_state;
  require(least <= usable,
          "the model does not fit on {}: it needs {} ({} of weights, {} of activations, {} of KV cache{}), but {} is "
          "available{}",
          device.name(), readable_bytes(least), readable_bytes(weights), readable_bytes(activations),
          readable_bytes(least_cache), state > 0 ? text(", {} of recurrent state", readable_bytes(least_state)) : "",
          readable_bytes(usable),
          &device == &host_device() ? "" : text(" with gpu_memory_utilization {}", options.gpu_memory_utilization));

  double room = usable - weights - activations;
  if (state > 0) {
    // Recurrent states get half of the room, or all that the pages have no use for.
    const double most_cache = cache_bytes([](const CacheGroup& group) { return group.num_pages; });
    const double for_states = room - std::max(least_cache, std::min(most_cache, room / 2));
    limits.num_state_slots =
        std::clamp(static_cast<int64_t>(for_states / state), least_states(limits), limits.num_state_slots);
    room -= state * static_cast<double>(limits.num_state_slots);
  }

  // Each pool first gets what one sequence needs: of the length that was asked for, or else of the longest that takes
  // half of the memory. The rest is shared out up to one cap.
  const int64_t assured = options.max_model_len.value_or(greatest(limits.max_model_len, [&](int64_t length) {
    return cache_bytes([&](const CacheGroup& group) { return pages_for(length, group.window, limits.page_size); }) <=
           room / 2;
  }));
  const auto capped = [&](const CacheGroup& group, int64_t cap) {
    return std::min(group.num_pages, std::max(cap, pages_for(assured, group.window, limits.page_size)));
  };
  const int64_t cap = greatest(kMaxCachedTokens, [&](int64_t tried) {
    return cache_bytes([&](const CacheGroup& group) { return capped(group, tried); }) <= room;
  });
  int64_t longest = limits.max_model_len;
  for (CacheGroup& group : limits.groups) {
    group.num_pages = capped(group, cap);
    if (group.num_pages < pages_for(limits.max_model_len, group.window, limits.page_size)) {
      longest = std::min(longest, group.num_pages * limits.page_size);
    }
  }
  if (longest < limits.max_model_len) {
    require(!options.max_model_len, "num_kv_blocks {} of block_size {} hold {} tokens, fewer than max_model_len {}",
            longest / limits.page_size, limits.page_size, longest, limits.max_model_len);
    warn(text("the KV cache holds {} tokens, so max_model_len is that and not the model's {}", longest,
              limits.max_model_len));
    limits.max_model_len = longest;
  }
  return limits;
}

std::optional<Limits> fit_with_optional_bytes(int64_t bytes, const Limits& without, const Limits& requested,
                                              const EngineOptions& options, MemoryNeeds needs,
                                              const Device& device) try {
  needs.weight_bytes += bytes;
  const Limits with = fit_to_memory(requested, options, needs, device, [](const std::string& /*warning*/) {});
  const auto keeps_most = [](int64_t left, int64_t of) { return left >= of - of / 8; };
  const bool costs_little =
      with.max_model_len >= without.max_model_len && keeps_most(with.num_state_slots, without.num_state_slots) &&
      std::ranges::equal(with.groups, without.groups, keeps_most, &CacheGroup::num_pages, &CacheGroup::num_pages);
  return costs_little ? std::optional(with) : std::nullopt;
} catch (const InvalidInput&) {
  return {};
}

int64_t largest_workspace_bytes(const Recorder& recording) {
  int64_t most = 0;
  for (const Recorder::Step& step : recording.steps()) {
    if (step.provider->slot != kNativeSlot) continue;
    Call call = step.call;
    call.for_each_tensor([&](const FieldInfo& field, Tensor& tensor) {
      if (field.role == Role::kWeight) tensor.packing = step.provider->packing;  // As it will be, once it is loaded.
    });
    most = std::max(most, step.provider->prepare(call)->workspace_bytes());
  }
  return most;
}

}  // namespace tenon
