#include "generator/simplifications.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <set>

#include "base/strings.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// A case up to this cost is also retried with other seeds.
constexpr double kReseedCostLimitNs = 3e5;
// Above this cost, a symmetric case gets coarse edits first.
constexpr double kCoarseEditCostNs = 2e6;
constexpr int kRandomRestartCount = 400;

bool is_count_field(const Field& f) {
  return f.integral && f.value_names.empty() && f.max > 1 && f.role != Role::kSeed;
}

bool is_key_count_field(const Field& f) {
  return f.name.find("pad_") != std::string::npos || f.name.starts_with("window_");
}

// Returns candidates below `current_value`: the smallest values, tile boundaries, and values that
// approach `current_value` by bisection.
std::set<int64_t> list_smaller_values(int64_t min_value, int64_t current_value) {
  std::set<int64_t> values = {min_value, min_value + 1, min_value + 2, min_value + 3};
  for (int64_t power = 4; power < current_value; power *= 2) values.insert({power, power + 1});
  for (int64_t gap = current_value / 2; gap > 0; gap /= 2) values.insert(current_value - gap);
  std::erase_if(values, [&](int64_t value) { return value >= current_value; });
  return values;
}

void add_single_field_edits(const Field& f, const Case& c, std::vector<Edit>& edits) {
  const double current_value = f.get_value(c);
  if (!f.integral) {
    for (const double value : {1.0, std::round(current_value) + 0.0})
      edits.push_back({{&f, value}});
    return;
  }
  const auto min_value = static_cast<int64_t>(f.min);
  if (!is_count_field(f)) {
    for (int64_t value = min_value; value < current_value; ++value)
      edits.push_back({{&f, static_cast<double>(value)}});
    return;
  }
  for (const int64_t value : list_smaller_values(min_value, std::llround(current_value)))
    edits.push_back({{&f, static_cast<double>(value)}});
}

// Adds edits that reduce `a` and `b` but keep their difference or ratio (e.g. kv_len and
// pad_right).
void add_field_pair_edits(const Field& a, const Field& b, const Case& c, std::vector<Edit>& edits) {
  const double x = a.get_value(c);
  const double y = b.get_value(c);
  const auto max_step = static_cast<int64_t>(std::min(x, y)) - 1;
  edits.push_back({{&a, x - max_step - 1}, {&b, y - max_step - 1}});
  for (int64_t step = max_step; step > 0; step = step > 1 ? std::max<int64_t>(1, step / 4) : 0)
    edits.push_back({{&a, x - step}, {&b, y - step}});
  if (max_step > 0) edits.push_back({{&a, std::ceil(x / 2)}, {&b, std::ceil(y / 2)}});
}

// Adds edits that keep only the last queries. Bottom-right alignment preserves their positions.
void add_last_query_edits(const Case& c, std::vector<Edit>& edits) {
  if (c.align != Align::kTopLeft || !has_position_rule(c)) return;
  for (const double query_count : {1, 2, 4}) {
    for (const int64_t key_count : std::set{c.kv_len, c.q_len}) {
      if (query_count >= c.q_len) return;
      edits.push_back({{&get_field("q_len"), query_count},
                       {&get_field("kv_len"), static_cast<double>(key_count)},
                       {&get_field("align"), static_cast<double>(Align::kBottomRight)}});
    }
  }
}

