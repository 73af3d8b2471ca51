#include "properties/diagnosis/serving_patterns.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "attncheck/kernel.h"
#include "spec/encoded_inputs.h"

namespace attncheck {
namespace {

constexpr double kMaxRotationCostNs = 2e7;

// Replaces each element of `array` with get_element(original, b, h, i, d), as float64.
template <class GetElement>
void rewrite_array(Array& array, GetElement get_element) {
  if (array.empty()) return;
  const Array original = std::exchange(array, Array(ATTNCHECK_F64, array.get_shape()));
  for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    for (int64_t d = 0; d < array.get_shape()[3]; ++d)
      get_row_data(array, b, h, i)[d] = get_element(original, Shape{b, h, i, d});
  });
}

double read_element(const Array& array, const Shape& index) {
  return array.get_row(index[0], index[1], index[2])[index[3]];
}

// Replaces each element x with factor * x^exponent.
void raise_elements(Array& array, double exponent, double factor = 1) {
  rewrite_array(array, [&](const Array& original, const Shape& index) {
    return factor * std::pow(read_element(original, index), exponent);
  });
}

void repeat_first_descale(Array& descales, int axis) {
  rewrite_array(descales, [&](const Array& original, Shape index) {
    index[axis] = 0;
    return read_element(original, index);
  });
}

void shift_table_rows(Problem& p, int64_t offset) {
  for (Array* table : {&p.rotary_cos, &p.rotary_sin}) {
    rewrite_array(*table, [&](const Array& original, Shape index) {
      index[2] = std::clamp<int64_t>(index[2] + offset, 0, original.get_shape()[2] - 1);
      return read_element(original, index);
    });
  }
}

// Each invalid entry selects `slot`. In a kernel that gathers its keys, the selections add up.
void select_invalid_entries(Problem& p, int64_t slot, bool is_gathered) {
  if (p.c.sparse != Sparse::kIndices) return;
  rewrite_array(p.mask.dense, [&](const Array& pattern, const Shape& index) {
    const double bias = read_element(pattern, index);
    if (index[3] != slot) return bias;
    const Span keys = p.mask.sequences[index[0]].keys;
    int64_t count = p.c.top_k + (bias == kHidden ? 0 : 1);
    for (int64_t j = keys.begin; j < keys.end; ++j)
      count -= read_element(pattern, {index[0], index[1], index[2], j}) == kHidden ? 0 : 1;
    return std::log(is_gathered ? count : std::min<int64_t>(count, 1));
  });
}

// These apply to the queries, to the keys or to both.
std::vector<BugPattern> list_rotary_mistakes() {
  using P = Problem&;
  // clang-format off
  return {
      {"the rotary style is wrong: adjacent columns are paired where the two halves should be", [](P p) { p.c.rotary = Rotary::kInterleaved; }},
      {"the rotary style is wrong: the two halves are paired where adjacent columns should be", [](P p) { p.c.rotary = Rotary::kHalf; }},
      {"the rotary embedding is not applied", [](P p) { raise_elements(p.rotary_cos, 0); raise_elements(p.rotary_sin, 0, 0); }},
      {"the rotary embedding rotates in the opposite direction", [](P p) { raise_elements(p.rotary_sin, 1, -1); }},
      {"the rotary tables of cosines and sines are swapped", [](P p) { std::swap(p.rotary_cos, p.rotary_sin); }},
      {"the rotary position is one too large", [](P p) { shift_table_rows(p, 1); }},
      {"the rotary position is one too small", [](P p) { shift_table_rows(p, -1); }},
      {"rotary positions start at 0, not at the cache's length", [](P p) { shift_table_rows(p, p.c.q_len - p.mask.sequences[0].keys.end); }},
  };
  // clang-format on
}

BugPattern apply_to_queries(const BugPattern& mistake) {
  return {"for Q, " + mistake.cause, [inject_bug = mistake.inject_bug](Problem& p) {
            if (p.c.rotary == Rotary::kNone) return;
            Problem mistaken = p;
            inject_bug(mistaken);
            p = decode_inputs(p);
            p.q = decode_inputs(mistaken).q;
          }};
}

