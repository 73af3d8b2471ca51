#include "spec/quantization.h"

#include <algorithm>
#include <cmath>

namespace attncheck {
namespace {

const Array& get_codes(const Problem& problem, Stream stream) {
  if (stream == Stream::kQv) return problem.qv;
  return stream == Stream::kQ ? problem.q : (stream == Stream::kK ? problem.k : problem.v);
}

const Array& get_descales(const Problem& problem, Stream stream) {
  if (get_repeated_tensor(stream) == Repeats::kQ) return problem.q_descale;
  return stream == Stream::kK || problem.c.latent == Latent::kVInK ? problem.k_descale
                                                                   : problem.v_descale;
}

Format get_format(const Case& c, Stream stream) {
  return stream == Stream::kK ? c.k_format : (stream == Stream::kV ? c.v_format : c.q_format);
}

// Maps each descale to 1, 1/2 or 1/4, so that they still differ. A second call changes nothing.
void reset_descales(const Array& descales) {
  for_each_row(descales.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    const Row row = descales.get_row(b, h, j);
    for (int64_t block = 0; block < row.size; ++block) {
      const int exponent = std::isnormal(row[block]) ? std::ilogb(row[block]) : 0;
      row.set(block, std::ldexp(1, -((3 - exponent % 3) % 3)));
    }
  });
}

// K shares the descales, so its other columns are quantized again.
void reset_shared_descales(Problem& problem) {
  const Problem original{.c = problem.c, .k = problem.k, .k_descale = problem.k_descale};
  reset_descales(problem.k_descale);
  std::vector<double> values(problem.c.head_dim);
  for_each_row(problem.k.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    InputTensor(original, Stream::kK).load_values(b, h, j, values.data());
    InputTensor(problem, Stream::kK).store_values(b, h, j, values.data());
  });
}

}  // namespace

InputTensor::InputTensor(const Problem& problem, Stream stream)
    : codes(get_codes(problem, stream)),
      descales(get_descales(problem, stream)),
      format(get_format(problem.c, stream)),
      heads_per_descale_(get_repeated_tensor(stream) == Repeats::kQ ? problem.c.group : 1),
      has_descale_per_slot_(has_descale_per_slot(problem.c, format)) {}

double InputTensor::get_descale(int64_t b, int64_t h, int64_t i, int64_t d) const {
  if (descales.empty()) return 1;
  return descales.get_row(b, h / heads_per_descale_, i)[d / ATTNCHECK_BLOCK_COLUMNS];
}

double InputTensor::compute_code(double value, double descale) const {
  if (format == Format::kNone) return value;
  const FormatInfo& info = get_format_info(format);
  return std::clamp(value / descale, info.min_code, info.max_code);
}

void InputTensor::load_values(int64_t b, int64_t h, int64_t i, double* values) const {
  const Row row = codes.get_row(b, h, i);
  row.load(values);
  for (int64_t first = 0; !descales.empty() && first < row.size; first += ATTNCHECK_BLOCK_COLUMNS) {
    const double descale = get_descale(b, h, i, first);
    for (int64_t d = first; d < std::min(first + ATTNCHECK_BLOCK_COLUMNS, row.size); ++d)
      values[d] *= descale;
  }
}

void InputTensor::store_values(int64_t b, int64_t h, int64_t i, const double* values) const {
  const Row row = codes.get_row(b, h, i);
  for (int64_t first = 0; first < row.size; first += ATTNCHECK_BLOCK_COLUMNS) {
    const double descale = get_descale(b, h, i, first);
    const int64_t count = std::min<int64_t>(ATTNCHECK_BLOCK_COLUMNS, row.size - first);
    double block[ATTNCHECK_BLOCK_COLUMNS];
    for (int64_t d = 0; d < count; ++d) block[d] = compute_code(values[first + d], descale);
    row.store(block, first, count);
  }
}

void InputTensor::set_value(int64_t b, int64_t h, int64_t i, int64_t d, double value) const {
  codes.get_row(b, h, i).set(d, compute_code(value, get_descale(b, h, i, d)));
}

void InputTensor::fill_row_with_nan(int64_t b, int64_t h, int64_t i) const {
  fill_row(codes.get_row(b, h, i), NAN);
  if (has_descale_per_slot_) fill_row(descales.get_row(b, h, i), NAN);
}

void clear_values(Problem& problem) {
  const Case& c = problem.c;
  problem.v = Array(problem.v.get_dtype(), problem.v.get_shape());
  reset_descales(problem.v_descale);
  if (c.latent == Latent::kQv) problem.qv = Array(problem.qv.get_dtype(), problem.qv.get_shape());
  if (c.latent != Latent::kVInK) return;
  if (!problem.k_descale.empty()) reset_shared_descales(problem);
  for_each_row(problem.q.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    Row shared_columns = problem.q.get_row(b, h, i);
    shared_columns.size = c.v_dim;
    fill_row(shared_columns, 0);
  });
}

}  // namespace attncheck
