#include "report/junit_report.h"

#include "base/strings.h"
#include "report/matrix.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

struct JunitTest {
  std::string name;
  std::string status;  // "failure", "error", "skipped", or empty for a pass
  std::string message;
  std::string details;
};

JunitTest make_property_test(const BackendResult& backend, const PropertyResult& p) {
  const PropertyOutcome outcome = get_property_outcome(backend, p);
  if (outcome.kind == PropertyOutcome::kPassed) return {.name = p.name, .details = outcome.summary};
  if (outcome.kind == PropertyOutcome::kNotChecked) return {p.name, "skipped", outcome.summary};
  JunitTest test{
      p.name, "failure", get_first_line(outcome.findings[0]->message),
      format_string("{}\n{}\n", get_property(p.name, backend.subject).claim, outcome.summary)};
  for (const Finding* finding : outcome.findings) test.details += "\n" + format_finding(*finding);
  return test;
}

std::vector<JunitTest> list_tests(const BackendResult& backend) {
  std::vector<JunitTest> tests;
  if (const std::string problem = backend.get_error_message(); !problem.empty())
    tests.push_back({"run", "error", problem});
  if (!backend.not_run.empty()) tests.push_back({"run", "skipped", backend.not_run});
  for (const PropertyResult& p : backend.properties)
    tests.push_back(make_property_test(backend, p));
  // An entry's test name is unchanged when its fault is fixed, which preserves its CI history.
  for (const Finding& f : backend.findings) {
    if (f.known)
      tests.push_back({"known " + make_token(f.invocations), "skipped", f.reason, f.replay});
  }
  for (const FixedEntry& entry : backend.fixed)
    tests.push_back({.name = "known " + entry.token, .details = format_fixed_entry(entry)});
  return tests;
}

void set_totals(Element element, const std::vector<JunitTest>& tests, double seconds) {
  element.set_attribute("tests", std::ssize(tests))
      .set_attribute("failures", std::ranges::count(tests, "failure", &JunitTest::status))
      .set_attribute("errors", std::ranges::count(tests, "error", &JunitTest::status))
      .set_attribute("skipped", std::ranges::count(tests, "skipped", &JunitTest::status))
      .set_attribute("time", format_string("{:.3f}", seconds));
}

}  // namespace

std::string format_junit_report(const Report& report) {
  MarkupDocument document;
  Element suites = document.get_root().add_child("testsuites").set_attribute("name", "attncheck");
  std::vector<JunitTest> all_tests;
  double seconds = 0;
  for (const BackendResult& backend : report.backends) {
    const std::vector<JunitTest> tests = list_tests(backend);
    Element suite = suites.add_child("testsuite").set_attribute("name", backend.name);
    set_totals(suite, tests, backend.seconds);
    Element suite_properties = suite.add_child("properties");
    suite_properties.add_child("property")
        .set_attribute("name", "version")
        .set_attribute("value", backend.version);
    suite_properties.add_child("property")
        .set_attribute("name", "declared")
        .set_attribute("value", join_strings(backend.declared, " "));
    suite_properties.add_child("property")
        .set_attribute("name", "verdict")
        .set_attribute("value", format_verdict(backend));
    suite_properties.add_child("property")
        .set_attribute("name", "run")
        .set_attribute("value", format_run_settings(report));
    for (const JunitTest& test : tests) {
      Element element = suite.add_child("testcase")
                            .set_attribute("classname", backend.name)
                            .set_attribute("name", test.name);
      if (test.status.empty()) {
        element.add_child("system-out", test.details);
      } else {
        element.add_child(test.status.c_str(), test.details).set_attribute("message", test.message);
      }
    }
    all_tests.insert(all_tests.end(), tests.begin(), tests.end());
    seconds += backend.seconds;
  }
  set_totals(suites, all_tests, seconds);
  return document.to_xml();
}

}  // namespace attncheck
