#include "report/regression.h"

#include "base/hash.h"
#include "base/strings.h"
#include "report/text_report.h"

namespace attncheck {

std::string make_finding_identifier(const Finding& finding) {
  return format_string("{}_{:06x}",
                       join_strings(split_string(finding.get_invocation().property, "-"), "_"),
                       compute_digest(make_token(finding.invocations)) >> 40);
}

std::string format_regression_test(const BackendResult& backend, const Finding& finding) {
  if (backend.is_python())
    return format_string(
        "# GoogleTest cannot run Python. This exits with 0 once it is fixed:\n{}\n",
        finding.replay);
  const TestInvocation& invocation = finding.get_invocation();
  // Backend messages are omitted: a trailing backslash in a comment would comment out the next
  // line.
  const std::string comment = format_labelled(
      "", format_string("Claim: {}.\nFailed with {}.", get_property(invocation.property).claim,
                        describe_case(invocation.c)));
  std::string code;
  for (const std::string& line : split_string(comment, "\n"))
    code += "// " + line.substr(line.find_first_not_of(' ')) + "\n";
  const size_t colon_index = backend.name.rfind(':');
  const std::string kernel =
      colon_index == std::string::npos ? "" : backend.name.substr(colon_index + 1);
  std::vector<std::string> arguments = {format_string("*attncheck_get_backend({:?})", kernel),
                                        format_string("{:?}", make_token(finding.invocations))};
  if (!backend.declared.empty())
    arguments.push_back(format_string("{:?}", join_strings(backend.declared, " ")));
  return code +
         format_string("TEST(AttentionRegression, {}) {{\n  ATTNCHECK_EXPECT_PASSES({});\n}}\n",
                       make_finding_identifier(finding),
                       join_strings(arguments, ",\n                          "));
}

}  // namespace attncheck
