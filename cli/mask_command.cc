#include "base/files.h"
#include "base/strings.h"
#include "cli/console.h"
#include "cli/mask/panels.h"
#include "cli/options.h"
#include "report/text_report.h"

namespace attncheck {
namespace {

constexpr size_t kMaxLineWidth = 100;

// Returns one line per sequence, such as "1000 1100 1110".
std::string format_mask_rows(const MaskDiagram& diagram) {
  std::string lines;
  for (const Figure& figure : diagram.figures) {
    const Grid& grid = figure.panels.front().grid;
    for (size_t cell_index = 0; cell_index < grid.cells.size(); ++cell_index)
      lines += (cell_index > 0 && cell_index % grid.column_labels.size() == 0 ? " " : "") +
               grid.cells[cell_index];
    lines += '\n';
  }
  return lines;
}

std::string format_mask_grids(const MaskDiagram& diagram) {
  std::string output = diagram.title + "\n";
  for (const Figure& figure : diagram.figures) {
    std::vector<Grid> grids;
    grids.reserve(figure.panels.size());
    for (const Panel& panel : figure.panels) grids.push_back(panel.grid);
    output += "\n" + (figure.caption.empty() ? "" : figure.caption + "\n") +
              render_grids(grids, kMaxLineWidth);
  }
  return output;
}

}  // namespace

int run_mask(const Options& options) {
  const MaskRequest& request = options.mask;
  const bool is_grid = request.encoding != "rows" && request.encoding != "flags";
  if (!is_grid && (request.scores || !request.svg_path.empty()))
    throw InputError(
        format_string("--spelling {} cannot be combined with --scores or --svg", request.encoding));
  const MaskInstance instance = make_mask_instance(request);
  if (request.encoding == "flags") {
    print_text(format_mask_flags(instance.mask));
    return 0;
  }
  const MaskDiagram diagram = make_mask_diagram(instance, request);
  if (request.svg_path.empty()) {
    print_text(is_grid ? format_mask_grids(diagram) : format_mask_rows(diagram));
  } else {
    write_file(request.svg_path, render_svg(diagram));
  }
  if (!diagram.crop_notice.empty()) print_text(diagram.crop_notice + "\n");
  return 0;
}

}  // namespace attncheck
