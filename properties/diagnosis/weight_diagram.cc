#include <algorithm>
#include <cmath>

#include "base/strings.h"
#include "properties/diagnosis/diagnosis.h"
#include "spec/mask.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxRows = 6;
constexpr int64_t kMaxColumns = 5;

std::string format_cell(double weight) {
  if (weight == 0) return ".";
  if (std::isnan(weight)) return "NaN";
  const double magnitude = std::abs(weight);
  if (magnitude >= 0.001 && magnitude < 10) return format_string("{:.4f}", weight);
  // Without the exponent's leading zero, there is room for a space between cells.
  std::string digits = format_string("{:.1e}", weight);
  if (const size_t exponent_index = digits.find("e-0"); exponent_index != std::string::npos)
    digits.erase(exponent_index + 2, 1);
  return digits;
}

// Returns the index of the largest error in the first incorrect row. An earlier cell is preferred
// unless a later error is more than kErrorDominanceFactor times larger.
int64_t find_max_error_cell(const WeightMap& map) {
  const auto get_error = [&](int64_t index) {
    return map.differs[index] != 0 ? compute_weight_error(map.expected[index], map.observed[index])
                                   : 0;
  };
  int64_t max_error_index = std::ranges::find(map.differs, 1) - map.differs.begin();
  for (int64_t index = max_error_index + 1; index % map.keys != 0; ++index) {
    if (get_error(index) > kErrorDominanceFactor * get_error(max_error_index))
      max_error_index = index;
  }
  return max_error_index;
}

}  // namespace

std::string render_weights(const WeightMap& map) {
  if (map.expected.empty()) return "";
  const int64_t center_index = find_max_error_cell(map);
  const Span rows = make_centered_span(center_index / map.keys, map.queries, kMaxRows);
  const Span columns = make_centered_span(center_index % map.keys, map.keys, kMaxColumns);
  const size_t label_width = format_string("q{}", map.first_query + rows.end).size();
  const auto format_line = [&](const std::string& name, const std::string& left,
                               const std::string& right) {
    const std::string padded_line =
        format_string("{:<{}} {:<{}} | {}", name, label_width, left, 8 * columns.size(), right);
    return padded_line.substr(0, padded_line.find_last_not_of(' ') + 1) + "\n";
  };
  std::string key_labels;
  for (int64_t j = columns.begin; j < columns.end; ++j)
    key_labels += format_string("{:>7} ", format_string("k{}", map.first_key + j));
  std::string diagram =
      format_string("sequence {}, head {}{}; '.' is 0 and '*' is wrong\n", map.sequence, map.head,
                    map.call.empty() ? "" : ", " + map.call);
  diagram += (map.compares_passes ? format_line("", " forward", " backward")
                                  : format_line("", " spec", " kernel")) +
             format_line("", key_labels, key_labels);
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    std::string spec, kernel;
    for (int64_t index = i * map.keys + columns.begin; index < i * map.keys + columns.end;
         ++index) {
      spec += format_string("{:>7} ", format_cell(map.expected[index]));
      kernel += format_string("{:>7}{}", format_cell(map.observed[index]),
                              map.differs[index] != 0 ? '*' : ' ');
    }
    diagram += format_line(format_string("q{}", map.first_query + i), spec, kernel);
  }
  return diagram;
}

}  // namespace attncheck
