#include "report/github_report.h"

#include "base/strings.h"
#include "report/matrix.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

// GitHub discards a summary larger than 1 MiB, and escaping can expand text by a factor of 5.
constexpr size_t kMaxDetailBytes = 150000;

std::string encode_percent_escapes(const std::string& content,
                                   std::string_view special_characters) {
  std::string encoded;
  for (const char character : make_printable(content)) {
    encoded += special_characters.find(character) == std::string_view::npos
                   ? std::string(1, character)
                   : format_string("%{:02X}", static_cast<int>(character));
  }
  return encoded;
}

std::string format_annotation(const char* level, const std::string& title,
                              const std::string& message) {
  return format_string("::{} title={}::{}\n", level, encode_percent_escapes(title, "%\n:,"),
                       encode_percent_escapes(message, "%\n"));
}

std::string format_finding_title(const BackendResult& backend, const Finding& finding) {
  return format_string("{} breaks {}", backend.name, finding.get_invocation().property);
}

}  // namespace

std::string format_github_annotations(const Report& report) {
  std::string lines;
  for (const BackendResult& backend : report.backends) {
    if (const std::string problem = backend.get_error_message(); !problem.empty())
      lines += format_annotation("error", backend.name + " was not fully checked", problem);
    for (const std::vector<const Finding*>& group : backend.group_findings())
      lines += format_annotation("error", format_finding_title(backend, *group[0]),
                                 format_finding(*group[0]));
    for (const FixedEntry& entry : backend.fixed)
      lines += format_annotation("warning", backend.name,
                                 format_fixed_entry(entry) + "\n" + entry.token);
  }
  return lines;
}

std::string format_github_summary(const Report& report) {
  MarkupDocument summary;
  Element block = summary.get_root().add_child("div");
  block.add_child("h2", "attncheck");
  block.add_child("p", format_run_settings(report));
  Element verdicts = block.add_child("pre");
  for (const BackendResult& backend : report.backends)
    verdicts.append_text(format_verdict(backend));
  add_matrix(block, report);
  size_t detail_bytes = 0;
  for (const BackendResult& backend : report.backends) {
    for (const std::vector<const Finding*>& group : backend.group_findings()) {
      const std::string details = format_finding(*group[0]);
      block.add_child("h3", format_finding_title(backend, *group[0]))
          .set_attribute("id", make_anchor_id(report, backend, *group[0]));
      detail_bytes += details.size();
      block.add_child("pre", detail_bytes < kMaxDetailBytes ? details : "See the log.");
    }
    for (const FixedEntry& entry : backend.fixed)
      block.add_child("p", format_string("{}: {}", backend.name, format_fixed_entry(entry)));
  }
  // A blank line ends an HTML block in Markdown, so newlines are encoded as character references.
  std::string line;
  for (const char character : summary.to_html())
    line += character == '\n' ? "&#10;" : std::string(1, character);
  return "\n" + line + "\n\n";
}

}  // namespace attncheck
