#include "report/json_report.h"

#include <algorithm>
#include <cstring>
#include <nlohmann/json.hpp>

#include "base/json_input.h"
#include "base/strings.h"
#include "report/json_serialization.h"

namespace attncheck {

namespace {

using nlohmann::json;

// Throws InputError unless `backend` has the valid property names and consistent table sizes that
// the other report formats require.
void validate_backend_result(const BackendResult& backend) {
  bool is_valid = true;
  for (const Coverage* coverage : {&backend.coverage, &backend.shape_coverage}) {
    const size_t count = coverage->features.size();
    is_valid = is_valid && coverage->cases.size() == count && coverage->pairs.size() == count;
    for (const std::string& row : coverage->pairs) is_valid = is_valid && row.size() == count;
  }
  for (const PropertyResult& p : backend.properties) get_property(p.name);
  for (const Finding& finding : backend.findings) {
    get_property(finding.get_invocation().property);
    const WeightMap& map = finding.diagnosis.weights;
    const auto cell_count = std::ssize(map.expected);
    is_valid = is_valid && std::ssize(map.observed) == cell_count &&
               std::ssize(map.differs) == cell_count &&
               (cell_count == 0 || (map.keys > 0 && cell_count % map.keys == 0 &&
                                    cell_count / map.keys == map.queries));
  }
  if (!is_valid)
    throw InputError(
        format_string("the tables of {} do not have the sizes they state", backend.name));
}

// A backend's message need not be valid UTF-8.
std::string serialize_json(const json& value) {
  return value.dump(1, ' ', false, json::error_handler_t::replace) + "\n";
}

}  // namespace

std::string format_json_report(const Report& report) { return serialize_json(report); }

Report parse_report(const std::string& contents) try {
  const json object = parse_shallow_json(contents);
  if (!object.contains("shard")) throw InputError("it was not written by check --json");
  if (object.at("format") != kReportFormat) {
    throw InputError(
        format_string("its \"format\" is {:.40}, and this release reads only format {}",
                      object.at("format").dump(), kReportFormat));
  }
  if (const std::string version = object.at("version");
      strverscmp(version.c_str(), get_release().c_str()) > 0) {
    throw InputError(
        format_string("it comes from release {:.40}, and this is {}", version, get_release()));
  }
  auto report = object.get<Report>();
  if (report.shard.index < 1 || report.shard.index > report.shard.count)
    throw InputError(
        format_string("there is no shard {}/{}", report.shard.index, report.shard.count));
  for (BackendResult& backend : report.backends) {
    validate_backend_result(backend);
    backend.is_shard = report.shard.count > 1;
    backend.is_replay = report.replayed;
  }
  return report;
} catch (const json::exception& error) {
  throw InputError(format_json_error(error));
}

std::string format_json_listing(const Listing& listing) {
  json object;
  for (const auto& [heading, items] : listing) {
    json& list = object[heading] = json::array();
    for (const ListingEntry& item : items)
      list.push_back(
          {{"name", item.name}, {"note", item.description}, {"available", item.available}});
  }
  return serialize_json(object);
}

}  // namespace attncheck
