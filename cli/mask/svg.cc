// Every word here is a number or one of attncheck's own, so none needs escaping.
#include <algorithm>

#include "base/strings.h"
#include "cli/mask/panels.h"

namespace attncheck {
namespace {

constexpr int kLine = 20;
constexpr int kLeft = 58;          // room for the axis's name and the rows' labels
constexpr int kAbove = 3 * kLine;  // for the title, the axis's name and the columns' labels
constexpr int kLetter = 7;
constexpr size_t kMostWithNumbers = 24;
constexpr int kLabelEvery = 8;  // where cells are too small for numbers

struct Canvas {
  std::string body;
  int width = 0;
  int height = 0;

  void label(int x, int y, const std::string& words) {
    body += text("<text x='{}' y='{}'>{}</text>\n", x, y, words);
  }

  void heading(int x, int y, const std::string& words) {
    body += text("<text x='{}' y='{}' class='heading'>{}</text>\n", x, y, words);
    width = std::max(width, x + (kLetter + 1) * static_cast<int>(words.size()));
  }
};

// Blue above zero and orange below, which colour-blind readers can tell apart.
std::string colour(double shade) {
  if (shade == kHidden) return "#dcdcdc";
  const auto channel = [&](int above, int below) {
    return std::lround(255 + std::abs(shade) * ((shade < 0 ? below : above) - 255));
  };
  return text("#{:02x}{:02x}{:02x}", channel(66, 241), channel(146, 140), channel(214, 50));
}

// Returns the panel's right edge.
int draw_panel(const Panel& panel, int x, int y, Canvas& canvas) {
  const Grid& grid = panel.grid;
  const int columns = static_cast<int>(grid.columns.size());
  const int rows = static_cast<int>(grid.rows.size());
  const bool numbered = std::max(grid.columns.size(), grid.rows.size()) <= kMostWithNumbers;
  const size_t letters = std::ranges::max(grid.cells, {}, &std::string::size).size();
  const int wide = numbered ? std::max(36, kLetter * static_cast<int>(letters) + 6) : 6;
  const int high = numbered ? 36 : 6;
  const int step = numbered ? 1 : kLabelEvery;
  const int left = x + kLeft;
  const int top = y + kAbove;

  canvas.heading(left, y + kLine / 2, grid.title);
  canvas.label(left + columns * wide / 2, top - kLine * 3 / 2, "keys");
  canvas.body += text("<text transform='translate({} {}) rotate(-90)'>queries</text>\n", x + 12,
                      top + rows * high / 2);
  for (int j = 0; j < columns; j += step)
    canvas.label(left + j * wide + wide / 2, top - kLine / 2, grid.columns[j].substr(1));
  for (int i = 0; i < rows; i += step)
    canvas.label(left - kLine, top + i * high + high / 2, grid.rows[i].substr(1));
  for (int at = 0; at < rows * columns; ++at) {
    const int cell_x = left + at % columns * wide;
    const int cell_y = top + at / columns * high;
    canvas.body += text("<rect x='{}' y='{}' width='{}' height='{}' fill='{}'/>\n", cell_x, cell_y,
                        wide - 1, high - 1, colour(panel.shades[at]));
    if (numbered) canvas.label(cell_x + wide / 2, cell_y + high / 2, grid.cells[at]);
  }
  canvas.width = std::max(canvas.width, left + columns * wide);
  canvas.height = std::max(canvas.height, top + rows * high + kLine);
  return left + std::max(columns * wide, kLetter * static_cast<int>(grid.title.size()));
}

}  // namespace

std::string svg_text(const Drawing& drawing) {
  Canvas canvas;
  const auto add_line = [&](const std::string& words) {
    if (!words.empty()) canvas.heading(kLine / 2, canvas.height += kLine, words);
  };
  add_line(drawing.title);
  add_line(drawing.cropped);
  for (const Figure& figure : drawing.figures) {
    add_line(figure.caption);
    const int y = canvas.height + kLine;
    int x = 0;
    for (const Panel& panel : figure.panels) x = draw_panel(panel, x, y, canvas) + kLine;
  }
  return text(
      "<svg xmlns='http://www.w3.org/2000/svg' width='{0}' height='{1}' viewBox='0 0 {0} {1}'>\n"
      "<title>{2}</title>\n"
      "<style>text {{ font: 12px sans-serif; text-anchor: middle; dominant-baseline: central }}\n"
      ".heading {{ font-weight: bold; text-anchor: start }}</style>\n"
      "<rect width='{0}' height='{1}' fill='white'/>\n{3}</svg>\n",
      canvas.width + kLine, canvas.height, drawing.title, canvas.body);
}

}  // namespace attncheck
