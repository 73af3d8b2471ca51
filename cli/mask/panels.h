// The output of `attncheck mask`: the mask in the requested encoding, the scores and the weights.
#pragma once

#include <string>
#include <vector>

#include "cli/mask/request.h"
#include "properties/mask_builder/grid.h"

namespace attncheck {

struct Panel {
  Grid grid;
  std::vector<double> shades;  // per cell, in [-1, 1]; kHidden for a hidden cell
};

// The panels of one head of one sequence.
struct Figure {
  std::string caption;
  std::vector<Panel> panels;
};

struct MaskDiagram {
  std::string title;
  std::string crop_notice;  // describes the omitted part; empty if nothing is omitted
  std::vector<Figure> figures;
};

// Throws InputError.
MaskDiagram make_mask_diagram(const MaskInstance& instance, const MaskRequest& request);

// Formats `mask` as the arguments of a kernel that takes flags and lengths, one per line.
std::string format_mask_flags(const Mask& mask);

// Returns a complete SVG file of heat maps with labelled axes.
std::string render_svg(const MaskDiagram& diagram);

}  // namespace attncheck
