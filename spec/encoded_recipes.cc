#include "spec/encoded_recipes.h"

#include <algorithm>
#include <cmath>

#include "base/hash.h"
#include "spec/noise.h"
#include "spec/quantization.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// Returns the exponent of the smallest descale of a tensor whose magnitudes are at most `limit`.
int get_min_descale_exponent(const Case& c, Format format, double limit) {
  const FormatInfo& info = get_format_info(format);
  // Serving libraries do not use the extra range of e5m2.
  double max_code = std::min(info.max_code, 448.0);
  if (c.codes == Codes::kSmall && format != Format::kQ4)
    max_code = info.code_dtype == ATTNCHECK_I8 ? 32 : 1.0 / 16;
  int exponent = 0;
  const double fraction = std::frexp((limit > 0 ? limit : 1) / max_code, &exponent);
  return fraction == 0.5 ? exponent - 1 : exponent;
}

// The descales span a factor of up to 8, and differ along every axis.
Array make_descales(const Case& c, Stream stream, Format format, int64_t dim, int min_exponent) {
  if (!has_descale(c, format)) return {};
  Array descales(get_format_info(format).descale_dtype, get_descale_shape(c, format, dim));
  const bool has_fraction = c.descale_values == DescaleValues::kAny && format != Format::kMxfp8;
  for_each_row(descales.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    const uint64_t head = hash_head(c, stream, get_repeated_tensor(stream), b, h);
    const Row row = descales.get_row(b, h, j);
    for (int64_t block = 0; block < row.size; ++block) {
      const uint64_t bits = compute_hash(head, Stream::kDescale, j, block);
      const double significand = has_fraction ? 1 + (bits >> 44) % 1000000 * 0x1p-20 : 1;
      const int offset = static_cast<int>(bits % (format == Format::kQ4 ? 2 : 3));
      const bool is_negative = format == Format::kQ4 && (bits >> 32 & 1) != 0;
      row.set(block, std::ldexp(is_negative ? -significand : significand, min_exponent + offset));
    }
  });
  return descales;
}

void replace_with_codes(Problem& problem, Stream stream, Array& array) {
  const InputTensor input(problem, stream);
  if (input.format == Format::kNone || array.empty()) return;
  const Array values = std::move(array);
  array = Array(get_format_info(input.format).code_dtype, values.get_shape());
  std::vector<double> row_values(values.get_shape()[3]);
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    values.get_row(b, h, i).load(row_values.data());
    input.store_values(b, h, i, row_values.data());
  });
}

void fill_with_all_codes(const Case& c, const Array& v) {
  const FormatInfo& info = get_format_info(c.v_format);
  std::vector<uint8_t> finite_codes;
  for (int bits = 0; bits < 256; ++bits) {
    auto code = static_cast<uint8_t>(bits);
    const double value = Row{&code, info.code_dtype, 1, 1}[0];
    if (value >= info.min_code && value <= info.max_code) finite_codes.push_back(code);
  }
  for_each_row(v.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    Rng rng(compute_hash(hash_head(c, Stream::kV, Repeats::kV, b, h), j));
    std::generate_n(static_cast<uint8_t*>(v.get_row(b, h, j).data), c.v_dim,
                    [&] { return finite_codes[rng.generate_bits() % finite_codes.size()]; });
  });
}

}  // namespace

void sparsify_queries(Problem& problem, int64_t count, bool keeps_first_column) {
  for (const Stream stream : {Stream::kQ, Stream::kQv}) {
    const Array& array = InputTensor(problem, stream).codes;
    const int64_t dim = array.get_shape()[3];
    if (count == 0 || count >= dim) continue;
    std::vector<double> values(dim);
    for_each_row(array.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      const uint64_t head = hash_head(problem.c, stream, Repeats::kQ, b, h);
      const auto phase = static_cast<int64_t>(compute_hash(head, Stream::kSparse, i) % dim);
      array.get_row(b, h, i).load(values.data());
      for (int64_t d = keeps_first_column && stream == Stream::kQ ? 1 : 0; d < dim; ++d) {
        if ((d + phase) * count % dim >= count) values[d] = 0;
      }
      array.get_row(b, h, i).store(values.data());
    });
  }
}

void move_first_column_to_end(Problem& problem) {
  for (const Array* array : {&problem.q, &problem.k}) {
    for_each_row(array->get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      const Row row = array->get_row(b, h, i);
      const double first = row[0];
      row.set(0, row[row.size - 1]);
      row.set(row.size - 1, first);
    });
  }
}

// The angles are independent, so a wrong row or column is always a large error.
void add_rotary_tables(Problem& problem) {
  const Case& c = problem.c;
  problem.rotary_cos = problem.rotary_sin =
      Array(problem.q.get_dtype(), {1, 1, get_cache_capacity(c), c.rotary_dim / 2});
  for_each_row(problem.rotary_cos.get_shape(), [&](int64_t, int64_t, int64_t j) {
    Rng rng(compute_hash(c.seed, Stream::kRotary, j));
    for (int64_t pair = 0; pair < c.rotary_dim / 2; ++pair) {
      // The tangent of half of the angle gives both values without libm.
      const double t = 1.5 * convert_bits_to_normal(rng.generate_bits());
      problem.rotary_cos.get_row(0, 0, j).set(pair, (1 - t * t) / (1 + t * t));
      problem.rotary_sin.get_row(0, 0, j).set(pair, 2 * t / (1 + t * t));
    }
  });
}

void quantize_inputs(Problem& problem, double q_limit, double k_limit, double v_limit) {
  const Case& c = problem.c;
  const auto choose_descales = [&](Stream stream, Format format, int64_t dim, double limit) {
    if (format == Format::kNone) return Array();
    // With all code points, descales below 1 keep the values within float16's range.
    const bool has_all_codes = stream == Stream::kV && c.codes == Codes::kAll;
    return make_descales(c, stream, format, dim,
                         has_all_codes ? -3 : get_min_descale_exponent(c, format, limit));
  };
  problem.q_descale = choose_descales(Stream::kQ, c.q_format, c.head_dim, q_limit);
  problem.k_descale = choose_descales(Stream::kK, c.k_format, c.head_dim, k_limit);
  if (c.latent != Latent::kVInK)
    problem.v_descale = choose_descales(Stream::kV, c.v_format, c.v_dim, v_limit);
  replace_with_codes(problem, Stream::kQ, problem.q);
  replace_with_codes(problem, Stream::kQv, problem.qv);
  replace_with_codes(problem, Stream::kK, problem.k);
  replace_with_codes(problem, Stream::kV, problem.v);
  if (c.codes == Codes::kAll) fill_with_all_codes(c, problem.v);
}

}  // namespace attncheck
