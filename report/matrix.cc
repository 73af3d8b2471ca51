#include "report/matrix.h"

#include <algorithm>

#include "base/strings.h"

namespace attncheck {
namespace {

void add_cell(Element row, const Report& report, const BackendResult& backend, const char* name) {
  Element cell = row.add_child("td");
  const auto counts = std::ranges::find(backend.properties, name, &PropertyResult::name);
  if (counts == backend.properties.end()) {
    cell.set_attribute("class", "unchecked").append_text("not run");
    return;
  }
  const PropertyOutcome outcome = get_property_outcome(backend, *counts);
  cell.set_attribute("title", outcome.summary);
  if (outcome.kind == PropertyOutcome::kFailed) {
    cell.set_attribute("class", "fail")
        .add_child("a")
        .set_attribute("href", "#" + make_anchor_id(report, backend, *outcome.findings[0]))
        .add_child("b", counts->failed > 0 ? format_string("\u2717 {} failed", counts->failed)
                                           : "\u2717 failed");
  } else if (outcome.kind == PropertyOutcome::kPassed) {
    cell.set_attribute("class", outcome.known_count > 0 ? "known" : "pass")
        .append_text(format_string("\u2713 {}", counts->passed));
  } else {
    cell.set_attribute("class", "unchecked").append_text("not checked");
  }
  if (outcome.known_count > 0) cell.append_text(format_string(" ({} known)", outcome.known_count));
}

}  // namespace

PropertyOutcome get_property_outcome(const BackendResult& backend, const PropertyResult& p) {
  PropertyOutcome outcome{
      .summary = format_string("{} passed, {} failed, {} unsupported, {} vacuous, {} skipped",
                               p.passed, p.failed, p.unsupported, p.vacuous, p.skipped)};
  for (const Finding& finding : backend.findings) {
    if (finding.get_invocation().property != p.name) continue;
    if (finding.known) {
      ++outcome.known_count;
    } else {
      outcome.findings.push_back(&finding);
    }
  }
  if (!outcome.findings.empty()) {
    outcome.kind = PropertyOutcome::kFailed;
  } else if (p.passed > 0) {
    outcome.kind = PropertyOutcome::kPassed;
  } else if (!p.not_checked.empty()) {
    outcome.summary = p.not_checked;
  }
  return outcome;
}

void add_matrix(Element parent, const Report& report) {
  Element table = parent.add_child("table").set_attribute("class", "matrix");
  Element heading = table.add_child("tr");
  heading.add_child("th", "property");
  for (const BackendResult& backend : report.backends) heading.add_child("th", backend.name);
  std::vector<const Property*> rows;
  for (const BackendResult& backend : report.backends) {
    for (const PropertyResult& p : backend.properties) {
      if (std::ranges::count(rows, p.name, &Property::name) == 0)
        rows.push_back(&get_property(p.name, backend.subject));
    }
  }
  for (const Property* p : rows) {
    Element row = table.add_child("tr");
    row.add_child("td", p->name).set_attribute("title", p->claim);
    for (const BackendResult& backend : report.backends) add_cell(row, report, backend, p->name);
  }
}

std::string make_anchor_id(const Report& report, const BackendResult& backend,
                           const Finding& finding) {
  return format_string("fault-{}-{}", &backend - report.backends.data(), finding.group);
}

}  // namespace attncheck
