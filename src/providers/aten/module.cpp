#include <ATen/ops/add.h>
#include <ATen/ops/argmax.h>
#include <ATen/ops/baddbmm.h>
#include <ATen/ops/embedding.h>
#include <ATen/ops/index_select.h>
#include <ATen/ops/linear.h>
#include <ATen/ops/rms_norm.h>
#include <ATen/ops/silu.h>
#include <ATen/ops/sort.h>

#include "providers/aten/attention.h"

// Slot 8: every operator that ATen has kernels for. Python compiles this file on first use, against the installed
// torch.
namespace tenon::aten {
namespace {

const char* any_call(const Arguments& /*a*/) { return nullptr; }

const char* not_uint32(const TenonTensor& tensor) { return tensor.dtype == TENON_UINT32 ? "has no uint32" : nullptr; }
const char* input_not_uint32(const Arguments& a) { return not_uint32(a.layout("input")); }
const char* ids_not_uint32(const Arguments& a) { return not_uint32(a.layout("topk_ids")); }
const char* no_max_norm(const Arguments& a) { return a.has("max_norm") ? "does not apply max_norm" : nullptr; }

void add(const Arguments& a) {
  at::Tensor out = a["out"];
  const double alpha = a.real("alpha");
  if (!out.is_floating_point()) {
    at::add_out(out, a["input"], a["other"], static_cast<int64_t>(alpha));
  } else if (out.element_size() > 2 || std::abs(alpha) == 1) {
    at::add_out(out, a["input"], a["other"], alpha);
  } else {
    out.copy_(at::add(a["input"].to(at::kFloat), a["other"].to(at::kFloat), alpha));  // Or alpha would be rounded.
  }
}

void argmax(const Arguments& a) {
  at::Tensor out = a["out"];
  at::argmax_out(out, a["input"], a.has("dim") ? std::optional(a.integer("dim")) : std::nullopt, a.flag("keepdim"));
}

void copy(const Arguments& a) { a["self"].copy_(a["src"]); }

void embedding(const Arguments& a) {
  a["out"].copy_(at::embedding(a["weight"], safe_index(a["input"], a["weight"].size(0))));
}

void index_select(const Arguments& a) {
  const at::Tensor input = a["input"];
  const int64_t dim = a.integer("dim");
  a["out"].copy_(at::index_select(input, dim, safe_index(a["index"], input.size(dim))));
}

void linear(const Arguments& a) {
  // As one matrix, so that the bias is added before the one rounding. Misaligned, cuBLAS may sum in half precision.
  const at::Tensor input = a["input"];
  const at::Tensor rows = aligned(input.dim() == 1 ? input.unsqueeze(0) : input.flatten(0, -2));
  const at::Tensor weight = aligned(a["weight"]);
  const auto bias = a.has("bias") ? std::optional(aligned(a["bias"])) : std::nullopt;
  at::Tensor out = a["out"];
  if (input.dim() == 2 && out.is_contiguous()) {
    at::linear_out(out, rows, weight, bias);
  } else {
    out.copy_(at::linear(rows, weight, bias).view(out.sizes()));
  }
}

void gemm(const Arguments& a) {
  const at::Tensor y = a["Y"].dim() == 3 ? a["Y"] : a["Y"].unsqueeze(0);
  const auto batched = [&](const char* name, const char* transposed) {
    return (a.flag(transposed) ? a[name].mT() : a[name])
        .expand({y.size(0), a[name].size(a.flag(transposed) ? -1 : -2), -1});
  };
  y.copy_(at::baddbmm(a.has("C") ? a["C"] : y, batched("A", "transA"), batched("B", "transB"),
                      a.has("C") ? a.real("beta") : 0, a.real("alpha")));
}

void normalize(const Arguments& a, const at::Tensor& out, const at::Tensor& input) {
  if (input.numel() > 0) out.copy_(at::rms_norm(input, {input.size(-1)}, a.optional("weight"), a.real("epsilon")));
}

void rms_norm(const Arguments& a) { normalize(a, a["out"], a["input"]); }

void fused_add_rms_norm(const Arguments& a) { normalize(a, a["input"], a["residual"].add_(a["input"])); }

void silu_and_mul(const Arguments& a) {
  const at::Tensor out = a["out"];
  const int64_t size = out.size(-1);
  out.copy_(at::silu(a["input"].narrow(-1, 0, size)).mul_(a["input"].narrow(-1, size, size)));
}

void topk_softmax(const Arguments& a) {
  const at::Tensor weights = a["topk_weights"];
  const at::Tensor p = a["gating_output"].softmax(1, at::kFloat).nan_to_num_(0, 0, 0);
  const at::Tensor scores = a.has("e_score_correction_bias") ? p.add(a["e_score_correction_bias"]) : p;
  // topk does not say which of two equals comes first.
  const at::Tensor ids = std::get<1>(at::sort(scores, /*stable=*/true, 1, true)).narrow(1, 0, weights.size(1));
  weights.copy_(p.gather(1, ids));
  if (a.flag("renormalize")) weights.div_(weights.sum(1, true)).nan_to_num_(0);
  a["topk_ids"].copy_(a.has("is_padding") ? ids.masked_fill(a["is_padding"].ne(0).unsqueeze(1), -1) : ids);
  a["token_expert_indices"].copy_(at::arange(ids.numel(), ids.options()).view({ids.size(1), ids.size(0)}).t());
}

template <void (*kRun)(const Arguments&), const char* (*kSupports)(const Arguments&) = any_call>
constexpr TenonProvider row(const char* op, const char* kernel, uint32_t flags) {
  return {
      .op = op, .name = "aten", .supports = supports<kSupports>, .run = run<kRun>, .flags = flags, .kernel = kernel};
}

// ATen picks kernels by size, so only what it computes exactly, or element by element, is batch-invariant.
constexpr std::array kTable = {
    row<add, input_not_uint32>("add", "add", TENON_BATCH_INVARIANT),
    row<argmax>("argmax", "argmax", TENON_BATCH_INVARIANT),
    row<copy>("copy_", "copy_", TENON_BATCH_INVARIANT),
    row<embedding, no_max_norm>("embedding", "embedding", TENON_BATCH_INVARIANT),
    row<flash_attn_varlen_func, attention_supports>("flash_attn_varlen_func", "sdpa", TENON_COPIES_TO_HOST),
    row<flash_attn_with_kvcache, kvcache_supports>("flash_attn_with_kvcache", "sdpa", TENON_COPIES_TO_HOST),
    row<fused_add_rms_norm>("fused_add_rms_norm", "add_and_rms_norm", 0),
    row<gemm>("gemm", "baddbmm", 0),
    row<index_select, input_not_uint32>("index_select", "index_select", TENON_BATCH_INVARIANT),
    row<linear>("linear", "linear", 0),
    row<rms_norm>("rms_norm", "rms_norm", 0),
    row<silu_and_mul>("silu_and_mul", "silu_and_mul", 0),
    row<topk_softmax, ids_not_uint32>("topk_softmax", "softmax_and_sort", 0),
};

std::vector<TenonProvider> on_every_device() {
  static int gpu = 0;
  std::vector<TenonProvider> providers;
  for (const char* device : {"cpu", "cuda", "metax"}) {
    for (TenonProvider provider : kTable) {
      provider.device = device;
      provider.context = std::string_view(device) == "cpu" ? nullptr : &gpu;
      providers.push_back(provider);
    }
  }
  return providers;
}

}  // namespace
}  // namespace tenon::aten

const TenonPlugin* tenon_plugin() {
  static const auto* const providers = new std::vector(tenon::aten::on_every_device());
  static const TenonPlugin plugin = {TENON_PLUGIN_ABI, static_cast<int32_t>(providers->size()), providers->data()};
  return &plugin;
}
