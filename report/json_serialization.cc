#include "report/json_serialization.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace attncheck {

using nlohmann::json;

namespace {

json encode_case(const Case& c) {
  json object;
  for (const Field& f : get_fields()) {
    if (!f.is_stored()) continue;
    const double value = f.get_value(c);
    if (!f.value_names.empty()) {
      object[f.name] = f.format_value(value);
    } else {
      object[f.name] = f.integral ? json(std::llround(value)) : json(value);
    }
  }
  return object;
}

// JSON numbers cannot represent NaN or infinity, which are common in a faulty kernel's weights.
json encode_number(double value) {
  return std::isfinite(value) ? json(value)
                              : json(std::isnan(value) ? "nan" : format_string("{}", value));
}

double decode_number(const json& value) {
  return value.is_string() ? std::strtod(value.get<std::string>().c_str(), nullptr)
                           : value.get<double>();
}

json encode_numbers(const std::vector<double>& values) {
  json list = json::array();
  for (const double value : values) list.push_back(encode_number(value));
  return list;
}

std::vector<double> decode_numbers(const json& list) {
  std::vector<double> values;
  for (const json& value : list) values.push_back(decode_number(value));
  return values;
}

std::vector<TestInvocation> decode_token(const json& token) {
  return parse_token(token.get<std::string>());
}
FailureKind decode_kind(const json& kind) { return parse_failure_kind(kind.get<std::string>()); }

}  // namespace

NLOHMANN_JSON_SERIALIZE_ENUM(StopCause, {{StopCause::kNone, ""},
                                         {StopCause::kTimeLimit, "time"},
                                         {StopCause::kSignal, "signal"}})
NLOHMANN_JSON_SERIALIZE_ENUM(TargetType, {{TargetType::kKernel, "kernel"},
                                          {TargetType::kMaskBuilder, "mask builder"},
                                          {TargetType::kModel, "model"}})
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Shard, index, count)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scope::Sizes, batch, heads, q_len, kv_len, head_dim)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Scope, dtypes, gradients, dropout, largest_shape, maxima)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RefusalSummary, limits, accepted, unexplained, long_accepted,
                                   long_refused)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Assumptions, declarations, where)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(FixedEntry, reason, token)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Coverage, features, cases, pairs)

static void to_json(json& object, const PropertyResult& counts) {
  object = {{"name", counts.name},
            {"passed", counts.passed},
            {"failed", counts.failed},
            {"unsupported", counts.unsupported},
            {"vacuous", counts.vacuous},
            {"skipped", counts.skipped},
            {"margin", encode_number(counts.margin)},
            {"not_checked", counts.not_checked},
            {"applies", counts.applies},
            {"has_known_failure", counts.has_known_failure}};
}

static void from_json(const json& object, PropertyResult& counts) {
  object.at("name").get_to(counts.name);
  object.at("passed").get_to(counts.passed);
  object.at("failed").get_to(counts.failed);
  object.at("unsupported").get_to(counts.unsupported);
  object.at("vacuous").get_to(counts.vacuous);
  object.at("skipped").get_to(counts.skipped);
  counts.margin = decode_number(object.at("margin"));
  object.at("not_checked").get_to(counts.not_checked);
  // Release 0.1 wrote none of the keys that are read with a default.
  counts.applies = object.value("applies", counts.not_checked.empty());
  counts.has_known_failure = object.value("has_known_failure", counts.has_known_failure);
}

static void to_json(json& object, const WeightMap& map) {
  if (map.expected.empty()) return;
  object = {{"sequence", map.sequence},
            {"head", map.head},
            {"first_query", map.first_query},
            {"first_key", map.first_key},
            {"queries", map.queries},
            {"keys", map.keys},
            {"call", map.call},
            {"expected", encode_numbers(map.expected)},
            {"observed", encode_numbers(map.observed)},
            {"differs", map.differs}};
  if (map.compares_passes) object["compares_passes"] = true;
}

