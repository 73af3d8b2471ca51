#include "properties/mask_builder/grid.h"

#include <algorithm>

#include "base/strings.h"

namespace attncheck {
namespace {

using Lines = std::vector<std::string>;

constexpr size_t kGapWidth = 3;

size_t get_max_width(const Lines& strings) {
  size_t width = 0;
  for (const std::string& word : strings)
    width = std::max(width, word.size() - (word.ends_with('*') ? 1 : 0));
  return width;
}

Lines format_grid_lines(const Grid& grid) {
  const size_t label_width = get_max_width(grid.row_labels);
  const size_t width = std::max(get_max_width(grid.column_labels), get_max_width(grid.cells)) + 1;
  const auto format_line = [&](const std::string& name, const std::string* cells) {
    std::string result = format_string("{:<{}} ", name, label_width);
    for (const std::string* cell = cells; cell != cells + grid.column_labels.size(); ++cell)
      result += format_string("{:>{}}", cell->ends_with('*') ? *cell : *cell + ' ', width);
    return result;
  };
  Lines lines = {grid.title, format_line("", grid.column_labels.data())};
  for (size_t i = 0; i < grid.row_labels.size(); ++i)
    lines.push_back(
        format_line(grid.row_labels[i], grid.cells.data() + i * grid.column_labels.size()));
  return lines;
}

}  // namespace

std::string render_grids(const std::vector<Grid>& grids, size_t width) {
  Lines horizontal_lines;
  Lines vertical_lines;
  for (const Grid& grid : grids) {
    const Lines lines = format_grid_lines(grid);
    const size_t left_width =
        horizontal_lines.empty() ? 0 : get_max_width(horizontal_lines) + kGapWidth;
    horizontal_lines.resize(std::max(horizontal_lines.size(), lines.size()));
    for (size_t i = 0; i < lines.size(); ++i)
      horizontal_lines[i] = format_string("{:<{}}{}", horizontal_lines[i], left_width, lines[i]);
    vertical_lines.insert(vertical_lines.end(), lines.begin(), lines.end());
  }
  std::string diagram;
  for (const std::string& line :
       get_max_width(horizontal_lines) <= width ? horizontal_lines : vertical_lines)
    diagram += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  return diagram;
}

}  // namespace attncheck
