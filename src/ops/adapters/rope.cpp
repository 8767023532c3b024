#include "ops/adapters/rope.h"

#include "ops/copy.h"
#include "ops/rotary_embedding.h"

namespace tenon::adapters {
namespace {

constexpr int64_t kMostTableElements = int64_t{1} << 30;

bool is_same_view(const Tensor& a, const Tensor& b) {
  return a.data() == b.data() && a.placeholder == b.placeholder && a.strides == b.strides;
}

/// Both adapters, each under its own names for the first two arguments.
void rotate(CallSink& sink, const RopeForward& args, std::string_view states_name, std::string_view positions_name) {
  const auto& [states, position_ids, cos_sin_cache, head_dim, algo, out] = args;
  Operand(states_name, states).has_float_dtype().has_rank(3, 4);
  Operand(states_name, states).has_rows_like(states, states.shape.with(-1, head_dim));
  Operand("out", out).has_rows_like(states, states.shape);
  const Dims tokens = states.shape.without(-1).without(-1);
  require(is_integer(position_ids.dtype), "{} must hold integers, got {}", positions_name, position_ids.dtype);
  Operand(positions_name, position_ids).has_shape(position_ids.rank() == 1 ? Dims{tokens[-1]} : tokens);
  const bool is_neox = algo == static_cast<int64_t>(RopeAlgo::kGptNeox);
  require(is_neox || algo == static_cast<int64_t>(RopeAlgo::kGptJ), "algo must be GPT_J or GPT_NEOX, got {}", algo);

  Tensor positions = position_ids;
  if (positions.dtype != DType::kInt64 || positions.shape != tokens || !positions.is_contiguous()) {
    positions = sink.temporary(DType::kInt64, tokens);
    sink.call(ops::Copy{positions, position_ids});
  }
  if (!is_same_view(out, states)) sink.call(ops::Copy{out, states});
  sink.call(ops::RotaryEmbedding{positions, out, {}, head_dim, cos_sin_cache, is_neox});
}

}  // namespace

void RopeForward::decompose(CallSink& sink) const { rotate(sink, *this, "states", "position_ids"); }

void Rope::decompose(CallSink& sink) const {
  Operand("x", x).has_rank(3, 4);
  require(x.shape[-1] % 2 == 0, "x must have heads of an even size, got shape {}", x.shape);
  const int64_t pairs = x.shape[-1] / 2;
  Operand("sin_table", sin_table).has_dtype(x.dtype).has_rank(2).has_shape({sin_table.shape[0], pairs});
  Operand("cos_table", cos_table).has_dtype(x.dtype).has_shape(sin_table.shape);
  const Tensor cache = sink.temporary(x.dtype, {sin_table.shape[0], 2 * pairs});
  sink.call(ops::Copy{cache.narrow(1, 0, pairs), cos_table});
  sink.call(ops::Copy{cache.narrow(1, pairs, pairs), sin_table});
  rotate(sink, {x, pos_ids, cache, x.shape[-1], algo, out}, "x", "pos_ids");
}

RopeTable::RopeTable(const RopeOptions& options, Device& device, Stream& stream) {
  const int64_t width = options.rotary_dim.value_or(options.head_dim);
  const int64_t rows = options.max_position_embeddings;
  require(width > 0 && width % 2 == 0 && width <= options.head_dim,
          "RoPE: rotary_dim must be even, above 0 and at most head_dim {}, got {}", options.head_dim, width);
  require(rows >= 1 && rows <= kMostTableElements / width, "RoPE: max_position_embeddings must be 1 to {}, got {}",
          kMostTableElements / width, rows);
  require(options.rope_theta > 0, "RoPE: rope_theta must be above 0, got {}", options.rope_theta);
  require(is_float(options.dtype), "RoPE: dtype must be float32, float16 or bfloat16, got {}", options.dtype);

  const Buffer image = host_device().allocate(rows * width * size_of(options.dtype));
  const Tensor on_host = Tensor::contiguous(host_device(), image.data(), options.dtype, {rows, width});
  std::vector<double> row(width);
  for (int64_t position = 0; position < rows; ++position) {
    for (int64_t pair = 0; pair < width / 2; ++pair) {
      const double exponent = -2 * static_cast<double>(pair) / static_cast<double>(width);
      const double angle = static_cast<double>(position) * std::pow(options.rope_theta, exponent);
      row[pair] = std::cos(angle);
      row[width / 2 + pair] = std::sin(angle);
    }
    set_all(on_host.row(position), row);
  }
  memory = device.allocate(image.bytes());
  stream.upload(memory.data(), image.data(), image.bytes());
  stream.synchronize();
  tensor = Tensor::contiguous(device, memory.data(), options.dtype, on_host.shape);
}

}  // namespace tenon::adapters