static void from_json(const json& object, WeightMap& map) {
  if (object.is_null()) return;
  object.at("sequence").get_to(map.sequence);
  object.at("head").get_to(map.head);
  object.at("first_query").get_to(map.first_query);
  object.at("first_key").get_to(map.first_key);
  object.at("queries").get_to(map.queries);
  object.at("keys").get_to(map.keys);
  object.at("call").get_to(map.call);
  map.expected = decode_numbers(object.at("expected"));
  map.observed = decode_numbers(object.at("observed"));
  object.at("differs").get_to(map.differs);
  map.compares_passes = object.value("compares_passes", false);
}

static void to_json(json& object, const DuplicateFailure& duplicate) {
  object = {{"trial", duplicate.index},
            {"token", make_token({duplicate.invocation})},
            {"kind", format_failure_kind(duplicate.kind)}};
}

static void from_json(const json& object, DuplicateFailure& duplicate) {
  object.at("trial").get_to(duplicate.index);
  duplicate.invocation = decode_token(object.at("token")).back();
  duplicate.kind = decode_kind(object.at("kind"));
}

static void to_json(json& object, const Finding& finding) {
  object = {{"token", make_token(finding.invocations)},
            {"property", finding.get_invocation().property},
            {"case", encode_case(finding.get_invocation().c)},
            {"message", finding.message},
            {"known", finding.known},
            {"kind", format_failure_kind(finding.kind)},
            {"replay", finding.replay},
            {"cause", finding.diagnosis.cause},
            {"declaration", finding.diagnosis.declaration},
            {"weights", finding.diagnosis.weights},
            {"picture", finding.diagnosis.picture},
            {"trigger", finding.trigger.to_string()},
            {"avoid", finding.avoid},
            {"onset", finding.onset},
            {"assumed", finding.is_assumed},
            {"group", finding.group},
            {"cases", finding.cases},
            {"first_trial", finding.first_trial},
            {"first_token", make_token({{finding.get_invocation().property, finding.first_case}})},
            {"sightings", finding.sightings},
            {"confirmed", finding.confirmed},
            {"unfinished", finding.unfinished},
            {"reason", finding.reason}};
}

static void from_json(const json& object, Finding& finding) {
  finding.invocations = decode_token(object.at("token"));
  object.at("message").get_to(finding.message);
  object.at("known").get_to(finding.known);
  finding.kind = decode_kind(object.at("kind"));
  object.at("replay").get_to(finding.replay);
  object.at("cause").get_to(finding.diagnosis.cause);
  finding.diagnosis.is_cause_generic = finding.diagnosis.cause == kExtremeValuesCause;
  object.at("declaration").get_to(finding.diagnosis.declaration);
  object.at("weights").get_to(finding.diagnosis.weights);
  object.at("picture").get_to(finding.diagnosis.picture);
  finding.trigger = Constraint(object.at("trigger").get<std::string>());
  object.at("avoid").get_to(finding.avoid);
  finding.onset = object.value("onset", finding.onset);
  finding.is_assumed = object.value("assumed", finding.is_assumed);
  object.at("group").get_to(finding.group);
  object.at("cases").get_to(finding.cases);
  object.at("first_trial").get_to(finding.first_trial);
  finding.first_case = decode_token(object.at("first_token")).back().c;
  object.at("sightings").get_to(finding.sightings);
  object.at("confirmed").get_to(finding.confirmed);
  object.at("unfinished").get_to(finding.unfinished);
  object.at("reason").get_to(finding.reason);
}

static void to_json(json& object, const BackendResult& result) {
  const VerdictDecision decision = result.get_verdict();
  const bool has_run_error = !result.error.empty();
  // `error` explains every exit status 2, so it repeats the reason of an incomplete verdict.
  const std::string& error =
      has_run_error || !result.not_run.empty() ? result.error : decision.reason;
  object = {{"name", result.name},
            {"version", result.version},
            {"subject", result.subject},
            {"picture", result.picture},
            {"fuzzed", result.fuzzed},
            {"verdict", get_verdict_name(decision.verdict)},
            {"verdict_reason", decision.reason},
            {"error", error},
            {"has_run_error", has_run_error},
            {"stopped_by", result.stop_cause},
            {"scope", result.scope},
            {"refusals", result.refusals},
            {"stated_precision", result.stated_precision},
            {"interface", result.interface},
            {"has_contract", result.has_contract},
            {"unpassed_parameters", result.unpassed_parameters},
            {"copies_output", result.copies_output},
            {"cases_inside_ledger", result.cases_inside_ledger},
            {"compile_seconds", result.compile_seconds},
            {"compiled_shapes", result.compiled_shapes},
            {"compiling_cases", result.compiling_cases},
            {"reduced_cases", result.reduced_cases},
            {"omitted_cases", result.omitted_cases},
            {"assumptions", result.assumptions},
            {"not_run", result.not_run},
            {"declared", result.declared},
            {"not_taken", result.not_taken},
            {"supports", result.supports},
            {"on_request", result.on_request},
            {"paths", result.paths},
            {"not_judged", result.not_judged},
            {"seconds", result.seconds},
            {"coverage", result.coverage},
            {"shape_coverage", result.shape_coverage},
            {"properties", result.properties},
            {"failures", result.findings},
            {"fixed", result.fixed}};
}