// Adds random edits with the same options and shorter lengths, to escape a local minimum.
void add_random_restart_edits(const Case& c, const std::vector<const Field*>& options,
                              std::vector<Edit>& edits) {
  Rng rng(compute_hash(c.q_len, c.kv_len, c.seed));
  for (int attempt = 0; attempt < kRandomRestartCount; ++attempt) {
    Case other = c;
    const auto generate_shorter_length = [&](int64_t length) {
      return rng.sample_bernoulli(0.3) ? length
                                       : sample_length(1, rng.sample_log_uniform(length), rng);
    };
    other.q_len = generate_shorter_length(c.q_len);
    other.kv_len = generate_shorter_length(c.kv_len);
    if (other.q_len * other.kv_len * 4 > c.q_len * c.kv_len * 3 ||
        estimate_cost_ns(other) > 10 * kReseedCostLimitNs)
      continue;
    Edit edit = {{&get_field("q_len"), static_cast<double>(other.q_len)},
                 {&get_field("kv_len"), static_cast<double>(other.kv_len)},
                 {&get_field("seed"), static_cast<double>(rng.sample_integer(0, 99))}};
    for (const Field* f : options) {
      if (rng.sample_bernoulli(is_count_field(*f) ? 0.6 : 0.15))
        edit.push_back({f, f->generate_value(other, rng)});
    }
    // A small error is easier to detect with extreme scores or with more outputs.
    for (const char* name : {"scores", "heads"}) {
      if (rng.sample_bernoulli(0.3))
        edit.push_back({&get_field(name), get_field(name).generate_value(other, rng)});
    }
    edits.push_back(std::move(edit));
  }
}

// Adds edits that divide one size, or sizes that belong together, cheapest result first. Each run
// of a large case uses much of the shrinking budget, and most other edits leave its cost as it is.
void add_coarse_edits(const Case& c, const std::vector<const Field*>& options,
                      std::vector<Edit>& edits) {
  std::multimap<double, Edit> edits_by_cost;
  for (const char* names : {"batch", "heads", "heads group", "batch heads group", "q_len", "kv_len",
                            "q_len kv_len", "head_dim v_dim"}) {
    for (const double divisor : {1 << 20, 16, 4, 2}) {
      Edit edit;
      Case divided = c;
      for (const std::string& name : split_string(names)) {
        const Field& f = get_field(name);
        edit.push_back({&f, std::ceil(f.get_value(c) / divisor)});
        f.store_value(divided, edit.back().value);
      }
      // Pads and windows keep their proportion to the keys.
      for (const Field* f : options) {
        if (divided.kv_len < c.kv_len && is_key_count_field(*f) && f->get_value(c) > 1)
          edit.push_back({f, std::ceil(f->get_value(c) / divisor)});
      }
      divided.group = std::min(divided.group, divided.heads);
      edits_by_cost.emplace(estimate_cost_ns(divided), std::move(edit));
    }
  }
  for (auto& [cost, edit] : edits_by_cost) edits.push_back(std::move(edit));

  // A production shape's dtype, group size and mask flags select code more often than the rest.
  Edit without_other_options;
  for (const Field* f : options) {
    if (!f->compute_default && f->name != "symmetric" && f->name != "backward" &&
        f->name != "dtype" && f->name != "group" && f->name != "causal")
      without_other_options.push_back({f, f->get_default(c)});
  }
  edits.push_back(std::move(without_other_options));
}

}  // namespace

std::vector<const Field*> list_non_default_fields(const Case& c) {
  std::vector<const Field*> non_default_fields;
  for (const Field& f : get_fields()) {
    if (f.is_stored() && f.role != Role::kSeed && !f.is_default(c))
      non_default_fields.push_back(&f);
  }
  return non_default_fields;
}

