#include "models/weight_update.h"

#include <cstring>
#include <map>

#include "checkpoint/stored_weights.h"
#include "core/foreign_memory.h"
#include "core/packing.h"
#include "core/thread_pool.h"
#include "models/blocks/vocabulary.h"
#include "models/quantization/cache_scales.h"
#include "models/weight_checks.h"

namespace tenon {
namespace {

/// Where a tensor of the checkpoint goes. Some go to several places.
struct Destination {
  const Weight* weight;
  const Weight::Part* part;
  int64_t first_row;
  bool is_in_stack = false;

  const Dims& shape() const { return is_in_stack ? weight->stacked->shape : part->shape; }

  /// The part's values, out of the tensor's.
  Tensor of(const Tensor& given) const {
    if (!is_in_stack) return given;
    const int64_t per_matrix = std::ssize(weight->parts) / given.shape[0];
    const int64_t index = part - weight->parts.data();
    return given.select(0, index / per_matrix).narrow(0, index % per_matrix * part->shape[0], part->shape[0]);
  }
};

std::string bare_module(std::string_view tensor) { return bare_name(tensor.substr(0, tensor.rfind('.'))); }

class Destinations {
 public:
  explicit Destinations(const WeightTable& table) {
    for (const Weight& weight : table) {
      for (int64_t row = 0; const Weight::Part& part : weight.parts) {
        if (is_updatable(weight, part)) {
          by_name_[bare_name(part.name)].push_back({&weight, &part, row});
          if (weight.stacked) by_name_[bare_name(weight.stacked->name)].push_back({&weight, &part, row, true});
        } else {
          quantized_modules_.insert(bare_module(part.name));
        }
        row += part.held_shape()[0];
      }
    }
    if (!has_tied_head(table)) return;
    const std::string head = bare_name(Vocabulary::kHeadModule);
    const std::string embeddings = bare_name(Vocabulary::kEmbeddingModule);
    if (quantized_modules_.contains(embeddings)) {
      quantized_modules_.insert(head);
    } else {
      by_name_[head + ".weight"] = by_name_.at(embeddings + ".weight");
    }
  }

  const std::vector<Destination>& of(const std::string& name) const {
    const auto found = by_name_.find(bare_name(name));
    if (found != by_name_.end()) return found->second;
    require(!is_cache_scale(name), "update_weights: {} is a scale of the KV cache, which cannot be updated", name);
    const std::string module = bare_module(name);
    require(!quantized_modules_.contains(module) && !quantized_modules_.contains(module + ".0.down_proj"),
            "update_weights: {} belongs to a quantised module, which cannot be updated", name);
    refuse("update_weights: the model has no weight named {}", name);
  }

