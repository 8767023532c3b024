// Seeded mutations of a small checkpoint. Each must be refused with InvalidInput, or give a model that can be read.
// TENON_FUZZ_ROUNDS lengthens the run.
#include <cstdlib>
#include <cstring>
#include <random>

#include "core/block_format.h"
#include "model_rig.h"
#include "models/open_model.h"
#include "seeded_checkpoint.h"

namespace tenon {
namespace {

constexpr std::string_view kSizes = R"("vocab_size": 6, "hidden_size": 4, "intermediate_size": 2, "head_dim": 4,
    "num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64)";

constexpr std::array kConfigs = {
    R"("architectures": ["Qwen3MoeForCausalLM"], "num_experts": 2, "num_experts_per_tok": 1, "mlp_only_layers": [0],
       "moe_intermediate_size": 2, "decoder_sparse_step": 1, "tie_word_embeddings": true, "eos_token_id": [1, 2],
       "rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 32, "beta_slow": 1, "mscale": 1,
       "mscale_all_dim": 2, "truncate": false, "original_max_position_embeddings": 16}, "rope_theta": 1e6)",
    R"("model_type": "qwen2", "use_sliding_window": true, "sliding_window": 8, "max_window_layers": 1,
       "torch_dtype": "bfloat16", "rms_norm_eps": 1e-6, "rope_parameters": {"rope_type": "linear", "factor": 2})",
    R"("model_type": "mistral", "layer_types": ["full_attention", "sliding_attention"], "rope_parameters":
       {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "rope_theta": 5e5})",
    R"("model_type": "llama", "original_max_position_embeddings": 16, "rope_scaling": {"type": "longrope",
       "short_factor": [1, 2], "long_factor": [3, 4], "factor": 4}, "auto_map": {"AutoConfig": "own.Config"})",
    R"("model_type": "qwen3", "rope_parameters": {"rope_type": "proportional", "partial_rotary_factor": 0.5})"};

// clang-format off
constexpr std::array kValues = {
    "0", "1", "2", "3", "-1", "0.5", "16", "4097", "16777216", "2147483648", "9223372036854775807",
    "9223372036854775808", "18446744073709551616", "1e-15", "1e15", "1e-320", "1e308", "1e999", "NaN", "-Infinity",
    "null", "true", "[]", "{}", "[[1]]", "[1,1,1,1,1,1,1]", "[0,4611686018427387904]", R"("")", R"("\u0000")",
    R"("\ud800")", R"("F64")", R"("F16")", R"("F8_E4M3")", R"("I8")", R"("yarn")", R"("../x")", R"("/")", R"(".")"};
// clang-format on

void ignore(const std::string& /*warning*/) {}

class Fuzz : public testing::Test {
 protected:
  size_t below(size_t end) { return random_() % end; }

  /// Mostly swaps a value for an awkward one, which keeps the JSON valid and so gets past the parser.
  std::string mutated(std::string content) {
    for (size_t edits = 1 + below(2); edits > 0 && !content.empty(); --edits) {
      const size_t at = below(content.size());
      const size_t mark = content.find_first_of(below(2) == 0 ? ":" : ":[", at);
      const size_t kind = below(16);
      if (kind == 0) content.resize(at);
      if (kind == 1) content[at] = static_cast<char>(below(256));
      if (kind == 2) content.erase(at, below(20));
      if (kind == 3) content.insert(at, content.substr(below(content.size()), below(40)));
      if (kind < 4 || mark == std::string::npos) continue;
      content.replace(mark + 1, content.find_first_of(",]}", mark) - mark - 1, kValues[below(kValues.size())]);
    }
    return content;
  }

  static std::string config(size_t index) { return text("{{{}, {}}}", kSizes, kConfigs[index]); }

  /// Holds every weight of the first config, with the experts stacked.
  void make_header() {
    model.write("config.json", config(0));
    const OpenModel opened = open_model(model.folder, "dummy", 0, {});
    std::vector<std::string> entries = {R"("__metadata__": {"format": "pt"})"};
    for (const Weight& weight : opened.model->weight_table()) {
      for (const auto& [name, shape, share, axis, recipe] :
           weight.stacked ? std::vector{*weight.stacked} : weight.parts) {
        const int64_t begin = std::exchange(data_bytes, data_bytes + 2 * shape.product());
        entries.push_back(text(R"("{}": {{"dtype": "BF16", "shape": {}, "data_offsets": [{}, {}]}})", name, shape,
                               begin, data_bytes));
      }
    }
    header = text("{{{}}}", joined(entries));
  }

  std::string safetensors(const std::string& json) const {
    const uint64_t length = json.size();
    std::string prefix(sizeof(length), '\0');
    std::memcpy(prefix.data(), &length, sizeof(length));
    return prefix + json + std::string(data_bytes, '\x3C');
  }

