#pragma once

#include "ops/adapters/catalog.h"

// What upstream's Python function supplies that the operator's struct needs as a tensor: the results that it returns,
// and numbers given in place of tensors. Shapes are read with care, since nothing has been checked yet.
namespace tenon {

class Completion {
 public:
  virtual ~Completion() = default;
  /// Makes the result `field`, unless the caller gave one.
  virtual void result(Tensor& field, DType dtype, const Dims& shape) = 0;
  /// If the caller gave a number for `field`, makes it a tensor filled with that.
  virtual void number(Tensor& field, DType dtype, const Dims& shape) = 0;
};

template <class Op>
void complete(Op& /*args*/, Completion& /*make*/) {}

inline void complete(ops::Add& args, Completion& make) {
  make.number(args.other, args.input.dtype, {});
  make.result(args.out, args.input.dtype, args.out_shape());
}

inline void complete(ops::Argmax& args, Completion& make) { make.result(args.out, DType::kInt64, args.out_shape()); }

inline void complete(ops::IndexSelect& args, Completion& make) {
  make.result(args.out, args.input.dtype, args.input.shape.with(args.axis(), args.index.numel()));
}

inline void complete(ops::Embedding& args, Completion& make) {
  Operand("weight", args.weight).has_rank(2);
  make.result(args.out, args.weight.dtype, args.input.shape.appended(args.weight.shape[1]));
}

inline void complete(ops::Linear& args, Completion& make) {
  Operand("input", args.input).has_rank(1, kMaxRank);
  Operand("weight", args.weight).has_rank(2);
  make.result(args.out, args.input.dtype, args.input.shape.with(-1, args.weight.shape[0]));
}

inline void complete(ops::Gemm& args, Completion& make) { make.result(args.Y, args.A.dtype, args.out_shape()); }

inline void complete(ops::FusedExperts& args, Completion& make) {
  make.result(args.out, args.hidden_states.dtype, args.hidden_states.shape);
}

inline void complete(ops::TopKTopPSamplingFromLogits& args, Completion& make) {
  Operand("logits", args.logits).has_rank(2);
  make.number(args.top_k, DType::kInt64, {});
  make.number(args.top_p, DType::kFloat32, {});
  make.result(args.out, args.indices ? args.indices.dtype : DType::kInt32,
              {args.indices ? args.indices.numel() : args.logits.shape[0]});
}

inline void complete(ops::ComputeTopkLogprobs& args, Completion& make) {
  Operand("logits", args.logits).has_rank(2);
  const Dims entries = {args.logits.shape[0], 1 + std::clamp<int64_t>(args.num_logprobs, 0, args.logits.shape[1])};
  make.result(args.logprob_token_ids, DType::kInt64, entries);
  make.result(args.logprobs, DType::kFloat32, entries);
  make.result(args.selected_token_ranks, DType::kInt64, {entries[0]});
}

inline void complete(ops::FlashAttnVarlenFunc& args, Completion& make) {
  Operand("q", args.q).has_rank(3);
  make.result(args.out, args.q.dtype, args.q.shape);
  if (args.return_attn_probs) make.result(args.softmax_lse, DType::kFloat32, {args.q.shape[1], args.q.shape[0]});
}

inline void complete(ops::FlashAttnWithKvcache& args, Completion& make) {
  Operand("q", args.q).has_rank(4);
  const Dims& shape = args.q.shape;
  make.number(args.cache_seqlens, DType::kInt32, {shape[0]});
  make.result(args.out, args.q.dtype, shape);
  if (args.return_softmax_lse) make.result(args.softmax_lse, DType::kFloat32, {shape[0], shape[2], shape[1]});
}

inline void complete(ops::TopKTopPQuantile& args, Completion& make) { make.result(args.out, DType::kInt64, {}); }

inline void complete(adapters::RandomSample& args, Completion& make) { make.result(args.out, DType::kInt32, {}); }

inline void complete(adapters::Rope& args, Completion& make) { make.result(args.out, args.x.dtype, args.x.shape); }

inline void complete(adapters::Topksoftmax& args, Completion& make) {
  make.result(args.values, DType::kFloat32, args.out_shape());
  make.result(args.indices, DType::kInt32, args.out_shape());
}

}  // namespace tenon
