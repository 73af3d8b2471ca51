// The interface through which a property calls the kernel under test.
#pragma once

#include <functional>
#include <optional>
#include <span>
#include <string>

#include "harness/capabilities.h"
#include "harness/staged_call.h"
#include "harness/verdict.h"

namespace attncheck {

// Loads a plugin for the rest of the process. Throws InputError.
const attncheck_backend& load_plugin(const std::string& path, const std::string& name);

class Backend {
 public:
  explicit Backend(const attncheck_backend& descriptor, const std::string& declarations = "");

  BackendCapabilities capabilities;
  // The constraint from --where and the ledger. Calls that a property derives must satisfy it too.
  Constraint allowed;
  // Under a contract, a refusal is a failure, and a precision class stated for one call is ignored.
  bool has_contract = false;
  // The file that the properties in properties/user_calls/ read.
  std::string saved_call_path;
  // Called with each problem before it is passed to the backend.
  std::function<void(const Problem&)> on_call;
  // Called before each kernel call, without `status`, and after it, with `status`.
  std::function<void(const Problem&, const attncheck_call&, std::optional<int32_t> status,
                     uint32_t precision)>
      on_arguments;
  // The path that the last call reported, and its case.
  std::string path;
  std::string call_note;  // the reply's `message` of the last call, if that call succeeded
  Case last_call;
  // Accumulated from the replies since evaluate_property() reset them.
  uint32_t reported_precision = 0;
  double compile_seconds = 0;

  const Conventions& get_conventions() const { return capabilities.conventions; }
  bool is_supported(const Case& c) const { return capabilities.supported.is_satisfied_by(c); }
  bool is_allowed(const Case& c) const { return is_supported(c) && allowed.is_satisfied_by(c); }
  CallLimits get_call_limits() const { return {capabilities.supported, allowed}; }

  // Builds the problem for `c` with this backend's conventions.
  Problem build_problem(const Case& c) const;

  // Runs the forward pass, and the backward pass if `problem` has `dout`. Throws PropertyAbort if
  // the kernel declines, reports an error or corrupts memory. `visit_output_row` is as in
  // StagedCall.
  Output run_problem(const Problem& problem, Placement placement = Placement::kBetweenMargins,
                     OutputRowVisitor visit_output_row = {});

  // Runs the forward pass of each problem, and then their backward passes. `backward_order` has
  // indices into `problems`, of which there are at most ATTNCHECK_STEP_SLOTS.
  std::vector<Output> run_overlapping_steps(std::span<const Problem> problems,
                                            std::span<const size_t> backward_order);

  // Calls the kernel, and returns whether it declined or reported an error.
  bool is_rejected(const Problem& problem);

  // Runs `request`, a call to a mask builder or model. Throws PropertyAbort like run_problem().
  void run_request(const std::function<int32_t(attncheck_reply&)>& request);
  const attncheck_backend& get_descriptor() const { return descriptor_; }

 private:
  int32_t send_request(const std::function<int32_t(attncheck_reply&)>& request);
  void require_ok(int32_t status) const;
  int32_t invoke_kernel(StagedCall& staged, const Problem& problem);
  uint32_t run_pass(StagedCall& staged, const Problem& problem);
  Output run_forward_pass(StagedCall& staged, const Problem& problem);
  void run_backward_pass(StagedCall& staged, const Problem& problem, Output& output);

  const attncheck_backend& descriptor_;
  std::array<CallBuffers, ATTNCHECK_STEP_SLOTS> buffers_;
  attncheck_reply reply_{};
};

}  // namespace attncheck