  void read_everything() const {
    const OpenModel opened = open_model(model.folder, "auto", 0, ignore);
    for (const Weight& weight : opened.model->weight_table()) {
      for (const auto& [name, shape, share, axis, recipe] : weight.parts) {
        std::vector<float> values(shape.product());
        const Tensor rows = Tensor::contiguous(host_device(), values.data(), DType::kFloat32, shape);
        ASSERT_NO_THROW(opened.source->read(name, 0, rows)) << "whatever is wrong must be refused on opening";
      }
    }
  }

  void load(std::string_view load_format, Rank rank) const {
    const OpenModel opened = open_model(model.folder, load_format, 0, ignore, {}, rank, {}, {.cache_scales = true});
    const WeightTable table = opened.model->weight_table();
    for (const Weight& weight : table) {
      *weight.tensor =
          Tensor::contiguous(host_device(), nullptr, weight.dtype.value_or(DType::kFloat32), weight.shape());
    }
    load_weights(table, *opened.source, *host_device().create_stream(), {});
  }

  /// A run in which nearly all inputs meet one fate would show little.
  static void run(const std::function<void()>& attempt) {
    const char* asked = std::getenv("TENON_FUZZ_ROUNDS");  // NOLINT(concurrency-mt-unsafe)
    const int64_t rounds = asked != nullptr ? std::stol(asked) : 600;
    int64_t refused = 0;
    for (int64_t round = 0; round < rounds && !HasFailure(); ++round) {
      SCOPED_TRACE(round);
      try {
        attempt();
      } catch (const InvalidInput&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, rounds / 100);
    EXPECT_GT(rounds - refused, rounds / 100);
  }

  TemporaryFolder model;
  std::string header;
  int64_t data_bytes = 0;

 private:
  std::mt19937_64 random_{5};  // NOLINT(*-random-generator-seed,cert-msc*)
};

TEST_F(Fuzz, Configs) {
  run([&] {
    const std::string original = config(below(kConfigs.size()));
    const bool as_overrides = below(4) == 0;
    model.write("config.json", as_overrides ? config(below(kConfigs.size())) : mutated(original));
    const OpenModel opened = open_model(model.folder, "dummy", 0, ignore, as_overrides ? mutated(original) : "");
    for (const Weight& weight : opened.model->weight_table()) ASSERT_GT(weight.shape().product(), 0);
    for (const ComputedTensor& computed : opened.model->computed_tensors(3)) {
      std::vector<float> values(computed.shape.product());
      computed.fill(Tensor::contiguous(host_device(), values.data(), computed.dtype, computed.shape));
      for (const float value : values) ASSERT_TRUE(std::isfinite(value));
    }
  });
}

TEST_F(Fuzz, SafetensorsFiles) {
  make_header();
  run([&] {
    std::string content = below(4) == 0 ? mutated(safetensors(header)) : safetensors(mutated(header));
    if (below(16) == 0 && content.size() > 8) content[below(8)] = static_cast<char>(below(256));
    model.write("model.safetensors", content);
    read_everything();
  });
}

TEST_F(Fuzz, ShardIndexes) {
  make_header();
  model.write("a.safetensors", safetensors(header));
  run([&] {
    model.write(
        "model.safetensors.index.json",
        mutated(R"({"metadata": {"total_size": 9}, "weight_map": {"x": "a.safetensors", "y": "a.safetensors"}})"));
    read_everything();
  });
}

/// One of the tensors that stand for a weight of 64 by 64.
TEST_F(Fuzz, Adapters) {
  const SeededCheckpoint base("llama");
  const ModelRig rig(rig_options(base, "cpu", "bfloat16"), {.max_loras = 1, .max_lora_rank = 8});
  const std::string settings = R"({"peft_type": "LORA", "r": 3, "lora_alpha": 8, "use_rslora": true, "bias": "none",
      "rank_pattern": {"layers.[01].*o_proj": 2}, "alpha_pattern": {"q_proj": 0.5}, "init_lora_weights": true})";
  const int64_t hidden = rig.model.traits().hidden_size;
  const int64_t inner = base.weights.tensors.at("model.layers.0.self_attn.o_proj.weight").shape[1];
  const char* const module = "base_model.model.model.layers.0.self_attn.o_proj";
  data_bytes = 4 * (inner + hidden);
  header = text(R"({{"{0}.lora_A.weight": {{"dtype": "BF16", "shape": [2, {1}], "data_offsets": [0, {2}]}},
      "{0}.lora_B.weight": {{"dtype": "F16", "shape": [{3}, 2], "data_offsets": [{2}, {4}]}}}})",
                module, inner, 4 * inner, hidden, data_bytes);
  run([&] {
    const bool spoils_settings = below(2) == 0;
    model.write("adapter_config.json", spoils_settings ? mutated(settings) : settings);
    model.write("adapter_model.safetensors", safetensors(spoils_settings ? header : mutated(header)));
    rig.model.share_of(rig.model.read_adapter(model.folder));
  });
}

