// Reads and writes the values of a problem's inputs, whether or not they are quantized.
#pragma once

#include "spec/format.h"
#include "spec/problem.h"
#include "spec/recipes.h"

namespace attncheck {

// A view of q, qv, k or v. As with Array::get_row(), it is writable even if the problem is const.
class InputTensor {
 public:
  // `stream` is kQ, kQv, kK or kV.
  InputTensor(const Problem& problem, Stream stream);

  double get_descale(int64_t b, int64_t h, int64_t i, int64_t d) const;
  // The products of the codes and their descales, which are exact in float64.
  void load_values(int64_t b, int64_t h, int64_t i, double* values) const;
  // Rounds `values` to the nearest codes, and saturates.
  void store_values(int64_t b, int64_t h, int64_t i, const double* values) const;
  void set_value(int64_t b, int64_t h, int64_t i, int64_t d, double value) const;
  // Also fills the row's own descales. An integer code becomes 127.
  void fill_row_with_nan(int64_t b, int64_t h, int64_t i) const;

  const Array& codes;
  const Array& descales;  // empty if they are 1
  const Format format;

 private:
  double compute_code(double value, double descale) const;

  int64_t heads_per_descale_;
  bool has_descale_per_slot_;
};

// Sets V to zeros, with descales under which InputTensor stores 1 and -1 exactly. If V takes part
// in the scores, it also zeroes the columns of Q that multiply V, so that no weight depends on V.
void clear_values(Problem& problem);

}  // namespace attncheck
