#include "report/text_report.h"

#include <algorithm>
#include <set>

#include "base/strings.h"

namespace attncheck {
namespace {

constexpr size_t kMaxLineWidth = 100;
constexpr size_t kIndent = 12;

std::string format_verbatim(const std::string& label, const std::string& lines) {
  std::string block;
  for (const std::string& line : split_string(lines, "\n"))
    block += format_string("  {:<{}}{}\n", block.empty() ? label : "", kIndent - 2, line);
  return block;
}

std::string format_counts_table(const BackendResult& backend) {
  constexpr std::string_view kRowFormat = "  {:<22}{:>8}{:>8}{:>13}{:>9}{:>9}\n";
  std::string rows;
  for (const PropertyResult& p : backend.properties) {
    if (p.get_attempted_count() > 0 && p.not_checked.empty())
      rows += format_string(kRowFormat, p.name, p.passed, p.failed, p.unsupported, p.vacuous,
                            p.skipped);
  }
  return rows.empty() ? ""
                      : format_string(kRowFormat, "property", "passed", "failed", "unsupported",
                                      "vacuous", "skipped") +
                            rows;
}

std::string format_heading(const Finding& finding) {
  const std::string& property = finding.get_invocation().property;
  if (finding.is_assumed && !finding.diagnosis.declaration.empty()) {
    return format_string("CONVENTION {}: {} fails until it is declared\n",
                         finding.diagnosis.declaration, property);
  }
  return format_string("FAILED {}: {}\n", property,
                       get_property(property, finding.target_type).claim);
}

std::string format_finding_group(const std::vector<const Finding*>& group, bool omits_announced) {
  const auto announced = std::ranges::find(group, true, &Finding::is_announced);
  const bool is_omitted = omits_announced && announced != group.end();
  const Finding& representative = is_omitted ? **announced : *group.front();
  int64_t case_count = 0;
  for (const Finding* finding : group) case_count += finding->cases;
  if (is_omitted && representative.is_assumed) return "";
  const TestInvocation& invocation = representative.get_invocation();
  std::string output =
      is_omitted
          ? format_string(
                "\nThe failure of {} that is printed above:\n{}", invocation.property,
                format_labelled("case", describe_case(invocation.c, representative.target_type)))
          : "\n" + format_finding_with_heading(representative);
  std::vector<std::string> other_properties;
  for (const Finding* finding : group) {
    const std::string& name = finding->get_invocation().property;
    if (name != representative.get_invocation().property &&
        std::ranges::find(other_properties, name) == other_properties.end())
      other_properties.push_back(name);
  }
  if (case_count > 1 && !representative.is_assumed) {
    output += format_labelled(
        "also",
        format_string("{} to share this cause{}{}",
                      format_count(case_count - 1, "more failure seems", "more failures seem"),
                      other_properties.empty() ? "" : ", and it breaks ",
                      join_strings(other_properties, ", ")));
  }
  return output;
}

// Such as "2 faults and 1 convention".
std::string format_finding_counts(const BackendResult& backend) {
  if (backend.is_replay) return format_count(1, "fault");
  const std::vector<std::vector<const Finding*>> groups = backend.group_findings();
  const int64_t convention_count = std::ranges::count_if(groups, is_convention);
  const int64_t fault_count = std::ssize(groups) - convention_count;
  std::vector<std::string> parts;
  if (fault_count > 0) parts.push_back(format_count(fault_count, "fault"));
  if (convention_count > 0) parts.push_back(format_count(convention_count, "convention"));
  return join_strings(parts, " and ");
}

std::string format_interface(const BackendResult& backend) {
  std::vector<std::string> settings;
  for (const auto& [key, value] : backend.interface) {
    if (key != kInferredLimitsKey) settings.push_back(format_string("{}={}", key, value));
  }
  return join_strings(settings, " ");
}

// States how compilation or a low speed changed the cases.
std::string format_adaptation(const BackendResult& backend) {
  std::vector<std::string> lines;
  if (backend.compiling_cases > 0) {
    lines.push_back(format_string("it compiled in {}, for {:.0f} s",
                                  format_count(backend.compiling_cases, "case"),
                                  backend.compile_seconds));
  }
  if (backend.compiled_shapes > 0) {
    lines.push_back(format_count(backend.compiled_shapes, "specialization") +
                    " of sizes, dtypes, layouts and arguments, reused with other values");
  }
  if (backend.reduced_cases + backend.omitted_cases > 0) {
    lines.push_back(format_string(
        "to suit its speed, {} made smaller and {} omitted; --cases or --time runs more",
        format_count(backend.reduced_cases, "planned case was", "planned cases were"),
        backend.omitted_cases));
  }
  return join_strings(lines, "\n");
}

std::string format_assumptions(const Assumptions& assumptions) {
  std::vector<std::string> words =
      parse_declarations(join_strings(assumptions.declarations, " ")).list_declarations();
  if (!assumptions.where.empty()) words.push_back(assumptions.where);
  return assumptions.empty() ? "" : join_strings(words, " ") + ", to look for further faults";
}

std::string format_pass_scope(const BackendResult& backend) {
  std::vector<std::string> lines = {format_scope(backend.scope, backend.subject)};
  const bool has_conventions = !backend.declared.empty() || !backend.stated_precision.empty();
  lines.push_back("conventions: " + (has_conventions ? format_declarations(backend) : "none"));
  if (const std::string limits = backend.get_inferred_limits(); !limits.empty())
    lines.push_back("limits that the kernel states: " + limits);
  if (!backend.refusals.limits.empty())
    lines.push_back("it refused every case outside: " + join_strings(backend.refusals.limits, " "));
  if (!backend.unpassed_parameters.empty())
    lines.push_back("parameters never passed: " + join_strings(backend.unpassed_parameters, ", "));
  lines.push_back(format_adaptation(backend));
  return join_strings(lines, "\n");
}

}  // namespace

std::string format_frequencies(const std::map<std::string, int64_t>& counts,
                               std::string_view separator) {
  std::vector<std::pair<std::string, int64_t>> sorted(counts.begin(), counts.end());
  std::ranges::stable_sort(sorted, std::greater{}, &std::pair<std::string, int64_t>::second);
  std::vector<std::string> parts;
  parts.reserve(sorted.size());
  for (const auto& [name, count] : sorted) parts.push_back(format_string("{} {}", count, name));
  return join_strings(parts, separator);
}

std::string format_coverage(const Coverage& coverage) {
  if (coverage.features.empty()) return "";
  const Coverage::Count single = coverage.count_features();
  const Coverage::Count pairs = coverage.count_pairs();
  std::string output =
      format_string("{} of {} possible features, and {} of {} pairs of them", single.covered,
                    single.possible, pairs.covered, pairs.possible);
  const std::vector<std::string> missed = coverage.list_missed_features();
  if (!missed.empty()) output += "; never " + join_strings(missed, ", ");
  return output;
}

// Returns "the backward pass" or "dropout" for a property of those, and otherwise "".
std::string_view get_subject(const PropertyResult& p) {
  const std::string_view call_mode = get_property(p.name).call_mode;
  if (call_mode == kForwardMode) return "";
  return call_mode == kBackwardMode ? "the backward pass" : "dropout";
}

std::string format_not_checked(const BackendResult& backend) {
  std::set<std::string_view> checked_subjects = {""};
  for (const PropertyResult& p : backend.properties) {
    if (p.not_checked.empty()) checked_subjects.insert(get_subject(p));
  }
  std::map<std::string, std::vector<std::string>> by_reason;
  for (const PropertyResult& p : backend.properties) {
    if (p.not_checked.empty()) continue;
    // A subject with no checked property is named once, instead of each of its properties.
    const std::string name(checked_subjects.contains(get_subject(p)) ? p.name : get_subject(p));
    std::vector<std::string>& names = by_reason[p.not_checked];
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  std::vector<std::string> lines;
  lines.reserve(by_reason.size() + 4);
  for (const auto& [reason, names] : by_reason)
    lines.push_back(format_string("{}: {}", join_strings(names, ", "), reason));
  if (!backend.on_request.empty())
    lines.push_back(join_strings(backend.on_request, ", ") + ": only with --property");
  if (!backend.not_taken.empty())
    lines.push_back("arguments that it does not take: " + join_strings(backend.not_taken, " "));
  if (!backend.supports.empty())
    lines.push_back("all cases but those that it supports: " + backend.supports);
  if (backend.copies_output)
    lines.emplace_back("out_layout and writes outside the output: the adapter copies the result");
  lines.push_back(format_frequencies(backend.not_judged, "\n"));
  return join_strings(lines, "\n");
}

std::string format_declarations(const BackendResult& backend) {
  std::vector<std::string> parts;
  if (!backend.declared.empty()) parts.push_back(join_strings(backend.declared, " "));
  for (const auto& [classes, count] : backend.stated_precision)
    parts.push_back(
        format_string("{}, stated by the backend in {}", classes, format_count(count, "case")));
  return parts.empty() ? "nothing: the spec holds as it is" : join_strings(parts, "; ");
}

std::string format_fixed_entry(const FixedEntry& entry) {
  return "this ledger entry no longer fails here, and can go: " + entry.reason;
}

std::string format_run_settings(const Report& report) {
  if (report.replayed) return "one token replayed";
  std::string output = format_string("seed {}", report.seed);
  if (report.cases > 0)
    output += format_string(", {} a property", format_count(report.cases, "case"));
  if (!report.where.empty()) output += ", where " + report.where;
  if (report.interrupted) output += ", interrupted";
  if (report.shard.count > 1)
    output += format_string(", shard {}/{}", report.shard.index, report.shard.count);
  return output;
}

std::string format_labelled(const std::string& label, const std::string& content) {
  std::string lines;
  for (const std::string& paragraph : split_string(content, "\n")) {
    size_t column = 0;
    for (const std::string& word : split_string(paragraph, " ")) {
      if (column > 0 && kIndent + column + 1 + word.size() > kMaxLineWidth) {
        lines += "\n  ";
        column = 2;
      } else if (column > 0) {
        lines += ' ';
        ++column;
      }
      lines += word;
      column += word.size();
    }
    lines += '\n';
  }
  return format_verbatim(label, lines);
}

std::string format_finding(const Finding& finding) {
  const Diagnosis& diagnosis = finding.diagnosis;
  std::string output;
  for (const TestInvocation& invocation : finding.invocations) {
    const bool is_last = &invocation == &finding.get_invocation();
    if (is_last || finding.invocations.size() <= 4)
      output += format_labelled(is_last ? "case" : "after",
                                describe_case(invocation.c, finding.target_type));
  }
  if (finding.invocations.size() > 4)
    output += format_labelled("after", format_string("{} other cases in the same process",
                                                     finding.invocations.size() - 1));
  const std::string headline = get_first_line(finding.message);
  output += format_labelled("found", headline) +
            format_verbatim("", finding.message.substr(headline.size()));
  if (!finding.confirmed) output += format_labelled("note", format_unconfirmed_note(finding));
  if (finding.is_assumed && !diagnosis.declaration.empty()) {
    return output + format_labelled("if meant", "--declare " + diagnosis.declaration) +
           format_verbatim("replay", finding.replay);
  }
  if (!finding.is_assumed) output += format_verbatim("weights", render_weights(diagnosis.weights));
  output += format_verbatim("picture", diagnosis.picture);
  output += format_labelled("cause", diagnosis.cause) + format_labelled("starts", finding.onset);
  if (!diagnosis.declaration.empty())
    output +=
        format_labelled("if meant", "it does not fail with --declare " + diagnosis.declaration);
  if (!finding.avoid.empty())
    output += format_verbatim("avoid", "--where " + quote_shell_argument(finding.avoid));
  return output + format_verbatim("replay", finding.replay);
}

std::string format_finding_with_heading(const Finding& finding) {
  return format_heading(finding) + format_finding(finding);
}

std::string format_backend_result(const BackendResult& backend, const Report& report,
                                  bool omits_announced) {
  if (backend.properties.empty() || (!backend.error.empty() && !backend.has_results())) return "";
  std::string output = format_string("== {}{}, {}\n", backend.name,
                                     backend.version.empty() ? "" : " (" + backend.version + ")",
                                     format_run_settings(report)) +
                       format_counts_table(backend);
  output +=
      format_labelled(backend.has_contract ? "contract" : "inferred", format_interface(backend));
  output += format_labelled("limits", backend.get_inferred_limits());
  output += format_labelled("declared", format_declarations(backend));
  output += format_labelled("assumed", format_assumptions(backend.assumptions));
  output += backend.subject == TargetType::kMaskBuilder
                ? format_labelled("read as", format_frequencies(backend.paths, "\n"))
                : format_labelled("paths", format_frequencies(backend.paths, ", "));
  output += format_verbatim("picture", backend.picture);
  output += format_labelled("fuzzed", backend.fuzzed);
  if (backend.get_verdict().verdict != RunVerdict::kPass)
    output += format_labelled("adapted", format_adaptation(backend));
  output += format_labelled("covered", format_coverage(backend.coverage));
  output += format_labelled("at scale", format_coverage(backend.shape_coverage));
  output += format_labelled("unchecked", format_not_checked(backend));
  for (const Finding& finding : backend.findings) {
    if (finding.known)
      output += format_labelled("known", finding.reason) + format_verbatim("", finding.replay);
  }
  if (backend.cases_inside_ledger > 0) {
    output += format_labelled(
        "ledger", format_string("{} inside its entries ran, to look for other failures",
                                format_count(backend.cases_inside_ledger, "further case")));
  }
  for (const FixedEntry& entry : backend.fixed) {
    output +=
        format_labelled("fixed?", format_fixed_entry(entry)) + format_verbatim("", entry.token);
  }
  for (const std::vector<const Finding*>& group : backend.group_findings())
    output += format_finding_group(group, omits_announced);
  return output + "\n";
}

std::string format_unconfirmed_note(const Finding& finding) {
  if (finding.unfinished) return "the run ended before this was shrunk and confirmed";
  if (finding.kind == FailureType::kHang)
    return "this did not hang again in a fresh process: suspect a deadlock that needs a race";
  return "this did not fail again in a fresh process: suspect a race or uninitialized memory";
}

std::string format_verdict(const BackendResult& backend) {
  if (!backend.not_run.empty())
    return format_string("NOT RUN {}: {}\n", backend.name, backend.not_run);
  int64_t passed_count = 0;
  int64_t failed_count = 0;
  for (const PropertyResult& p : backend.properties) {
    passed_count += p.passed;
    failed_count += p.failed;
  }
  const auto known_count = std::ranges::count(backend.findings, true, &Finding::known);
  const bool is_interrupted = backend.stop_cause == StopCause::kSignal;
  const std::string totals = format_string(
      "{} passed in {:.1f} s{}\n", format_count(passed_count, "case"), backend.seconds,
      known_count > 0 ? ", " + format_count(known_count, "known fault") + " aside" : "");
  const auto [verdict, reason] = backend.get_verdict();
  if (verdict == RunVerdict::kPass)
    return format_string("PASS {}: {}", backend.name, totals) +
           format_labelled("scope", format_pass_scope(backend));
  if (verdict == RunVerdict::kFail) {
    return format_string("FAIL {}{}: {} in {}; {}", backend.name,
                         is_interrupted ? " (INTERRUPTED)" : "", format_finding_counts(backend),
                         format_count(failed_count, "case"), totals);
  }
  if (is_interrupted) return format_string("INTERRUPTED {}: {}", backend.name, totals);
  return format_string("INCOMPLETE {}: {}", backend.name, totals) +
         format_labelled("because", reason);
}

std::string format_replay(const BackendResult& backend, const TestInvocation& invocation) {
  const char* claim = get_property(invocation.property, backend.subject).claim;
  std::string output;
  if (!backend.findings.empty()) {
    const Finding& finding = backend.findings[0];
    output = format_finding_with_heading(finding) + format_labelled("known", finding.reason);
  } else if (backend.get_verdict().verdict == RunVerdict::kPass) {
    output = format_string("PASSED {}: {}\n", invocation.property, claim) +
             format_labelled("case", describe_case(invocation.c, backend.subject));
    if (const double margin = backend.properties[0].margin; margin > 0)
      output += format_labelled("error", format_string("at most {:.2g} of its bound", margin));
  }
  if (backend.has_results() && (!backend.declared.empty() || !backend.stated_precision.empty()))
    output += format_labelled("declared", format_declarations(backend));
  return output;
}

std::string format_added_entries(const std::string& path, const std::vector<KnownFailure>& added) {
  std::string output = format_string(
      "Added {} to {}{}\n", format_count(std::ssize(added), "entry", "entries"), path,
      added.empty()
          ? "."
          : ". Cases inside an entry do not count towards a pass, so narrow any you can:");
  for (const KnownFailure& entry : added) {
    output += format_labelled(
        "left out",
        format_string(
            "{} of {}: {}",
            entry.constraint.get_clauses().empty() ? "EVERY CASE" : entry.constraint.to_string(),
            entry.backend, join_strings(entry.properties, ", ")));
  }
  return output + "\n";
}

}  // namespace attncheck
