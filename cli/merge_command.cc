#include "base/files.h"
#include "base/strings.h"
#include "cli/console.h"
#include "cli/outputs.h"
#include "engine/merge.h"
#include "report/json_report.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

constexpr size_t kMaxReportBytes = size_t{256} << 20;

ShardReport load_shard(const std::string& path) {
  const std::string contents = read_file(path, kMaxReportBytes);
  try {
    return {path, parse_report(contents)};
  } catch (const InputError& error) {
    throw InputError(format_string("bad report {}: {}", path, error.what()));
  }
}

}  // namespace

int run_merge(const Options& options) {
  validate_output_paths(options);
  std::vector<ShardReport> shards(options.report_paths.size());
  std::ranges::transform(options.report_paths, shards.begin(), load_shard);
  const Report report = merge_shards(std::move(shards));
  for (const BackendResult& backend : report.backends)
    print_text(format_backend_result(backend, report));
  return finish_run(report, options);
}

}  // namespace attncheck