 private:
  std::map<std::string, std::vector<Destination>> by_name_;
  std::set<std::string> quantized_modules_;
};

void check_new_values(const NamedTensor& given, const Dims& shape) {
  const auto& [name, values] = given;
  require(values && values.packing == nullptr, "update_weights: {} is not a plain tensor", name);
  require(is_float(values.dtype) || values.dtype == DType::kFloat64,
          "update_weights: {} is {}, but must be float64, float32, float16 or bfloat16", name, values.dtype);
  require(values.shape == shape, "update_weights: {} must have shape {}, got {}", name, shape, values.shape);
  require(std::ranges::all_of(values.strides, [](int64_t stride) { return stride >= 0; }),
          "update_weights: {} has the negative strides {}", name, values.strides);
}

/// Between host tensors of one shape, by way of float32 as at load. The target's last stride is 1.
void convert_on_host(const Tensor& target, const Tensor& source) {
  const IndexMap targets = target.row_map();
  const IndexMap sources = source.row_map();
  const int64_t width = target.shape[-1];
  const int64_t step = source.strides[-1];
  visit_float(target.dtype, [&]<class To>(To) {
    const auto convert = [&]<class From>(From) {
      parallel_rows(target.num_rows(), width, [&](int64_t row) {
        To* const to = target.data<To>() + targets(row);
        const From* const from = source.data<From>() + sources(row);
        for (int64_t i = 0; i < width; ++i) {
          if constexpr (std::is_same_v<To, From>) {
            to[i] = from[i * step];
          } else {
            to[i] = To(static_cast<float>(from[i * step]));
          }
        }
      });
    };
    source.dtype == DType::kFloat64 ? convert(double()) : visit_float(source.dtype, convert);
  });
}

bool are_equal_in(DType dtype, const Tensor& first, const Tensor& second) {
  if (first.data() == second.data() && first.dtype == second.dtype && first.strides == second.strides) return true;
  const auto converted = [&](const Tensor& tensor) {
    Buffer copy;
    Buffer result = host_device().allocate(tensor.numel() * size_of(dtype));
    convert_on_host(Tensor::contiguous(host_device(), result.data(), dtype, tensor.shape),
                    readable_on_host(tensor, copy));
    return result;
  };
  const Buffer left = converted(first);
  return std::memcmp(left.data(), converted(second).data(), left.bytes()) == 0;
}

/// The corner of `rows` that `values` fill. The rest is padding.
Tensor without_padding(const Tensor& rows, const Tensor& values) {
  Tensor corner = rows;
  corner.shape = values.shape;
  return corner;
}

/// Replaces the rows [first, end) of `weight` with `values`, which zeros fill up. A packing takes whole blocks of rows,
/// so a block that is only partly replaced is unpacked first.
void write_rows(const Tensor& weight, int64_t first, int64_t end, const Tensor& values, const Buffer& staging,
                Stream& stream) {
  const int64_t granule = weight.packing != nullptr ? Packing::kRowMultiple : 1;
  const int64_t stop = std::min(round_up(end, granule), weight.shape[0]);
  for (int64_t row = first / granule * granule; row < stop; row += rows_per_piece(weight)) {
    const int64_t count = std::min(rows_per_piece(weight), stop - row);
    const Tensor piece = Tensor::contiguous(host_device(), staging.data(), weight.dtype, weight.shape.with(0, count));
    for (int64_t block = row; granule > 1 && block < row + count; block += granule) {
      const int64_t size = std::min(granule, stop - block);
      if (block >= first && block + size <= end) continue;
      Buffer copy;
      weight.packing->unpack(readable_on_host(weight, copy), block, piece.narrow(0, block - row, size));
    }
    const int64_t from = std::max(first, row);
    const Tensor replaced = piece.narrow(0, from - row, std::min(end, row + count) - from);
    const int64_t given = std::clamp<int64_t>(values.shape[0] - (from - first), 0, replaced.shape[0]);
    if (values.shape.with(0, given) != replaced.shape) std::fill_n(replaced.data(), replaced.bytes(), std::byte{0});
    if (given > 0) {
      const Tensor source = values.narrow(0, from - first, given);
      convert_on_host(without_padding(replaced, source), source);
    }
    store_rows(weight, row, piece, stream);
  }
}

}  // namespace

bool has_tied_head(const WeightTable& table) {
  const std::string head = bare_name(Vocabulary::kHeadModule);
  return std::ranges::none_of(table, [&](const Weight& weight) { return bare_module(weight.parts[0].name) == head; });
}

bool is_updatable(const Weight& weight, const Weight::Part& part) {
  return !part.recipe && (!weight.dtype || is_float(*weight.dtype));
}

WeightUpdate::WeightUpdate(const WeightTable& table, const UnusedModules& unused,
                           std::span<const NamedTensor> tensors) {
  const Destinations destinations(table);
  std::map<const Weight::Part*, NamedTensor> earlier;
  for (const NamedTensor& tensor : tensors) {
    if (unused.hold(tensor.name) || is_buffer(tensor.name)) continue;
    for (const Destination& place : destinations.of(tensor.name)) {
      check_new_values(tensor, place.shape());
      const Weight::Part& part = *place.part;
      Tensor values = place.of(tensor.values);
      if (const auto [known, is_new] = earlier.try_emplace(&part, NamedTensor{tensor.name, values}); !is_new) {
        require(are_equal_in(place.weight->tensor->dtype, known->second.values, values),
                "update_weights: {} and {} are one weight in this model, but their values differ", known->second.name,
                tensor.name);
        continue;
      }
      if (part.share) values = values.narrow(part.share_axis, part.share->start, part.share->length);
      writes_.push_back({place.weight, &part, place.first_row, values});
    }
  }
}

std::vector<const Weight::Part*> WeightUpdate::parts() const {
  std::vector<const Weight::Part*> parts;
  parts.reserve(writes_.size());
  for (const Write& write : writes_) parts.push_back(write.part);
  return parts;
}

bool WeightUpdate::writes_to(const Tensor* weight) const {
  return std::ranges::any_of(writes_, [&](const Write& write) { return write.weight->tensor == weight; });
}

// The padding has been zero since the memory was allocated.
void WeightUpdate::record_copies(CallSink& sink) const {
  for (const Write& write : writes_) {
    if (!write.is_direct() || write.values.numel() == 0) continue;
    Tensor rows = write.weight->tensor->narrow(0, write.first_row, write.values.shape[0]);
    rows.immutable = false;
    sink.call(ops::Copy{without_padding(rows, write.values), write.values});
  }
}

// A packing takes whole blocks of rows.
bool WeightUpdate::Write::is_staged() const {
  const Tensor& target = *weight->tensor;
  const int64_t end = first_row + values.shape[0];
  return target.packing != nullptr && values.device == target.device && target.device != &host_device() &&
         values.shape == part->held_shape() && first_row % Packing::kRowMultiple == 0 &&
         (end % Packing::kRowMultiple == 0 || end == target.shape[0]);
}

std::vector<StagedWrite> WeightUpdate::staged_writes(Buffer& staging) const {
  constexpr int64_t kPiecesAtOnce = 8;
  std::vector<StagedWrite> staged;
  for (const Write& write : writes_) {
    if (!write.is_staged()) continue;
    const Tensor& weight = *write.weight->tensor;
    const int64_t most_rows = kPiecesAtOnce * rows_per_piece(weight);
    for (int64_t row = 0; row < write.values.shape[0]; row += most_rows) {
      const Tensor values = write.values.narrow(0, row, std::min(most_rows, write.values.shape[0] - row));
      const Tensor rows = Tensor::contiguous(*weight.device, nullptr, weight.dtype, values.shape);
      if (staging.bytes() < rows.bytes()) staging = weight.device->allocate(rows.bytes());
      staged.push_back({{rows, values}, &weight, write.first_row + row});
    }
  }
  for (StagedWrite& write : staged) write.copy.self.base = staging.data();
  return staged;
}

void WeightUpdate::write_through_host(Stream& stream) const {
  Buffer staging;
  for (const Write& write : writes_) {
    if (write.is_direct() || write.is_staged()) continue;
    const Tensor& weight = *write.weight->tensor;
    if (staging.bytes() < piece_bytes(weight)) staging = weight.device->allocate_staging(piece_bytes(weight));
    Buffer copy;
    write_rows(weight, write.first_row, write.first_row + write.part->held_shape()[0],
               readable_on_host(write.values, copy), staging, stream);
  }
}

}  // namespace tenon
