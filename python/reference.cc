// The oracle for user-supplied tensors: attncheck.reference(), assert_close() and monitor().
#include <algorithm>
#include <cstdio>

#include "attncheck/kernel.h"
#include "base/files.h"
#include "harness/staged_call.h"
#include "oracles/gradient_oracle.h"
#include "oracles/oracle.h"
#include "oracles/user_tensors.h"
#include "properties/user_calls/output_check.h"
#include "properties/user_calls/output_diagnosis.h"
#include "properties/user_calls/saved_call.h"

namespace attncheck {
namespace {

// Calls use_problem(problem, conventions), and turns an exception into a status and a message.
template <class Function>
int32_t run_on_problem(const attncheck_call& call, const attncheck_tensor& bias,
                       const char* declarations, attncheck_reply& reply, Function use_problem) {
  const auto run_function = [&](const attncheck_call&) {
    const Conventions conventions = parse_declarations(declarations);
    use_problem(make_problem_from_call(call, bias, conventions), conventions);
  };
  return run_catching(run_function, call, reply);
}

// Python raises a different exception for this status than for inconsistent arguments.
void require_finite_inputs(const Problem& problem) {
  if (const std::string message = find_non_finite_input(problem); !message.empty())
    throw Unsupported(message + ", so the fault lies before the attention call");
}

void store_results(const Output& results, const attncheck_call& call) {
  for (const TensorInfo& info : kTensorTable) {
    if (!info.result || !get_tensor_data(call, info)) continue;
    const Array& result = results.*info.result;
    for_each_row(result.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      if (const std::optional<Row> stored = find_stored_row(call, info, b, h, i))
        copy_row(result.get_row(b, h, i), *stored);
    });
  }
}

std::string format_diagnosis(const Diagnosis& diagnosis) {
  std::string text;
  if (!diagnosis.picture.empty()) text += "\nwrong: " + diagnosis.picture;
  if (!diagnosis.cause.empty()) text += "\ncause: " + diagnosis.cause;
  if (!diagnosis.declaration.empty())
    text += format_string("\nif the kernel is meant to behave so, it passes with declares=\"{}\"",
                          diagnosis.declaration);
  if (std::string diagram = render_weights(diagnosis.weights); !diagram.empty()) {
    diagram.pop_back();
    text += "\nweights: " + diagram;
  }
  return text;
}

}  // namespace
}  // namespace attncheck

