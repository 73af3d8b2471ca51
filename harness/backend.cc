#include "harness/backend.h"

#include <dlfcn.h>

#include <cstring>
#include <deque>

#include "base/strings.h"
#include "oracles/error_model.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

template <size_t Size>
std::string_view to_bounded_string_view(const char (&buffer)[Size]) {
  return {buffer, strnlen(buffer, Size)};
}

// A caller's loss does not depend on outputs that the spec leaves unspecified, or on an lse of
// -inf.
void clear_unspecified_output_gradients(Problem& problem, const Conventions& conventions) {
  for_each_row(problem.dout.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const bool is_specified = is_empty_row_specified(problem, conventions, b, i);
    if ((is_specified && problem.dlse.empty()) || problem.mask.count_visible(b, h, i) > 0) return;
    if (!is_specified) fill_row(problem.dout.get_row(b, h, i), 0);
    if (!problem.dlse.empty()) fill_row(problem.dlse.get_row(b, h, i), 0);
  });
}

}  // namespace

const attncheck_backend& load_plugin(const std::string& path, const std::string& name) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!library) throw InputError(dlerror());
  const auto get_backend =
      reinterpret_cast<decltype(&attncheck_get_backend)>(dlsym(library, "attncheck_get_backend"));
  if (!get_backend) throw InputError("the library does not export attncheck_get_backend");
  const attncheck_backend* backend = get_backend(name.c_str());
  if (backend) return *backend;
  const attncheck_backend* default_backend = get_backend("");
  if (!default_backend || !default_backend->catalog)
    throw InputError(format_string("the plugin has no backend named '{}'", name));
  std::vector<std::string> names = split_string(default_backend->catalog, "\n");
  for (std::string& line : names) line = line.substr(0, line.find('\t'));
  throw make_unknown_name_error("kernel", name, names);
}

Backend::Backend(const attncheck_backend& descriptor, const std::string& declarations)
    : capabilities(read_description(descriptor), declarations), descriptor_(descriptor) {}

Problem Backend::build_problem(const Case& c) const {
  Problem result = make_problem(c);
  result.signed_alibi = get_conventions().signed_alibi;
  result.rotates_each_query = get_conventions().rotates_each_query;
  result.lse_base_2 = get_conventions().lse_base_2;
  if (c.backward) clear_unspecified_output_gradients(result, get_conventions());
  return result;
}

int32_t Backend::invoke_kernel(StagedCall& staged, const Problem& problem) {
  last_call = problem.c;
  if (on_call) on_call(problem);
  return send_request([&](attncheck_reply& reply) {
    if (on_arguments) on_arguments(problem, staged.get_arguments(), std::nullopt, 0);
    const int32_t status = staged.run_kernel(descriptor_, reply);
    if (on_arguments)
      on_arguments(problem, staged.get_arguments(), status,
                   get_conventions().precision | reply.precision);
    return status;
  });
}

void Backend::run_request(const std::function<int32_t(attncheck_reply&)>& request) {
  if (on_call) on_call({});
  require_ok(send_request(request));
}

int32_t Backend::send_request(const std::function<int32_t(attncheck_reply&)>& request) {
  reply_.size = sizeof reply_;
  reply_.precision = 0;
  reply_.compile_seconds = 0;
  reply_.path[0] = reply_.message[0] = '\0';
  const int32_t status = request(reply_);
  if (has_contract) reply_.precision = 0;
  path = to_bounded_string_view(reply_.path);
  call_note = status == ATTNCHECK_OK ? to_bounded_string_view(reply_.message) : "";
  reported_precision |= reply_.precision & ~get_conventions().precision;
  if (reply_.compile_seconds > 0) compile_seconds += reply_.compile_seconds;
  if (status == ATTNCHECK_FATAL) {
    const std::string_view message = to_bounded_string_view(reply_.message);
    throw PropertyAbort{{.status = Status::kFailed,
                         .kind = make_error_kind(message),
                         .message = std::string(message),
                         .fatal = true}};
  }
  return status;
}

void Backend::require_ok(int32_t status) const {
  if (status == ATTNCHECK_OK) return;
  const std::string message(to_bounded_string_view(reply_.message));
  if (status == ATTNCHECK_UNSUPPORTED && has_contract) {
    const std::string refusal = "the backend refused a call that the contract requires: " + message;
    fail_property(make_error_kind(refusal), refusal);
  }
  if (status == ATTNCHECK_UNSUPPORTED)
    abort_property(Status::kUnsupported, message.empty() ? "no reason given" : message);
  fail_property(make_error_kind(message),
                message.empty() ? format_string("run() returned {}", status) : message);
}

// Returns the precision classes that hold for the call.
uint32_t Backend::run_pass(StagedCall& staged, const Problem& problem) {
  require_ok(invoke_kernel(staged, problem));
  const uint32_t precision = get_conventions().precision | reply_.precision;
  if (has_overflow_in_class(problem.c, precision)) {
    abort_property(Status::kVacuous, "these values overflow in the declared precision class");
  }
  return precision;
}

Output Backend::run_forward_pass(StagedCall& staged, const Problem& problem) {
  const uint32_t precision = run_pass(staged, problem);
  Output output = staged.collect_output();
  output.precision = precision;
  return output;
}

void Backend::run_backward_pass(StagedCall& staged, const Problem& problem, Output& output) {
  staged.stage_backward_pass();
  output.precision |= run_pass(staged, problem);
  staged.collect_gradients(output);
}

Output Backend::run_problem(const Problem& problem, Placement placement,
                            OutputRowVisitor visit_output_row) {
  StagedCall staged(problem, get_conventions(), buffers_[0], placement);
  staged.visit_output_row = std::move(visit_output_row);
  Output output = run_forward_pass(staged, problem);
  if (!problem.dout.empty()) run_backward_pass(staged, problem, output);
  return output;
}

std::vector<Output> Backend::run_overlapping_steps(std::span<const Problem> problems,
                                                   std::span<const size_t> backward_order) {
  std::deque<StagedCall> steps;
  std::vector<Output> outputs;
  for (int32_t slot = 0; slot < std::ssize(problems); ++slot) {
    steps.emplace_back(problems[slot], get_conventions(), buffers_.at(slot),
                       Placement::kBetweenMargins, slot);
    outputs.push_back(run_forward_pass(steps.back(), problems[slot]));
  }
  for (const size_t slot : backward_order)
    run_backward_pass(steps[slot], problems[slot], outputs[slot]);
  return outputs;
}

bool Backend::is_rejected(const Problem& problem) {
  StagedCall staged(problem, get_conventions(), buffers_[0], Placement::kAgainstEnd);
  return invoke_kernel(staged, problem) != ATTNCHECK_OK;
}

}  // namespace attncheck
