#include "report/html_report.h"

#include "base/strings.h"
#include "report/figures.h"
#include "report/matrix.h"
#include "report/regression.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

constexpr const char* kPageTemplate =
#include "page.html.inc"
    ;
constexpr const char* kStyleSheet =
#include "page.css.inc"
    ;

std::string escape_html(const std::string& plain_text) {
  MarkupDocument fragment;
  fragment.get_root().add_child("span", plain_text);
  return fragment.to_html();
}

// An HTML <dl> element. Entries with empty content are omitted.
class DefinitionList {
 public:
  explicit DefinitionList(Element parent) : list_(parent.add_child("dl")) {}

  void add_text(const char* label, const std::string& content) {
    if (!content.empty()) add_entry(label).append_text(content);
  }
  void add_block(const char* label, const std::string& lines) {
    if (!lines.empty()) add_entry(label).add_child("pre", lines);
  }
  // Adds a block that is styled so that one click selects all of `content`.
  void add_command(const char* label, const std::string& content) {
    if (!content.empty())
      add_entry(label).add_child("pre", content).set_attribute("class", "paste");
  }

 private:
  Element add_entry(const char* label) {
    list_.add_child("dt", label);
    return list_.add_child("dd");
  }

  Element list_;
};

Element add_collapsible_section(Element parent, const std::string& summary) {
  Element details = parent.add_child("details");
  details.add_child("summary", summary);
  return details;
}

void add_finding(Element parent, const Finding& finding) {
  DefinitionList definitions(parent);
  for (const TestInvocation& invocation : finding.invocations)
    definitions.add_text(&invocation == &finding.get_invocation() ? "case" : "after",
                         describe_case(invocation.c, finding.target_type));
  const std::string headline = get_first_line(finding.message);
  definitions.add_text("found", headline);
  definitions.add_block(
      "", finding.message.substr(std::min(headline.size() + 1, finding.message.size())));
  definitions.add_block("picture", finding.diagnosis.picture);
  if (!finding.confirmed) definitions.add_text("note", format_unconfirmed_note(finding));
  definitions.add_text("cause", finding.diagnosis.cause);
  definitions.add_text("starts", finding.onset);
  if (!finding.diagnosis.declaration.empty())
    definitions.add_text("if meant",
                         "it does not fail with --declare " + finding.diagnosis.declaration);
  definitions.add_text("seen with", finding.trigger.to_string());
  definitions.add_command(
      "avoid", finding.avoid.empty() ? "" : "--where " + quote_shell_argument(finding.avoid));
  definitions.add_command("replay", finding.replay);
  add_heat_maps(parent, finding.diagnosis.weights);
}

void add_finding_group(Element article, const BackendResult& backend,
                       const std::vector<const Finding*>& group) {
  const Finding& representative = *group[0];
  article.add_child("h3", representative.get_invocation().property + " ")
      .add_child(
          "small",
          get_property(representative.get_invocation().property, representative.target_type).claim);
  add_finding(article, representative);
  if (!backend.is_python())
    add_collapsible_section(article, "As a regression test")
        .add_child("pre", format_regression_test(backend, representative))
        .set_attribute("class", "paste");
  if (group.size() == 1) return;
  Element others =
      add_collapsible_section(article, format_count(std::ssize(group) - 1, "more shrunk case") +
                                           " that may share this cause");
  for (size_t i = 1; i < group.size(); ++i) {
    others.add_child("h3", group[i]->get_invocation().property);
    add_finding(others, *group[i]);
  }
}