struct QuantizedTensor {
  const char* name;
  const char* type;
  Dims shape;
};

struct QuantizedFormat {
  const char* config;
  std::vector<QuantizedTensor> tensors;
  std::vector<QuantizedTensor> stacks = {};  ///< If any, the experts have these in place of tensors of their own.
};

const std::vector<QuantizedFormat>& quantized_formats() {
  static const std::vector<QuantizedFormat> formats = {
      {R"({"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [32, 32],
           "modules_to_not_convert": ["lm_head", "mlp.gate"]})",
       {{"weight", "F8_E4M3", {64, 64}}, {"weight_scale_inv", "BF16", {2, 2}}}},
      {R"({"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": true, "version": "gemm"})",
       {{"qweight", "I32", {64, 8}}, {"qzeros", "I32", {2, 8}}, {"scales", "F16", {2, 64}}}},
      {R"({"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": true, "lm_head": false,
           "dynamic": {"-:.*[.]gate$": {}, "+:.*o_proj": {"bits": 8, "group_size": -1}}})",
       {{"qweight", "I32", {8, 64}}, {"qzeros", "I32", {2, 8}}, {"scales", "F16", {2, 64}}, {"g_idx", "I32", {64}}}},
      {R"({"quant_method": "compressed-tensors", "format": "pack-quantized", "ignore": ["re:.*(?!q)head"],
           "config_groups": {"a": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "symmetric": false,
           "strategy": "group", "group_size": 32}}, "b": {"targets": ["re:.*none"], "weights": {"num_bits": 8}}}})",
       {{"weight_packed", "I32", {64, 8}},
        {"weight_scale", "F32", {64, 2}},
        {"weight_zero_point", "I32", {8, 2}},
        {"weight_shape", "I64", {2}}}},
      {R"({"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"a": {"targets":
           ["Linear"], "weights": {"type": "float", "strategy": "block", "block_structure": [64, 32]},
           "input_activations": {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": false}}},
           "kv_cache_scheme": {"type": "float", "num_bits": 8, "strategy": "attn_head", "symmetric": true}})",
       {{"weight", "F8_E4M3", {64, 64}}, {"weight_scale", "F16", {1, 2}}, {"input_scale", "F32", {}}}},
      {R"({"quant_method": "fp8", "weight_block_size": [64, 64]})",
       {{"weight", "F8_E4M3", {64, 64}}, {"weight_scale_inv", "F32", {1, 1}}},
       {{"gate_up_proj", "F8_E4M3", {2, 128, 64}},
        {"gate_up_proj_scale_inv", "F32", {2, 2, 1}},
        {"down_proj", "F8_E4M3", {2, 64, 64}},
        {"down_proj_scale_inv", "F32", {2, 1, 1}}}},
      {R"({"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"],
           "weights": {"num_bits": 4, "strategy": "group", "group_size": 32}}}})",
       {{"weight_packed", "I32", {64, 8}}, {"weight_scale", "BF16", {64, 2}}},
       {{"gate_up_proj_packed", "I32", {2, 128, 8}},
        {"gate_up_proj_scale", "BF16", {2, 128, 2}},
        {"down_proj_packed", "I32", {2, 64, 8}},
        {"down_proj_scale", "BF16", {2, 64, 2}},
        {"down_proj_shape", "I64", {3}}}}};
  return formats;
}

class QuantizedFuzz : public Fuzz {
 protected:
  void write_config(const std::string& quantization) const {
    model.write("config.json", text(R"({{"model_type": "qwen3_moe", "vocab_size": 8, "hidden_size": 64, "head_dim": 32,
        "num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts": 2,
        "num_experts_per_tok": 1, "moe_intermediate_size": 64, "quantization_config": {}}})",
                                    quantization));
  }

  void make_tensors(const QuantizedFormat& format) {
    write_config("null");
    entries_.clear();
    data.clear();
    const OpenModel plain = open_model(model.folder, "dummy", 0, {});
    for (const Weight& weight : plain.model->weight_table()) {
      for (const Weight::Part& part : weight.parts) {
        if (!part.name.ends_with("_proj.weight")) {
          add(part.name, "BF16", part.shape);
          continue;
        }
        if (weight.stacked && !format.stacks.empty()) continue;
        const std::string module = part.name.substr(0, part.name.rfind('.') + 1);
        for (const auto& [name, type, shape] : format.tensors) add(module + name, type, shape);
      }
    }
    for (const auto& [name, type, shape] : format.stacks) add(text("model.layers.0.mlp.experts.{}", name), type, shape);
    add("model.layers.0.self_attn.k_scale", "BF16", {2, 1, 1});
    add("model.layers.0.self_attn.v_scale", "F32", {});
    header = text("{{{}}}", joined(entries_));
  }

  std::string data;

 private:
  void add(const std::string& name, std::string_view type, const Dims& shape) {
    const size_t begin = data.size();
    const size_t size = type == "F8_E4M3" ? 1 : type.ends_with("16") ? 2 : type.ends_with("32") ? 4 : 8;
    for (int64_t i = 0; i < shape.product(); ++i) {
      int64_t value = name.ends_with("g_idx") ? i % 2 : 0x3C3C3C3C;
      if (type == "I64") value = shape[0] == 3 && i == 0 ? 2 : 64;  // A shape. A stack's starts with its experts.
      data.append(reinterpret_cast<const char*>(&value), size);
    }
    entries_.push_back(text(R"("{}": {{"dtype": "{}", "shape": {}, "data_offsets": [{}, {}]}})", name, type, shape,
                            begin, data.size()));
  }

  std::vector<std::string> entries_;
};

