// A oneDNN graph over the caller's memory, which runs only if oneDNN fuses all of it.
#pragma once

#include <initializer_list>
#include <map>
#include <oneapi/dnnl/dnnl_graph.hpp>

namespace attncheck::onednn {

using Op = dnnl::graph::op;
using Value = dnnl::graph::logical_tensor;
using Type = Value::data_type;

class Graph {
 public:
  // Adds an input or output. `data` must outlive the graph.
  Value add_tensor(void* data, Type type, const Value::dims& shape, const Value::dims& strides);
  Value add_scalar(float* value);
  Value add_scalar(int32_t* value);
  // Adds a scalar that oneDNN reads on the host, as dropout's arguments must be.
  Value add_host_scalar(void* value, Type type);
  // Adds an intermediate value, which has no caller-provided memory.
  Value add_temporary(Type type);

  // Adds an operation, whose attributes may be set until compile_and_execute().
  Op& add_operation(Op::kind kind, const std::vector<Value>& inputs,
                    const std::vector<Value>& outputs);
  // Adds an operation without attributes, and returns its one result.
  Value apply_operation(Op::kind kind, const std::vector<Value>& inputs, Type result = Type::f32);

  // Throws Unsupported unless the graph becomes a single partition.
  void compile_and_execute();

 private:
  size_t next_id_ = 0;
  std::vector<Op> ops_;
  std::map<size_t, dnnl::graph::tensor> memory_;
};

// Returns whether oneDNN supports matrix multiplication in `type` on this CPU.
bool has_matmul(Type type);

}  // namespace attncheck::onednn
