#include "impl/onednn/graph.h"

#include <oneapi/dnnl/dnnl.hpp>

#include "attncheck/kernel.h"

namespace attncheck::onednn {
namespace {

const dnnl::engine& get_cpu_engine() {
  static const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  return engine;
}

}  // namespace

Value Graph::add_tensor(void* data, Type type, const Value::dims& shape,
                        const Value::dims& strides) {
  const Value value(next_id_++, type, shape, strides);
  memory_.emplace(value.get_id(), dnnl::graph::tensor(value, get_cpu_engine(), data));
  return value;
}

Value Graph::add_scalar(float* value) { return add_tensor(value, Type::f32, {1}, {1}); }

Value Graph::add_scalar(int32_t* value) { return add_tensor(value, Type::s32, {1}, {1}); }

Value Graph::add_host_scalar(void* value, Type type) {
  const Value scalar(next_id_++, type, 0, Value::layout_type::strided,
                     Value::property_type::host_scalar);
  memory_.emplace(scalar.get_id(), dnnl::graph::tensor::make_scalar_tensor(scalar, value));
  return scalar;
}

Value Graph::add_temporary(Type type) { return {next_id_++, type}; }

Op& Graph::add_operation(Op::kind kind, const std::vector<Value>& inputs,
                         const std::vector<Value>& outputs) {
  return ops_.emplace_back(next_id_++, kind, inputs, outputs);
}

Value Graph::apply_operation(Op::kind kind, const std::vector<Value>& inputs, Type result) {
  const Value value = add_temporary(result);
  add_operation(kind, inputs, {value});
  return value;
}

void Graph::compile_and_execute() {
  dnnl::graph::graph graph(dnnl::engine::kind::cpu);
  for (const Op& op : ops_) graph.add_op(op);
  graph.finalize();
  const std::vector<dnnl::graph::partition> partitions = graph.get_partitions();
  if (partitions.size() != 1 || !partitions[0].is_supported()) {
    throw Unsupported("oneDNN does not fuse this graph");
  }
  const auto get_bound_tensors = [&](const std::vector<Value>& ports) {
    std::vector<dnnl::graph::tensor> tensors;
    tensors.reserve(ports.size());
    for (const Value& port : ports) tensors.push_back(memory_.at(port.get_id()));
    return tensors;
  };
  const std::vector<Value> inputs = partitions[0].get_input_ports();
  const std::vector<Value> outputs = partitions[0].get_output_ports();
  dnnl::stream stream(get_cpu_engine());
  partitions[0]
      .compile(inputs, outputs, get_cpu_engine())
      .execute(stream, get_bound_tensors(inputs), get_bound_tensors(outputs));
  stream.wait();
}

bool has_matmul(Type type) {
  const dnnl::memory::desc matrix({2, 2}, static_cast<dnnl::memory::data_type>(type),
                                  dnnl::memory::format_tag::ab);
  return static_cast<bool>(dnnl::matmul::primitive_desc(get_cpu_engine(), matrix, matrix, matrix,
                                                        {}, /*allow_empty=*/true));
}

}  // namespace attncheck::onednn
