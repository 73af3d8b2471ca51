// A plugin built against the headers of release 0.1. It appends a hash of each call to the file
// CALL_LOG. As a kernel it forwards to the plugin INNER_PLUGIN.
#include <dlfcn.h>

#include <cstdlib>
#include <fstream>
#include <string_view>
#include <vector>

#include "attncheck/kernel.h"
#include "attncheck/model.h"

namespace {

// FNV-1a over everything that a backend can observe, apart from addresses.
class CallHash {
 public:
  ~CallHash() { std::ofstream(std::getenv("CALL_LOG"), std::ios::app) << state_ << '\n'; }

  template <class T>
  void add_array(const T* values, size_t count) {
    add_values(values != nullptr);
    if (values) add_bytes(values, count * sizeof(T));
  }

  template <class... T>
  void add_values(const T&... values) {
    (add_bytes(&values, sizeof values), ...);
  }

  void add_elements(const attncheck_tensor& tensor) {
    if (!tensor.data) return;
    add_values(tensor.dtype, tensor.rank, tensor.shape, tensor.stride);
    for (int64_t i = 0; i < tensor.shape[2]; ++i) {
      const attncheck::Row row = attncheck::row(tensor, 0, 0, i);
      for (int64_t d = 0; d < row.size; ++d) add_values(row[d]);
    }
  }

  // Also hashes the gaps and canaries, unless the storage is sparse (1 GiB or more).
  void add_storage(const attncheck_tensor& tensor) {
    if (!tensor.data) return;
    add_elements(tensor);
    add_values(static_cast<char*>(tensor.data) - static_cast<char*>(tensor.storage),
               reinterpret_cast<uintptr_t>(tensor.data) % 64, tensor.storage_bytes);
    if (tensor.storage_bytes < (1U << 30)) add_bytes(tensor.storage, tensor.storage_bytes);
  }

 private:
  void add_bytes(const void* data, size_t size) {
    for (size_t i = 0; i < size; ++i)
      state_ = (state_ ^ static_cast<const unsigned char*>(data)[i]) * 0x100000001b3;
  }

  uint64_t state_ = 0xcbf29ce484222325;
};

void log_kernel_call(const attncheck_call& call) {
  CallHash hash;
  hash.add_values(call.threads, call.variant, call.batch, call.scale, call.bottom_right,
                  call.causal, call.prefix, call.window_left, call.window_right, call.chunk,
                  call.softcap, call.pages_per_sequence);
  for (const attncheck_tensor& tensor : {call.q, call.k, call.v, call.out, call.mask, call.lse,
                                         call.weights, call.k_new, call.v_new})
    hash.add_storage(tensor);
  for (const int32_t* bounds : {call.kv_begin, call.kv_end, call.q_begin, call.q_end})
    hash.add_array(bounds, call.batch);
  for (const int32_t* offsets : {call.q_offsets, call.kv_offsets})
    hash.add_array(offsets, call.batch + 1);
  for (const float* values : {call.alibi_slopes, call.sinks})
    hash.add_array(values, call.q.shape[1]);
  hash.add_array(call.kv_hole, call.batch * call.k.shape[2]);
  hash.add_array(call.q_document, call.batch * call.q.shape[2]);
  hash.add_array(call.kv_document, call.batch * call.k.shape[2]);
  hash.add_array(call.page_table, call.batch * call.pages_per_sequence);
}

int32_t run_kernel(void* context, const attncheck_call* call, attncheck_reply* reply) {
  log_kernel_call(*call);
  const auto& inner = *static_cast<const attncheck_backend*>(context);
  return inner.run(inner.context, call, reply);
}

// The output at each position is the ID of the input token at that position.
int32_t run_model(void* /*context*/, const attncheck_model_call* call,
                  attncheck_model_output* output, attncheck_reply* /*reply*/) {
  CallHash hash;
  for (const attncheck_tensor& tensor :
       {call->tokens.ids, call->tokens.real, call->source.ids, call->source.real})
    hash.add_elements(tensor);
  const int64_t batch = call->tokens.ids.shape[2];
  const int64_t length = call->tokens.ids.shape[3];
  hash.add_values(call->use_cache, call->past);
  hash.add_array(call->order, batch);
  static std::vector<float> values;
  const auto* ids = static_cast<const int32_t*>(call->tokens.ids.data);
  values.assign(ids, ids + batch * length);
  output->out = {values.data() + call->past,
                 ATTNCHECK_F32,
                 3,
                 {1, batch, length - call->past, 1},
                 {0, length, 1, 1}};
  return ATTNCHECK_OK;
}

}  // namespace

const attncheck_backend* attncheck_get_backend(const char* name) {
  static const attncheck_model model{sizeof model, 50, 3, run_model};
  static attncheck_backend backend{sizeof backend, ATTNCHECK_ABI_VERSION};
  if (std::string_view(name) == "model") {
    backend.takes = "source pad_mask left_pads cache chunks reorder";
    backend.model = &model;
    return &backend;
  }
  const auto get_inner = reinterpret_cast<decltype(&attncheck_get_backend)>(
      dlsym(dlopen(std::getenv("INNER_PLUGIN"), RTLD_NOW), "attncheck_get_backend"));
  backend.takes = "all";
  backend.context = const_cast<attncheck_backend*>(get_inner(""));
  backend.run = run_kernel;
  return &backend;
}
