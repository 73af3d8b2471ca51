#include "cli/mask/panels.h"

#include <algorithm>

#include "base/strings.h"
#include "oracles/oracle.h"
#include "spec/dtype.h"
#include "spec/fields.h"
#include "spec/recipes.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxSlots = 128;
constexpr int64_t kMaxFigures = 16;
constexpr double kMaxScoresCostNs = 5e9;

struct MaskLabels {
  std::string title;
  std::string visible;  // empty for an additive mask, which shows its bias
  std::string hidden;
};

MaskLabels get_mask_labels(const MaskRequest& request) {
  const std::string& name = request.encoding;
  const DtypeInfo& dtype =
      get_dtype_info(static_cast<Dtype>(get_field("dtype").parse_value(request.dtype)));
  if (name == "numbers" || name == "rows" || name == "flags") return {"1 is visible", "1", "0"};
  if (name == "bool") return {"True is visible", "True", "False"};
  if (name == "blocked") return {"True is hidden", "False", "True"};
  if (name == "additive") return {"added to the scores", "", "-inf"};
  if (name == "lowest") return {"added to the scores", "", format_string("{:.5g}", -dtype.largest)};
  if (name != "fill") {
    throw make_unknown_name_error(
        "spelling", name, split_string("numbers rows bool blocked additive fill lowest flags"));
  }
  if (dtype.largest < 1e9)
    throw InputError(
        format_string("a fill of -1e9 overflows {}; use --spelling lowest", dtype.name));
  return {"added to the scores", "", "-1e9"};
}

struct CropRegion {
  Span queries;
  Span keys;
};

CropRegion compute_crop_region(const Mask& mask, const std::string& corner) {
  const std::vector<int64_t> origin = parse_integers(corner.empty() ? "0,0" : corner, "--corner");
  if (origin.size() != 2 || !Span{0, mask.q_len}.contains(origin[0]) ||
      !Span{0, mask.kv_len}.contains(origin[1])) {
    throw InputError(
        format_string("--corner is QUERY,KEY, from 0,0 to {},{}", mask.q_len - 1, mask.kv_len - 1));
  }
  return {{origin[0], std::min(mask.q_len, origin[0] + kMaxSlots)},
          {origin[1], std::min(mask.kv_len, origin[1] + kMaxSlots)}};
}

struct Cell {
  std::string label;
  double shade;
};

template <class CellFunction>
Panel make_panel(const std::string& title, const CropRegion& crop, CellFunction make_cell) {
  Panel panel{{title}};
  for (int64_t j = crop.keys.begin; j < crop.keys.end; ++j)
    panel.grid.column_labels.push_back(format_string("k{}", j));
  for (int64_t i = crop.queries.begin; i < crop.queries.end; ++i) {
    panel.grid.row_labels.push_back(format_string("q{}", i));
    for (int64_t j = crop.keys.begin; j < crop.keys.end; ++j) {
      const Cell cell = make_cell(i, j);
      panel.grid.cells.push_back(cell.label);
      panel.shades.push_back(cell.shade);
    }
  }
  return panel;
}

Panel make_mask_panel(const Mask& mask, int64_t b, int64_t h, const CropRegion& crop,
                      const MaskLabels& labels) {
  return make_panel("mask: " + labels.title, crop, [&](int64_t i, int64_t j) -> Cell {
    double bias = 0;
    mask.write_bias(b, h, i, {j, j + 1}, &bias);
    if (bias == kHidden) return {labels.hidden, kHidden};
    return {labels.visible.empty() ? format_string("{:.3g}", bias) : labels.visible, 1};
  });
}

Panel make_scores_panel(const Problem& problem, int64_t b, int64_t h, const CropRegion& crop) {
  const Case& c = problem.c;
  return make_panel("scores before the mask", crop, [&](int64_t i, int64_t j) -> Cell {
    const Row query = problem.q.get_row(b, h, i);
    const Row key = problem.k.get_row(b, h / c.group, j);
    double score = 0;
    for (int64_t d = 0; d < c.head_dim; ++d) score += c.scale * query[d] * key[d];
    return {format_string("{:.2f}", score), std::tanh(score / 2)};
  });
}

Panel make_weights_panel(const Mask& mask, const Array& weights, int64_t b, int64_t h,
                         const CropRegion& crop) {
  return make_panel("weights after it", crop, [&](int64_t i, int64_t j) -> Cell {
    if (!mask.is_visible(b, h, i, j)) return {"0", kHidden};
    const double weight = weights.get_row(b, h, i)[j];
    return {format_string("{:.2f}", weight), std::sqrt(weight)};
  });
}

Problem make_seeded_problem(const MaskInstance& instance) {
  Case with_weights = instance.c;
  with_weights.weights = true;
  if (estimate_cost_ns(with_weights) > kMaxScoresCostNs)
    throw InputError("--scores is for masks of up to about 2000 x 2000");
  Problem problem = make_problem(instance.c);
  problem.mask = instance.mask;
  return problem;
}

}  // namespace

MaskDiagram make_mask_diagram(const MaskInstance& instance, const MaskRequest& request) {
  const Mask& mask = instance.mask;
  const CropRegion crop = compute_crop_region(mask, request.corner);
  const MaskLabels labels = get_mask_labels(request);
  const Problem problem = request.scores ? make_seeded_problem(instance) : Problem{};
  const Array weights = request.scores ? compute_reference_weights(problem).out : Array{};
  const int64_t head_count =
      request.scores ? instance.c.heads : std::max<int64_t>(1, mask.dense.get_shape()[1]);
  const int64_t figure_count = instance.c.batch * head_count;

  MaskDiagram diagram{instance.title};
  for (int64_t figure_index = 0; figure_index < std::min(figure_count, kMaxFigures);
       ++figure_index) {
    const int64_t b = figure_index / head_count;
    const int64_t h = figure_index % head_count;
    Figure& figure = diagram.figures.emplace_back();
    if (figure_count > 1)
      figure.caption =
          format_string("sequence {}{}", b, head_count > 1 ? format_string(", head {}", h) : "");
    if (request.scores) figure.panels.push_back(make_scores_panel(problem, b, h, crop));
    figure.panels.push_back(make_mask_panel(mask, b, h, crop, labels));
    if (request.scores) figure.panels.push_back(make_weights_panel(mask, weights, b, h, crop));
  }
  if (crop.queries.size() < mask.q_len || crop.keys.size() < mask.kv_len) {
    diagram.crop_notice =
        format_string("Shown: queries {} to {} and keys {} to {}; --corner moves that. ",
                      crop.queries.begin, crop.queries.end - 1, crop.keys.begin, crop.keys.end - 1);
  }
  if (figure_count > kMaxFigures)
    diagram.crop_notice +=
        format_string("Only the first {} of {} masks are shown.", kMaxFigures, figure_count);
  return diagram;
}

}  // namespace attncheck