std::vector<Edit> list_simplifications(const Case& c) {
  std::vector<const Field*> sizes, options, count_fields;
  for (const Field* f : list_non_default_fields(c)) {
    (f->role == Role::kSize ? sizes : options).push_back(f);
    if (is_count_field(*f)) count_fields.push_back(f);
  }
  std::vector<Edit> edits;
  edits.reserve(256);
  Edit all_at_most_four;
  Edit all_halved;
  for (const Field* f : count_fields) {
    if (f->get_value(c) > 4) all_at_most_four.push_back({f, f->role == Role::kSize ? 4.0 : 2.0});
    all_halved.push_back({f, std::ceil(f->get_value(c) / 2)});
  }
  edits.push_back(all_at_most_four);
  if (c.symmetric && estimate_cost_ns(c) > kCoarseEditCostNs) add_coarse_edits(c, options, edits);
  for (const Field* f : sizes) edits.push_back({{f, 1}});
  for (const Field* f : options) edits.push_back({{f, f->get_default(c)}});
  for (const Field* f : sizes) add_single_field_edits(*f, c, edits);
  for (const Field* f : options) add_single_field_edits(*f, c, edits);
  edits.push_back(all_halved);
  for (size_t a = 0; a < count_fields.size(); ++a) {
    for (size_t b = a + 1; b < count_fields.size(); ++b)
      add_field_pair_edits(*count_fields[a], *count_fields[b], c, edits);
  }

  add_last_query_edits(c, edits);

  // Pads, mask patterns and schedules depend on the seed, so a smaller case may need another seed.
  const Field* seed = &get_field("seed");
  for (const double new_seed : {0, 1, 2}) edits.push_back({{seed, new_seed}});
  if (c.q_len * c.kv_len > 2) add_random_restart_edits(c, options, edits);
  if (estimate_cost_ns(c) > kReseedCostLimitNs) return edits;
  for (const double new_seed : {0, 1, 2, 3, 4, 5}) {
    for (const Field* f : options) edits.push_back({{f, f->get_default(c)}, {seed, new_seed}});
    for (const Field* f : count_fields) {
      for (const double value :
           std::set<double>{1, 2, 4, std::ceil(f->get_value(c) / 2), f->get_value(c) - 1})
        edits.push_back({{f, value}, {seed, new_seed}});
    }
  }
  return edits;
}

std::vector<Case> generate_minimal_candidates(const Case& c, const Constraint& space) {
  const std::vector<const Field*> non_default_fields = list_non_default_fields(c);
  std::vector<const Field*> sizes = non_default_fields;
  std::erase_if(sizes, [](const Field* f) { return f->role != Role::kSize; });
  std::vector<Case> cases;
  const auto add_candidate = [&](const std::vector<const Field*>& kept_fields) {
    Case candidate;
    RepairOptions repair_options{.prefer_simplest = true};
    for (const Field* f : kept_fields) {
      f->set_value(candidate, f->get_value(c));
      repair_options.pinned.set(f->index);
    }
    Rng rng(0);
    if (!repair_case(candidate, space, rng, repair_options) ||
        compute_complexity(candidate) >= compute_complexity(c))
      return;
    if (std::ranges::find(cases, candidate) == cases.end()) cases.push_back(candidate);
  };
  add_candidate({});
  for (size_t a = 0; a < non_default_fields.size(); ++a) {
    for (size_t b = a; b < non_default_fields.size(); ++b)
      add_candidate({non_default_fields[a], non_default_fields[b]});
    sizes.push_back(non_default_fields[a]);
    add_candidate(sizes);
    sizes.pop_back();
  }
  std::ranges::stable_sort(cases, {}, compute_complexity);
  return cases;
}

std::optional<Case> apply_edit(const Edit& edit, const Case& c, const Constraint& space) {
  Case edited = c;
  RepairOptions repair_options{.max_moves = 12, .prefer_simplest = true};
  for (const auto& [f, value] : edit) {
    if (!f->is_valid_value(value)) return std::nullopt;
    f->set_value(edited, value);
    repair_options.pinned.set(f->index);
  }
  Rng rng(0);
  if (edited == c) return std::nullopt;
  Case repaired = edited;
  if (!repair_case(repaired, space, rng, repair_options)) {
    // If the edited size violates the constraints, a nearby size may satisfy them.
    if (edit[0].field->role != Role::kSize) return std::nullopt;
    repaired = edited;
    repair_options.pinned.reset();
    if (!repair_case(repaired, space, rng, repair_options)) return std::nullopt;
  }
  if (compute_complexity(repaired) >= compute_complexity(c)) return std::nullopt;
  return repaired;
}

}  // namespace attncheck
