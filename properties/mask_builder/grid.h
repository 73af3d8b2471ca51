// Small labelled ASCII tables, for masks and for the dependencies of outputs on tokens.
#pragma once

#include <string>
#include <vector>

namespace attncheck {

struct Grid {
  std::string title;
  std::vector<std::string> column_labels;
  std::vector<std::string> row_labels;
  std::vector<std::string> cells;  // row-major; a trailing '*' is excluded from the column width
};

// Renders `grids` side by side if they fit in `width` columns, and otherwise stacked vertically.
std::string render_grids(const std::vector<Grid>& grids, size_t width);

}  // namespace attncheck