static void from_json(const json& object, BackendResult& result) {
  object.at("name").get_to(result.name);
  object.at("version").get_to(result.version);
  object.at("subject").get_to(result.subject);
  object.at("picture").get_to(result.picture);
  object.at("fuzzed").get_to(result.fuzzed);
  object.at("error").get_to(result.error);
  if (!object.value("has_run_error", !result.error.starts_with(kNoEvaluatedCaseReason)))
    result.error.clear();
  result.stop_cause = object.value("stopped_by", result.stop_cause);
  result.scope = object.value("scope", result.scope);
  result.refusals = object.value("refusals", result.refusals);
  result.stated_precision = object.value("stated_precision", result.stated_precision);
  result.interface = object.value("interface", result.interface);
  result.has_contract = object.value("has_contract", result.has_contract);
  result.unpassed_parameters = object.value("unpassed_parameters", result.unpassed_parameters);
  result.copies_output = object.value("copies_output", result.copies_output);
  result.cases_inside_ledger = object.value("cases_inside_ledger", result.cases_inside_ledger);
  result.compile_seconds = object.value("compile_seconds", result.compile_seconds);
  result.compiled_shapes = object.value("compiled_shapes", result.compiled_shapes);
  result.compiling_cases = object.value("compiling_cases", result.compiling_cases);
  result.reduced_cases = object.value("reduced_cases", result.reduced_cases);
  result.omitted_cases = object.value("omitted_cases", result.omitted_cases);
  result.assumptions = object.value("assumptions", result.assumptions);
  object.at("not_run").get_to(result.not_run);
  object.at("declared").get_to(result.declared);
  object.at("not_taken").get_to(result.not_taken);
  object.at("supports").get_to(result.supports);
  object.at("on_request").get_to(result.on_request);
  object.at("paths").get_to(result.paths);
  object.at("not_judged").get_to(result.not_judged);
  object.at("seconds").get_to(result.seconds);
  object.at("coverage").get_to(result.coverage);
  result.shape_coverage = object.value("shape_coverage", Coverage());
  object.at("properties").get_to(result.properties);
  object.at("failures").get_to(result.findings);
  for (Finding& finding : result.findings) finding.target_type = result.subject;
  object.at("fixed").get_to(result.fixed);
}

void to_json(json& object, const Report& report) {
  object = {{"format", kReportFormat},
            {"version", report.version},
            {"seed", report.seed},
            {"cases", report.cases},
            {"where", report.where},
            {"shapes", report.shapes},
            {"expect", report.expect},
            {"shard", report.shard},
            {"ledger", report.ledger},
            {"replayed", report.replayed},
            {"interrupted", report.interrupted},
            {"backends", report.backends}};
}

void from_json(const json& object, Report& report) {
  object.at("version").get_to(report.version);
  object.at("seed").get_to(report.seed);
  object.at("cases").get_to(report.cases);
  object.at("where").get_to(report.where);
  object.at("shapes").get_to(report.shapes);
  object.at("expect").get_to(report.expect);
  object.at("shard").get_to(report.shard);
  object.at("ledger").get_to(report.ledger);
  object.at("replayed").get_to(report.replayed);
  object.at("interrupted").get_to(report.interrupted);
  object.at("backends").get_to(report.backends);
}

}  // namespace attncheck