// In each, call->mask is boolean and `bias` additive, and either may be absent. They return
// ATTNCHECK_OK, ATTNCHECK_UNSUPPORTED if an input is not finite, or ATTNCHECK_ERROR for other
// argument errors. reply->message has the reason.
extern "C" {

__attribute__((visibility("default"))) int32_t
attncheck_validate_declarations(const char* declarations, attncheck_reply* reply) {
  return attncheck::run_catching(
      [&](const attncheck_call&) { attncheck::parse_declarations(declarations); }, {}, *reply);
}

// Fills two contiguous float64 buffers of the output's shape. Of call->out, only the dtype is read.
__attribute__((visibility("default"))) int32_t attncheck_reference(const attncheck_call* call,
                                                                   const attncheck_tensor* bias,
                                                                   const char* declarations,
                                                                   attncheck_reply* reply,
                                                                   uint8_t* out, uint8_t* bound) {
  using namespace attncheck;
  return run_on_problem(*call, *bias, declarations, *reply,
                        [&](const Problem& problem, const Conventions& conventions) {
                          require_finite_inputs(problem);
                          const Reference exact = compute_reference(problem, conventions.precision);
                          std::ranges::copy(exact.out.get_bytes(), out);
                          std::ranges::copy(exact.bound.get_bytes(), bound);
                        });
}

// Compares the results in `call` with the oracle. Unless they pass, sets reply->message, and sets
// reply->path to "failed" or "vacuous". A failure's message has a diagnosis if `diagnoses` is set.
__attribute__((visibility("default"))) int32_t attncheck_compare(const attncheck_call* call,
                                                                 const attncheck_tensor* bias,
                                                                 const char* declarations,
                                                                 attncheck_reply* reply,
                                                                 int32_t diagnoses) {
  using namespace attncheck;
  return run_on_problem(
      *call, *bias, declarations, *reply,
      [&](const Problem& problem, const Conventions& conventions) {
        require_finite_inputs(problem);
        Output output = make_output_from_call(*call, problem);
        output.precision = conventions.precision;
        Verdict verdict = judge_output(problem, output, conventions);
        if (verdict.status == Status::kPassed) return;
        if (verdict.is_failed() && diagnoses)
          verdict.message += format_diagnosis(diagnose_output(problem, output, conventions));
        std::snprintf(reply->path, sizeof reply->path, "%s",
                      verdict.is_failed() ? "failed" : "vacuous");
        std::snprintf(reply->message, sizeof reply->message, "%s", verdict.message.c_str());
      });
}

// Stores the exact results of `call` in the float64 tensors of `values`, and their bounds in those
// of `bounds`. Each has the shape of the tensor of the same name in `call`. A row that the spec
// leaves open gets an infinite bound.
__attribute__((visibility("default"))) int32_t attncheck_write_expected(
    const attncheck_call* call, const attncheck_tensor* bias, const char* declarations,
    attncheck_reply* reply, const attncheck_call* values, const attncheck_call* bounds) {
  using namespace attncheck;
  return run_on_problem(
      *call, *bias, declarations, *reply,
      [&](const Problem& problem, const Conventions& conventions) {
        require_finite_inputs(problem);
        const Output output = make_output_from_call(*call, problem);
        GradientReference exact;
        if (problem.c.backward)
          exact = compute_gradient_reference(problem, output.out, conventions.precision);
        Reference forward = compute_reference(problem, conventions.precision);
        for_each_row(forward.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
          if (forward.visible.get_row(b, h, i)[0] == 0 &&
              (conventions.empty_rows != EmptyRows::kZero ||
               !is_empty_row_specified(problem, conventions, b, i)))
            fill_row(forward.bound.get_row(b, h, i), HUGE_VAL);
        });
        exact.value.out = std::move(forward.out);
        exact.bound.out = std::move(forward.bound);
        store_results(exact.value, *values);
        store_results(exact.bound, *bounds);
      });
}

// Writes a safetensors file. The tensors are contiguous, and `metadata` alternates names and
// values.
__attribute__((visibility("default"))) int32_t
attncheck_write_tensors(const char* path, int32_t tensor_count, const char* const* names,
                        const attncheck_tensor* tensors, int32_t metadata_count,
                        const char* const* metadata, attncheck_reply* reply) {
  using namespace attncheck;
  const auto write_tensors = [&](const attncheck_call&) {
    TensorFile file;
    for (int32_t index = 0; index < tensor_count; ++index) {
      const attncheck_tensor& tensor = tensors[index];
      file.add_tensor(names[index], tensor.dtype,
                      {std::end(tensor.shape) - tensor.rank, std::end(tensor.shape)}, tensor.data);
    }
    for (int32_t index = 0; index < metadata_count; index += 2)
      file.metadata[metadata[index]] = metadata[index + 1];
    write_file(path, file.serialize_file());
  };
  return run_catching(write_tensors, {}, *reply);
}

// Writes `call` and its results to the safetensors file `path`, for `attncheck replay`.
__attribute__((visibility("default"))) int32_t attncheck_save_call(const attncheck_call* call,
                                                                   const attncheck_tensor* bias,
                                                                   const char* declarations,
                                                                   attncheck_reply* reply,
                                                                   const char* path) {
  using namespace attncheck;
  return run_on_problem(
      *call, *bias, declarations, *reply, [&](const Problem& problem, const Conventions&) {
        write_file(
            path, make_saved_call(problem, make_output_from_call(*call, problem)).serialize_file());
      });
}
}
