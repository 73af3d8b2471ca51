// The figures of the HTML report, as inline SVG.
#pragma once

#include "engine/results.h"
#include "report/markup.h"

namespace attncheck {

// Appends heat maps of the expected weights, the observed weights and their difference.
void add_heat_maps(Element parent, const WeightMap& map);

// Appends a chart with a bar for each feature and a square for each feature pair.
void add_coverage_figure(Element parent, const Coverage& coverage);

}  // namespace attncheck
