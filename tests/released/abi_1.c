// A plug-in as version 1 of the ABI lays it out in memory. It does not include tenon/plugin.h, so that it stands for a
// library that was compiled then and never again.
#include <stdint.h>
#include <string.h>

typedef struct {
  float* data;
  int32_t dtype, rank;
  const int64_t *shape, *strides;
} Tensor;

typedef struct {
  const char* name;
  int32_t kind;
  Tensor tensor;
  int64_t integers[2];
  double real;
  const char* text;
} Argument;

typedef struct {
  const char* op;
  const Argument* arguments;
  int32_t num_arguments;
  void *context, *state, *stream, *workspace;
} Call;

typedef struct {
  const char *op, *device, *name;
  const char* (*supports)(const Call*);
  const char* (*prepare)(const Call*, void**, int64_t*);
  const char* (*run)(const Call*);
  void (*destroy)(void*);
  uint32_t flags;
  int32_t slot;
  int64_t page_multiple;
  const char* kernel;
  void* context;
} Provider;

typedef struct {
  int32_t abi, num_providers;
  const Provider* providers;
} Plugin;

static int marker;

static const Argument* find(const Call* call, const char* name) {
  int32_t i = 0;
  while (i + 1 < call->num_arguments && strcmp(call->arguments[i].name, name) != 0) ++i;
  return &call->arguments[i];
}

static const char* decline(const Call* call) { return call->op; }

static const char* supports(const Call* call) {
  const Argument *input = find(call, "input"), *other = find(call, "other");
  const int are_vectors = input->tensor.rank == 1 && other->kind == 1 && other->tensor.rank == 1;
  return are_vectors && input->tensor.dtype == 0 ? NULL : "takes float32 vectors";
}

static const char* prepare(const Call* call, void** state, int64_t* workspace_bytes) {
  *state = call->context;
  *workspace_bytes = sizeof(float);
  return NULL;
}

static const char* run(const Call* call) {
  if (call->state != &marker || call->workspace == NULL) return "the call's layout has changed";
  const Tensor x = find(call, "input")->tensor, y = find(call, "other")->tensor, out = find(call, "out")->tensor;
  const double alpha = find(call, "alpha")->real;
  for (int64_t i = 0; i < out.shape[0]; ++i) {
    out.data[i * out.strides[0]] = x.data[i * x.strides[0]] + alpha * y.data[i * y.strides[0]];
  }
  return NULL;
}

const Plugin* tenon_plugin(void) {
  // The second one shows that the array's stride is kept.
  static const Provider providers[] = {
      {"add", "cpu", "abi_1", decline, NULL, run, NULL, 0, 0, 0, "first", NULL},
      {"add", "cpu", "abi_1", supports, prepare, run, NULL, 3, 0, 0, "second", &marker},
  };
  static const Plugin plugin = {1, 2, providers};
  return &plugin;
}
