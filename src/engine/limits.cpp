#include "engine/limits.h"

#include <algorithm>
#include <numeric>

#include "core/integer.h"

namespace tenon {
namespace {

constexpr int64_t kBlockSizeMultiple = 16;
// Lengths and their prefix sums are int32 on the device.
constexpr int64_t kMaxCachedTokens = 1 << 30;
// Left to the system, and to graphs and vendor libraries.
constexpr double kShareOfFreeMemory = 0.95;
// On a CPU, a page costs memory once it is touched. Cached prefixes alone would in time touch the whole default pool.
constexpr int64_t kIdleTokensOnHost = 8192;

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

}  // namespace

Limits requested_limits(const EngineOptions& options, const ModelConfig& config, const Device& device,
                        int64_t page_multiple) {
  require(options.gpu_memory_utilization > 0 && options.gpu_memory_utilization <= 1,
          "gpu_memory_utilization must be above 0 and at most 1, got {}", options.gpu_memory_utilization);
  Limits limits{};
  limits.max_model_len = options.max_model_len.value_or(config.max_positions);
  require(limits.max_model_len >= 2 && limits.max_model_len <= config.max_positions,
          "max_model_len must be 2 to {}, the model's max_position_embeddings, got {}", config.max_positions,
          limits.max_model_len);
  limits.block_size =
      in_range("block_size", options.block_size.value_or(std::lcm(kBlockSizeMultiple, page_multiple)), 1 << 16);
  require(limits.block_size % kBlockSizeMultiple == 0, "block_size must be a multiple of {}, got {}",
          kBlockSizeMultiple, limits.block_size);
  // A CPU step of this size takes about a second, which bounds how long a prompt holds up other answers.
  const int64_t default_tokens = &device == &host_device() ? 512 : 8192;
  limits.max_num_batched_tokens =
      in_range("max_num_batched_tokens", options.max_num_batched_tokens.value_or(default_tokens), 1 << 20);
  limits.max_num_seqs =
      std::min(in_range("max_num_seqs", options.max_num_seqs, 1 << 14), limits.max_num_batched_tokens);

  const int64_t most_blocks = kMaxCachedTokens / limits.block_size;
  const int64_t useful_blocks = limits.max_num_seqs * ceil_div(limits.max_model_len, limits.block_size);
  limits.num_blocks =
      in_range("num_kv_blocks", options.num_kv_blocks.value_or(std::min(useful_blocks, most_blocks)), most_blocks);
  const bool grows_on_demand = &device == &host_device() && !options.num_kv_blocks;
  limits.max_idle_blocks = grows_on_demand ? ceil_div(kIdleTokensOnHost, limits.block_size) : limits.num_blocks;
  limits.enable_prefix_caching = options.enable_prefix_caching;
  return limits;
}

Limits fit_to_memory(Limits limits, const EngineOptions& options, const MemoryNeeds& needs, const Device& device,
                     const Warn& warn) {
  const auto weights = static_cast<double>(needs.weight_bytes);
  const auto activations = static_cast<double>(needs.activation_bytes);
  const auto block = static_cast<double>(needs.bytes_per_block);
  const int64_t least_blocks =
      options.num_kv_blocks.value_or(ceil_div(options.max_model_len.value_or(1), limits.block_size));
  const double least_cache = block * static_cast<double>(least_blocks);
  const double usable = usable_bytes(options, device) / needs.num_sharing;
  require(weights + activations + least_cache <= usable,
          "the model does not fit on {}: it needs {} ({} of weights, {} of activations, {} of KV cache), but {} is "
          "available{}",
          device.name(), readable_bytes(weights + activations + least_cache), readable_bytes(weights),
          readable_bytes(activations), readable_bytes(least_cache), readable_bytes(usable),
          &device == &host_device() ? "" : text(" with gpu_memory_utilization {}", options.gpu_memory_utilization));

  limits.num_blocks = std::min(limits.num_blocks, static_cast<int64_t>((usable - weights - activations) / block));
  const int64_t pool_tokens = limits.num_blocks * limits.block_size;
  if (pool_tokens < limits.max_model_len) {
    require(!options.max_model_len, "num_kv_blocks {} of block_size {} hold {} tokens, fewer than max_model_len {}",
            limits.num_blocks, limits.block_size, pool_tokens, limits.max_model_len);
    warn(text("the KV cache holds {} tokens, so max_model_len is that and not the model's {}", pool_tokens,
              limits.max_model_len));
    limits.max_model_len = pool_tokens;
  }
  return limits;
}

}  // namespace tenon
