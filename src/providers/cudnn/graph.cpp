#include "providers/cudnn/graph.h"

#include <cudnn_frontend.h>

#include <list>
#include <mutex>

namespace tenon::cudnn {
namespace {

namespace fe = cudnn_frontend;

constexpr size_t kMostGraphs = 256;

/// Guards the graphs, and the handle, whose state includes the stream.
std::mutex mutex;

void check(cudnnStatus_t status) {
  if (status != CUDNN_STATUS_SUCCESS) throw Error(text("cuDNN failed: {}", cudnnGetErrorString(status)));
}

void check(fe::error_t status) {
  if (status.is_bad()) throw Error(text("cuDNN failed: {}", status.get_message()));
}

cudnnHandle_t handle() {
  static auto* const shared = [] {
    cudnnHandle_t created = nullptr;
    check(cudnnCreate(&created));
    return created;
  }();
  return shared;
}

class FrontendGraph final : public AttentionGraph {
 public:
  explicit FrontendGraph(const Shape& s) : shape(s) {
    describe();
    fe::error_t status = graph_.validate();
    if (status.is_good()) status = graph_.build_operation_graph(handle());
    if (status.is_good()) status = graph_.create_execution_plans({fe::HeurMode_t::A});
    if (status.is_good()) status = graph_.check_support();
    if (status.is_bad()) refusal_ = text("is declined by cuDNN {}: {}", cudnnGetVersion(), status.get_message());
  }

  Refusal refusal() const override { return refusal_; }

  int64_t compile() override {
    const std::scoped_lock lock(mutex);
    if (!is_compiled_) check(graph_.build_plans());
    is_compiled_ = true;
    int64_t bytes = 0;
    check(graph_.get_workspace_size(bytes));
    return bytes;
  }

  void run(const Addresses& addresses, const Launch& launch) const override {
    std::unordered_map<int64_t, void*> by_id;
    for (int id = kQ; id < std::ssize(addresses); ++id) {
      if (shape.is_packed || (id != kQueryOffsets && id != kOutOffsets)) by_id[id] = addresses[id];
    }
    const std::scoped_lock lock(mutex);
    check(cudnnSetStream(handle(), static_cast<cudaStream_t>(launch.stream.handle())));
    check(graph_.execute(handle(), by_id, launch.workspace));
  }

  Shape shape;

 private:
  using Node = std::shared_ptr<fe::graph::Tensor_attributes>;

  Node integers(Operand id, int64_t rows, int64_t columns = 1) {
    return graph_.tensor(fe::graph::Tensor_attributes()
                             .set_uid(id)
                             .set_data_type(fe::DataType_t::INT32)
                             .set_dim({rows, 1, columns, 1})
                             .set_stride({columns, columns, 1, 1}));
  }

  /// cuDNN's axes are [sequence or block, head, row, element].
  Node lay_out(Node node, Operand id, std::array<int64_t, 3> sizes, const Strides& strides) const {
    node->set_uid(id).set_dim({sizes[0], sizes[1], sizes[2], shape.head_dim});
    node->set_stride({strides[0], strides[1], strides[2], 1});
    return node;
  }

  void describe() {
    const Shape& s = shape;
    graph_.set_io_data_type(s.dtype == DType::kFloat16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
    fe::graph::SDPA_attributes options;
    // Left to choose, the frontend takes the unified implementation for decode, which crashed on cuDNN 9.19.
    options.set_implementation(fe::AttentionImplementation_t::COMPOSITE)
        .set_generate_stats(false)
        .set_attn_scale(s.scale)
        .set_padding_mask(true)
        .set_seq_len_q(integers(kQueryCounts, s.batch))
        .set_seq_len_kv(integers(kKeyCounts, s.batch))
        .set_paged_attention_k_table(integers(kKeyPages, s.batch, s.pages))
        .set_paged_attention_v_table(integers(kValuePages, s.batch, s.pages))
        .set_paged_attention_max_seq_len_kv(static_cast<int>(s.pages * s.page_size));
    if (s.window_left || s.window_right) options.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    if (s.window_left) options.set_diagonal_band_left_bound(*s.window_left + 1);  // It counts the diagonal.
    if (s.window_right) options.set_diagonal_band_right_bound(*s.window_right);

    const std::array queries = {s.batch, s.num_heads, s.max_queries};
    const std::array cache = {s.num_blocks, s.num_kv_heads, s.page_size};
    const auto input = [&] { return graph_.tensor(fe::graph::Tensor_attributes()); };
    const Node q = lay_out(input(), kQ, queries, s.q);
    if (s.is_packed) q->set_ragged_offset(integers(kQueryOffsets, s.batch + 1));
    const Node out = graph_.sdpa(q, lay_out(input(), kK, cache, s.k), lay_out(input(), kV, cache, s.v), options)[0];
    lay_out(out, kOut, queries, s.out)->set_output(true);
    if (s.is_packed) out->set_ragged_offset(integers(kOutOffsets, s.batch + 1));
  }

  fe::graph::Graph graph_;
  Refusal refusal_;
  bool is_compiled_ = false;
};

}  // namespace

std::shared_ptr<AttentionGraph> AttentionGraph::of(const Shape& shape) {
  static auto& recent =
      *new std::list<std::shared_ptr<FrontendGraph>>();  // Never destroyed: cuDNN may be gone by then.
  const std::scoped_lock lock(mutex);
  const auto found = std::ranges::find(recent, shape, &FrontendGraph::shape);
  if (found != recent.end()) {
    recent.splice(recent.begin(), recent, found);
  } else {
    recent.push_front(std::make_shared<FrontendGraph>(shape));
    if (recent.size() > kMostGraphs) recent.pop_back();
  }
  return recent.front();
}

}  // namespace tenon::cudnn