TEST_F(QuantizedFuzz, ConfigsAndTensors) {
  std::vector<std::pair<std::string, std::string>> files;
  for (const QuantizedFormat& format : quantized_formats()) {
    make_tensors(format);
    files.emplace_back(header, data);
    write_config(format.config);
    model.write("model.safetensors", safetensors(header) + data);
    ASSERT_NO_THROW(load("auto", {})) << format.config;
  }
  run([&] {
    const size_t index = below(files.size());
    const std::string config = quantized_formats()[index].config;
    auto [json, bytes] = files[index];
    const size_t target = below(4);
    for (int i = 0; target == 3 && i < 50; ++i) bytes[below(bytes.size())] = static_cast<char>(below(256));
    write_config(target < 2 ? mutated(config) : config);
    model.write("model.safetensors", safetensors(target == 2 ? mutated(json) : json) + bytes);
    load(target == 0 ? "dummy" : "auto", below(3) == 0 ? Rank{1, 2} : Rank{});
  });
}

/// Small enough that most bytes of the file's header matter.
class GgufFuzz : public Fuzz {
 protected:
  void add_key(std::string_view name, uint32_t type, auto value) {
    put(put(put(keys_, name), type), value);
    ++num_keys_;
  }

  void add_tensor(std::string_view name, const Dims& shape, uint32_t type) {
    put(put(tensors_, name), static_cast<uint32_t>(shape.size()));
    for (int axis = shape.size(); axis-- > 0;) put(tensors_, shape[axis]);
    put(put(tensors_, type), data_bytes);
    data_bytes +=
        round_up(type == 0 ? 4 * shape.product() : find_block_format(type)->stored_shape(shape).product(), 32);
    ++num_tensors_;
  }

  std::string whole_header() const {
    std::string start = "GGUF";
    return put(put(put(start, uint32_t{3}), num_tensors_), num_keys_) + keys_ + tensors_;
  }

 private:
  static std::string& put(std::string& bytes, std::string_view word) { return put(bytes, word.size()) += word; }
  template <class Number>
    requires std::is_arithmetic_v<Number>
  static std::string& put(std::string& bytes, Number value) {
    return bytes.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  std::string keys_;
  std::string tensors_;
  uint64_t num_keys_ = 0;
  uint64_t num_tensors_ = 0;
};

TEST_F(GgufFuzz, Headers) {
  add_key("general.architecture", 8, "llama");
  add_key("llama.attention.layer_norm_rms_epsilon", 6, 1e-5F);
  add_key("tokenizer.ggml.eos_token_id", 4, uint32_t{1});
  for (const auto& [key, size] : {std::pair("block_count", 1U),
                                  {"embedding_length", 32},
                                  {"feed_forward_length", 32},
                                  {"context_length", 64},
                                  {"attention.head_count", 2}}) {
    add_key(text("llama.{}", key), 4, size);
  }
  add_tensor("rope_freqs.weight", {8}, 0);
  for (const char* name : {"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"})
    add_tensor(text("{}.weight", name), {32}, 0);
  add_tensor("token_embd.weight", {32, 32}, 8);
  for (const char* name : {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"}) {
    add_tensor(text("blk.0.{}.weight", name), {32, 32}, name[5] == 'k' ? 0 : 2);
  }
  const std::string data(data_bytes + 32, '\x3C');
  model.write("model.gguf", whole_header() + data);
  ASSERT_NO_THROW(load("auto", {}));
  run([&] {
    std::string bytes = whole_header();
    const size_t at = below(bytes.size());
    bytes[at] = static_cast<char>(below(2) == 0 ? below(256) : bytes[at] ^ 1 << below(8));
    model.write("model.gguf", below(16) == 0 ? bytes.substr(0, at) : bytes + data);
    load("auto", below(3) == 0 ? Rank{1, 2} : Rank{});
  });
}

}  // namespace
}  // namespace tenon
