#include "engine/refusals.h"

#include <algorithm>
#include <numeric>

#include "base/strings.h"
#include "spec/constraint.h"

namespace attncheck {
namespace {

// More limits, or limits that each explain fewer refusals, would also fit random refusals.
constexpr size_t kMaxLimits = 6;
constexpr int64_t kMinRefusalsPerLimit = 3;

// Of two limits that explain equally many refusals, the earlier is reported.
const std::vector<Constraint>& get_simple_limits() {
  static const std::vector<Constraint> limits = [] {
    std::vector<Constraint> list;
    for (const std::string& source : split_string(
             "dtype=f32 dtype=f16 dtype=bf16 dtype=f16,bf16 dtype=f32,f64 dtype!=f64 dtype!=f32 "
             "dtype!=f16 dtype!=bf16 q_len=kv_len q_len<=kv_len q_len=1 q_len>1 batch=1 heads=1 "
             "head_dim=64 head_dim=128 head_dim=64,128 head_dim=32,64,128 "
             "head_dim=16,32,64,128,256"))
      list.emplace_back(source);
    for (const Field& f : get_fields()) {
      if (f.role != Role::kArgument) continue;
      for (const int value : {0, 1}) list.emplace_back(format_string("{}={}", f.name, value));
    }
    for (const char* size : {"head_dim", "v_dim", "kv_len", "q_len", "page_size"}) {
      for (int value = 2; value <= 8192; value *= 2) {
        list.emplace_back(format_string("{}<={}", size, value));
        if (value > 256) continue;
        list.emplace_back(format_string("{}>={}", size, value));
        list.emplace_back(format_string("{}%{}=0", size, value));
      }
    }
    return list;
  }();
  return limits;
}

bool is_key_length_limit(size_t index) {
  const Atom& atom = get_simple_limits()[index].get_clauses()[0].atoms[0];
  return atom.field->name == "kv_len" && atom.relation == Relation::kAtMost;
}

}  // namespace

void RefusalSummary::merge_summary(const RefusalSummary& other) {
  for (const std::string& limit : other.limits) {
    if (std::ranges::count(limits, limit) == 0) limits.push_back(limit);
  }
  accepted += other.accepted;
  unexplained += other.unexplained;
  long_accepted += other.long_accepted;
  long_refused += other.long_refused;
}

RefusalTracker::RefusalTracker() : candidates_(get_simple_limits().size()) {
  std::iota(candidates_.begin(), candidates_.end(), 0);
}

void RefusalTracker::record_verdict(const Case& c, const Verdict& verdict) {
  // The refused call may be one that the property derived from `c`.
  if (verdict.status == Status::kUnsupported) record_refusal(verdict.last_call);
  // A vacuous case may have ended before its first call, so only a pass shows acceptance.
  if (verdict.status == Status::kPassed) record_acceptance(c);
}

void RefusalTracker::record_acceptance(const Case& call) {
  ++counts_.accepted;
  counts_.long_accepted += call.kv_len > kShortKeyLength ? 1 : 0;
  std::erase_if(candidates_,
                [&](size_t index) { return !get_simple_limits()[index].is_satisfied_by(call); });
}

void RefusalTracker::record_refusal(const Case& call) {
  LimitIndices violated = candidates_;
  std::erase_if(violated,
                [&](size_t index) { return get_simple_limits()[index].is_satisfied_by(call); });
  ++refusals_[{call.kv_len > kShortKeyLength, std::move(violated)}];
}

// A greedy set cover of the refusals.
RefusalSummary RefusalTracker::make_summary() const {
  RefusalSummary summary = counts_;
  auto remaining = refusals_;
  auto long_refusals = refusals_;
  while (summary.accepted > 0 && !candidates_.empty() && summary.limits.size() < kMaxLimits) {
    std::vector<int64_t> explained_counts(get_simple_limits().size());
    for (const auto& [key, count] : remaining) {
      for (const size_t index : key.second) explained_counts[index] += count;
    }
    const size_t best =
        std::ranges::max(candidates_, {}, [&](size_t index) { return explained_counts[index]; });
    if (explained_counts[best] < kMinRefusalsPerLimit) break;
    summary.limits.push_back(get_simple_limits()[best].to_string());
    const auto is_explained = [&](const auto& entry) {
      return std::ranges::binary_search(entry.first.second, best);
    };
    std::erase_if(remaining, is_explained);
    if (!is_key_length_limit(best)) std::erase_if(long_refusals, is_explained);
  }
  for (const auto& [key, count] : remaining) summary.unexplained += count;
  for (const auto& [key, count] : long_refusals) summary.long_refused += key.first ? count : 0;
  return summary;
}

}  // namespace attncheck