void add_ledger(Element section, const BackendResult& backend) {
  const bool has_known = std::ranges::any_of(backend.findings, &Finding::known);
  if (has_known || !backend.fixed.empty()) section.add_child("h3", "Known faults");
  for (const Finding& finding : backend.findings) {
    if (!finding.known) continue;
    section.add_child("p", finding.reason).set_attribute("class", "verdict known");
    DefinitionList definitions(section);
    definitions.add_text("left out", finding.trigger.get_clauses().empty()
                                         ? "every case"
                                         : finding.trigger.to_string());
    definitions.add_command("replay", finding.replay);
  }
  for (const FixedEntry& entry : backend.fixed) {
    section.add_child("p", format_fixed_entry(entry)).set_attribute("class", "verdict pass");
    DefinitionList(section).add_command("token", entry.token);
  }
}

void add_counts_table(Element parent, const BackendResult& backend) {
  Element table = parent.add_child("table").set_attribute("class", "counts");
  Element heading = table.add_child("tr");
  for (const char* name : {"property", "passed", "failed", "unsupported", "vacuous", "skipped",
                           "largest error / bound"})
    heading.add_child("th", name);
  for (const PropertyResult& p : backend.properties) {
    if (p.get_attempted_count() == 0) continue;
    Element row = table.add_child("tr");
    row.add_child("td", p.name).set_attribute("title", get_property(p.name, backend.subject).claim);
    for (const int64_t count : {p.passed, p.failed, p.unsupported, p.vacuous, p.skipped})
      row.add_child("td", std::to_string(count));
    row.add_child("td", p.margin > 0 ? format_string("{:.2g}", p.margin) : "");
  }
}

void add_coverage(Element section, const BackendResult& backend) {
  section.add_child("h3", "What was covered");
  DefinitionList definitions(section);
  definitions.add_text("declared", format_declarations(backend));
  definitions.add_text("paths", format_frequencies(backend.paths, "\n"));
  definitions.add_block("picture", backend.picture);
  definitions.add_text("fuzzed", backend.fuzzed);
  definitions.add_text("covered", format_coverage(backend.coverage));
  definitions.add_text("at scale", format_coverage(backend.shape_coverage));
  definitions.add_text("unchecked", format_not_checked(backend));
  add_counts_table(add_collapsible_section(section, "Cases for each property"), backend);
  if (!backend.coverage.features.empty())
    add_coverage_figure(add_collapsible_section(section, "Features, and pairs of them"),
                        backend.coverage);
}

void add_backend(Element section, const Report& report, const BackendResult& backend) {
  section.add_child("h2", backend.name + " ").add_child("small", backend.version);
  if (!backend.error.empty() || !backend.not_run.empty())
    section.add_child("p", backend.error + backend.not_run);
  for (const std::vector<const Finding*>& group : backend.group_findings())
    add_finding_group(section.add_child("article").set_attribute(
                          "id", make_anchor_id(report, backend, *group[0])),
                      backend, group);
  add_ledger(section, backend);
  if (!backend.properties.empty()) add_coverage(section, backend);
}

const char* get_verdict_style(const BackendResult& backend) {
  if (!backend.not_run.empty()) return "verdict unchecked";
  return backend.get_verdict().verdict == RunVerdict::kPass ? "verdict pass" : "verdict fail";
}

}  // namespace

std::string format_html_report(const Report& report) {
  MarkupDocument verdicts;
  MarkupDocument matrix;
  MarkupDocument backends;
  add_matrix(matrix.get_root(), report);
  for (const BackendResult& backend : report.backends) {
    const std::string id = format_string("backend-{}", &backend - report.backends.data());
    verdicts.get_root()
        .add_child("a", format_verdict(backend))
        .set_attribute("class", get_verdict_style(backend))
        .set_attribute("href", "#" + id);
    add_backend(backends.get_root().add_child("section").set_attribute("id", id), report, backend);
  }
  return fmt::format(fmt::runtime(kPageTemplate), fmt::arg("style", kStyleSheet),
                     fmt::arg("version", escape_html(report.version)),
                     fmt::arg("settings", escape_html(format_run_settings(report))),
                     fmt::arg("verdicts", verdicts.to_html()), fmt::arg("matrix", matrix.to_html()),
                     fmt::arg("backends", backends.to_html()));
}

}  // namespace attncheck