// Returns whether the new slots of `call` hold the rotated keys of `problem`, within a few percent.
bool has_rotated_keys(const Problem& problem, const attncheck_call& call) {
  const Case& c = problem.c;
  double squared_error = 0, squared_norm = 0;
  for_each_row({c.batch, c.kv_heads(), c.q_len}, [&](int64_t b, int64_t h, int64_t i) {
    const int64_t j = problem.mask.sequences[b].keys.end - c.q_len + i;
    const std::vector<double> expected = rotate_key(problem, b, h, j);
    const Row stored = Sequence(call, b).key_row(call.k, h, j);
    for (int64_t d = 0; d < c.rotary_dim; ++d) {
      squared_error += std::pow(stored[d] - expected[d], 2);
      squared_norm += std::pow(expected[d], 2);
    }
  });
  return squared_error <= 1e-3 * squared_norm;
}

}  // namespace

const std::vector<BugPattern>& list_serving_patterns() {
  using P = Problem&;
  static const std::vector<BugPattern> patterns = [] {
    // clang-format off
    std::vector<BugPattern> list = {
        {"K's descale is dropped", [](P p) { p.k_descale = {}; }},
        {"V's descale is dropped", [](P p) { p.v_descale = {}; }},
        {"Q's descale is dropped", [](P p) { p.q_descale = {}; }},
        {"the descales of K and V are dropped", [](P p) { p.k_descale = p.v_descale = {}; }},
        {"all descales are dropped", [](P p) { p.q_descale = p.k_descale = p.v_descale = {}; }},
        {"K's descale is applied twice", [](P p) { raise_elements(p.k_descale, 2); }},
        {"V's descale is applied twice", [](P p) { raise_elements(p.v_descale, 2); }},
        {"Q's descale is applied twice", [](P p) { raise_elements(p.q_descale, 2); }},
        {"the descales of K and V are applied twice", [](P p) { raise_elements(p.k_descale, 2); raise_elements(p.v_descale, 2); }},
        {"the codes are divided by their descales", [](P p) { raise_elements(p.k_descale, -1); raise_elements(p.v_descale, -1); }},
        {"the descales of K and V are swapped", [](P p) { if (p.k_descale.get_shape() == p.v_descale.get_shape()) std::swap(p.k_descale, p.v_descale); }},
        {"V gets K's descale", [](P p) { if (p.k_descale.get_shape() == p.v_descale.get_shape()) p.v_descale = p.k_descale; }},
        {"the product of qv and V is missing from the scores", [](P p) { raise_elements(p.qv, 0, 0); }},
        {"an invalid index is read as the first key", [](P p) { select_invalid_entries(p, 0, true); }},
        {"an invalid index is read as the first key", [](P p) { select_invalid_entries(p, 0, false); }},
        {"an invalid index is read as the last key", [](P p) { select_invalid_entries(p, p.c.kv_len - 1, true); }},
        {"an invalid index is read as the last key", [](P p) { select_invalid_entries(p, p.c.kv_len - 1, false); }},
    };
    // clang-format on
    int axis = 0;
    for (const std::string name : {"sequence", "head", "slot", "block"}) {
      for (const auto& [for_keys, for_values] :
           {std::pair(true, false), {false, true}, {true, true}}) {
        list.push_back(
            {"every " + name + " gets the first one's descale", [axis, for_keys, for_values](P p) {
               if (for_keys) repeat_first_descale(p.k_descale, axis);
               if (for_values) repeat_first_descale(p.v_descale, axis);
             }});
      }
      ++axis;
    }
    for (const BugPattern& mistake : list_rotary_mistakes())
      list.push_back(apply_to_queries(mistake));
    return list;
  }();
  return patterns;
}

std::string find_key_rotation_cause(const std::vector<Problem>& problems, Backend& backend) {
  std::vector<BugPattern> candidates = list_rotary_mistakes();
  bool has_wrong_key = false;
  const auto check_stored_keys = [&](const Problem& problem, const attncheck_call& call,
                                     std::optional<int32_t> status, uint32_t) {
    if (status != ATTNCHECK_OK || has_rotated_keys(problem, call)) return;
    has_wrong_key = true;
    std::erase_if(candidates, [&](const BugPattern& mistake) {
      Problem mistaken = problem;
      mistake.inject_bug(mistaken);
      return !has_rotated_keys(mistaken, call);
    });
  };
  const auto original_listener = std::exchange(backend.on_arguments, check_stored_keys);
  for (const Problem& problem : problems) {
    if (problem.c.rotary == Rotary::kNone || estimate_cost_ns(problem.c) > kMaxRotationCostNs)
      continue;
    try {
      backend.run_problem(problem);
    } catch (const PropertyAbort&) {
      continue;  // The listener has already seen the keys that failed the check.
    }
  }
  backend.on_arguments = original_listener;
  return has_wrong_key && !candidates.empty() ? candidates[0].cause : "";
}

}  // namespace attncheck
