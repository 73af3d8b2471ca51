// Copies a problem into guarded memory as one attncheck_call, and collects the outputs.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "harness/buffer.h"
#include "harness/mask_encoding.h"
#include "harness/paging.h"
#include "spec/conventions.h"
#include "spec/output.h"
#include "spec/problem.h"
#include "spec/tensor_table.h"

namespace attncheck {

// Indexed by TensorInfo::id.
using CallBuffers = std::array<GuardedBuffer, std::size(kTensorTable)>;

// Returns whether the spec and `conventions` define the output of row `i` if it has no visible key.
bool is_empty_row_specified(const Problem& problem, const Conventions& conventions, int64_t b,
                            int64_t i);

// Names an element of an output or a gradient, as in "dk[b=0, h=1, k=5, d=2]".
std::string format_element(const TensorInfo& info, const Shape& index);

// Returns where `call` stores row [b, h, i] of get_logical_shape(), or nullopt if packing omits it.
std::optional<Row> find_stored_row(const attncheck_call& call, const TensorInfo& info, int64_t b,
                                   int64_t h, int64_t i);

// Receives row [b, h, i] of an output or a gradient, in the backend's own dtype and memory.
using OutputRowVisitor =
    std::function<void(const TensorInfo&, int64_t b, int64_t h, int64_t i, const Row&)>;

class StagedCall {
 public:
  StagedCall(const Problem& problem, const Conventions& conventions, CallBuffers& buffers,
             Placement placement, int32_t step_slot = 0);

  // If set, it receives the results, and the arrays of the collected Output stay empty.
  OutputRowVisitor visit_output_row;

  const attncheck_call& get_arguments() const { return call_; }
  int32_t run_kernel(const attncheck_backend& backend, attncheck_reply& reply);

  // Fails if the backend changed an input, wrote outside an output or left part of one unwritten.
  Output collect_output();

  // After collect_output(), changes the arguments into those of the backward pass.
  void stage_backward_pass();
  // Adds the gradients to `output`. Fails like collect_output(), or if the forward results changed.
  void collect_gradients(Output& output);

 private:
  attncheck_tensor allocate_tensor(const TensorInfo& info, uint32_t dtype, const Shape& shape,
                                   const Shape& strides);
  Shape compute_tensor_strides(const TensorInfo& info, Layout layout, const Shape& shape) const;
  attncheck_tensor stage_tensor(const TensorInfo& info, const Array& values);
  attncheck_tensor stage_input(const TensorInfo& info);
  const Array& get_values(const TensorInfo& info) const;
  attncheck_tensor stage_query_rows(const TensorInfo& info, const Array& values);
  attncheck_tensor stage_cache(const TensorInfo& info);
  attncheck_tensor stage_descales(const TensorInfo& info);
  attncheck_tensor stage_output(const TensorInfo& info);
  attncheck_tensor stage_mask(const TensorInfo& info);
  attncheck_tensor extract_new_rows(const TensorInfo& info);
  void check_appended_rows(const TensorInfo& cache_info);
  void stage_tensors(TensorRole role);
  void record_checksums();
  void require_unchanged_inputs() const;
  bool must_be_written(const TensorInfo& info, int64_t b, int64_t h, int64_t i) const;
  Array copy_stored_rows(const TensorInfo& info) const;
  Array read_output(const TensorInfo& info);

  const Problem& problem_;
  const Conventions& conventions_;
  CallBuffers& buffers_;
  Placement placement_;
  double fill_value_;  // for cache slots that hold no key
  attncheck_call call_{};
  MaskRuleEncoder rule_encoder_;
  PageLayout paging_;
  std::vector<int32_t> page_numbers_;
  std::vector<int32_t> cache_indices_;
  Array stored_keys_;  // empty if they equal Problem::k
  std::vector<const TensorInfo*> staged_tensors_;
  size_t read_only_count_ = 0;  // the first this many of `staged_tensors_` have checksums
  std::array<uint64_t, std::size(kTensorTable)> checksums_{};
};

}  // namespace attncheck
