#include "report/figures.h"

#include <algorithm>
#include <cmath>

#include "base/strings.h"

namespace attncheck {
namespace {

struct Color {
  double red, green, blue;
};

// With more keys than this, the cells are so small that outlines would cover them.
constexpr int64_t kMaxOutlinedKeys = 14;

constexpr Color kBlue{21, 76, 160};
constexpr Color kOrange{200, 80, 0};

// Only a `fraction` of 0 gives white, so that any nonzero weight is visible.
std::string format_tinted_color(Color base_color, double fraction) {
  if (fraction == 0) return "#fff";
  const double strength = 0.12 + 0.88 * std::sqrt(std::min(fraction, 1.0));
  const auto blend_channel = [&](double level) {
    return std::lround(255 + (level - 255) * strength);
  };
  return format_string("#{:02x}{:02x}{:02x}", blend_channel(base_color.red),
                       blend_channel(base_color.green), blend_channel(base_color.blue));
}

double find_max_finite_magnitude(const std::vector<double>& values) {
  double max_magnitude = 0;
  for (const double value : values) {
    if (std::isfinite(value)) max_magnitude = std::max(max_magnitude, std::abs(value));
  }
  return max_magnitude;
}

Element add_svg(Element parent, int64_t width, int64_t height, const std::string& label) {
  return parent.add_child("svg")
      .set_attribute("width", width)
      .set_attribute("viewBox", format_string("0 0 {} {}", width, height))
      .set_attribute("role", "img")
      .set_attribute("aria-label", label);
}

Element add_box(Element svg, int64_t x, int64_t y, int64_t width, int64_t height) {
  return svg.add_child("rect")
      .set_attribute("x", x)
      .set_attribute("y", y)
      .set_attribute("width", width)
      .set_attribute("height", height);
}

Element add_label(Element svg, int64_t x, int64_t y, const char* text_anchor,
                  const std::string& content) {
  return svg.add_child("text", content)
      .set_attribute("x", x)
      .set_attribute("y", y)
      .set_attribute("text-anchor", text_anchor);
}

std::string format_cell_value(double value) {
  if (std::isnan(value)) return "NaN";
  return format_string("{:.{}g}", value, std::abs(value) < 0.01 ? 2 : 3);
}

void add_heat_map(Element parent, const char* caption, const WeightMap& map,
                  const std::vector<double>& values, double max_magnitude, bool marks_mismatches) {
  constexpr int64_t kTopMargin = 18;
  constexpr int64_t kMinLabelledCellWidth = 44;
  const int64_t left_margin =
      8 + 7 * std::ssize(format_string("q{}", map.first_query + map.queries));
  const int64_t width = std::clamp<int64_t>(288 / map.keys, 9, 56);
  const int64_t height = std::min(width, std::clamp<int64_t>(288 / map.queries, 12, 36));
  Element figure = parent.add_child("figure");
  figure.add_child("figcaption", caption);
  Element svg = add_svg(figure, left_margin + map.keys * width + 12,
                        kTopMargin + map.queries * height + 2, caption);
  const int64_t key_label_width =
      12 + 7 * std::ssize(format_string("k{}", map.first_key + map.keys));
  for (int64_t j = 0; j < map.keys; j += (key_label_width + width - 1) / width)
    add_label(svg, left_margin + j * width + width / 2, 8, "middle",
              format_string("k{}", map.first_key + j));
  for (int64_t i = 0; i < map.queries; i += height < 12 ? 2 : 1) {
    add_label(svg, left_margin - 5, kTopMargin + i * height + height / 2, "end",
              format_string("q{}", map.first_query + i));
  }
  for (int64_t index = 0; index < std::ssize(values); ++index) {
    const int64_t x = left_margin + index % map.keys * width;
    const int64_t y = kTopMargin + index / map.keys * height;
    const double value = values[index];
    const double fraction =
        value == 0 ? 0 : (std::isfinite(value) ? std::abs(value) / max_magnitude : 1);
    const bool is_mismatch = marks_mismatches && map.differs[index] != 0;
    add_box(svg, x + 1, y + 1, width - 2, height - 2)
        .set_attribute("class", is_mismatch ? "cell wrong" : "cell")
        .set_attribute("fill", std::isfinite(value)
                                   ? format_tinted_color(value < 0 ? kOrange : kBlue, fraction)
                                   : "#222")
        .add_child("title", format_string("q{} k{}: expected {:.6g}, observed {:.6g}",
                                          map.first_query + index / map.keys,
                                          map.first_key + index % map.keys, map.expected[index],
                                          map.observed[index]));
    if (width < kMinLabelledCellWidth) continue;
    add_label(svg, x + width / 2, y + height / 2, "middle", format_cell_value(value))
        .set_attribute("class", fraction > 0.4 ? "on-dark" : "on-light");
  }
}

}  // namespace

void add_heat_maps(Element parent, const WeightMap& map) {
  if (map.expected.empty()) return;
  std::vector<double> difference(map.expected.size());
  for (size_t index = 0; index < difference.size(); ++index)
    difference[index] = map.differs[index] != 0 ? map.observed[index] - map.expected[index] : 0;
  const double max_magnitude =
      std::max(find_max_finite_magnitude(map.expected), find_max_finite_magnitude(map.observed));
  const bool is_outlined = map.keys <= kMaxOutlinedKeys;
  Element maps = parent.add_child("div").set_attribute("class", "maps");
  add_heat_map(maps, map.compares_passes ? "Forward pass" : "Expected", map, map.expected,
               max_magnitude, false);
  add_heat_map(maps, map.compares_passes ? "Backward pass" : "Observed", map, map.observed,
               max_magnitude, is_outlined);
  add_heat_map(maps, "Difference, where past the bound", map, difference,
               find_max_finite_magnitude(difference), is_outlined);
  parent
      .add_child(
          "p",
          format_string("Weights of sequence {}, head {}{}. White is exactly 0, orange is negative "
                        "and black is not finite.{}",
                        map.sequence, map.head, map.call.empty() ? "" : ", " + map.call,
                        is_outlined ? " A red outline marks a wrong weight." : ""))
      .set_attribute("class", "aside");
}

void add_coverage_figure(Element parent, const Coverage& coverage) {
  constexpr int64_t kCellSize = 13;
  constexpr int64_t kMaxBarWidth = 110;
  constexpr int64_t kLeftMargin = kMaxBarWidth + 60;
  std::vector<size_t> possible_features;
  for (size_t a = 0; a < coverage.features.size(); ++a) {
    if (coverage.pairs[a][a] != Coverage::kImpossible) possible_features.push_back(a);
  }
  if (possible_features.empty()) return;
  const int64_t max_case_count = std::max<int64_t>(1, std::ranges::max(coverage.cases));
  const int64_t grid_size = std::ssize(possible_features) * kCellSize;
  Element svg =
      add_svg(parent, kLeftMargin + grid_size + 220, grid_size + 2, "Features and pairs covered");
  for (int64_t row = 0; row < std::ssize(possible_features); ++row) {
    const size_t a = possible_features[row];
    const int64_t y = row * kCellSize;
    const int64_t bar_width =
        (coverage.cases[a] * kMaxBarWidth + max_case_count - 1) / max_case_count;
    add_label(svg, 48, y + kCellSize / 2, "end", std::to_string(coverage.cases[a]));
    add_box(svg, 54, y + 2, bar_width, kCellSize - 5).set_attribute("class", "bar");
    for (int64_t column = 0; column <= row; ++column) {
      const size_t b = possible_features[column];
      const char state = coverage.pairs[a][b];
      Element square =
          add_box(svg, kLeftMargin + column * kCellSize, y, kCellSize - 1, kCellSize - 1);
      if (state == Coverage::kMissed) {
        square.set_attribute("class", "missed")
            .add_child("title", "never " + coverage.features[a] +
                                    (a == b ? "" : " with " + coverage.features[b]));
      } else {
        square.set_attribute("class", state == Coverage::kCovered ? "seen" : "none");
      }
    }
    add_label(svg, kLeftMargin + (row + 1) * kCellSize + 4, y + kCellSize / 2, "start",
              coverage.features[a]);
  }
  parent
      .add_child(
          "p",
          "Bars count the judged cases that had a feature. Each name labels its row and the "
          "column below it. A pair is green if a case had both, orange if none did, and grey if "
          "none can.")
      .set_attribute("class", "aside");
}

}  // namespace attncheck
