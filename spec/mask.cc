#include "spec/mask.h"

#include <algorithm>

namespace attncheck {
namespace {

// The slot after the last of the first `prefix` real keys.
int64_t find_prefix_end(const Mask& mask, int64_t b) {
  const Span keys = mask.sequences[b].keys;
  if (mask.holes.empty()) return keys.begin + mask.rules.prefix;
  int64_t j = keys.begin;
  for (int64_t real = 0; real < mask.rules.prefix && j < keys.end; ++j) {
    real += mask.is_pad_key(b, j) ? 0 : 1;
  }
  return j;
}

}  // namespace

int64_t Mask::get_query_position(int64_t b, int64_t i) const {
  return rules.bottom_right ? i + sequences[b].keys.end - sequences[b].queries.end : i;
}

bool Mask::is_pad_key(int64_t b, int64_t j) const {
  return !sequences[b].keys.contains(j) || (!holes.empty() && holes[b * kv_len + j] != 0);
}

Span Mask::get_key_range(int64_t b, int64_t i) const {
  if (!sequences[b].queries.contains(i)) return {};
  const int64_t pos = get_query_position(b, i);
  Span keys = sequences[b].keys;
  const auto intersect_range = [&](int64_t begin, int64_t end) {
    keys = {std::max(keys.begin, begin), std::min(keys.end, end)};
  };
  if (rules.chunk > 0) {
    if (pos < keys.begin) return {};
    const int64_t start = pos - (pos - keys.begin) % rules.chunk;
    intersect_range(start, start + rules.chunk);
  }
  if (rules.causal) intersect_range(0, std::max(pos + 1, find_prefix_end(*this, b)));
  if (rules.window_left >= 0) intersect_range(pos - rules.window_left, kv_len);
  if (rules.window_right >= 0) intersect_range(0, pos + rules.window_right + 1);
  return keys.size() > 0 ? keys : Span{};
}

void Mask::write_bias(int64_t b, int64_t h, int64_t i, Span keys, double* out) const {
  const Span key_range = get_key_range(b, i);
  const int64_t begin = std::clamp(key_range.begin, keys.begin, keys.end);
  const int64_t end = std::clamp(key_range.end, begin, keys.end);
  double* range_output = out + (begin - keys.begin);
  std::fill(out, range_output, kHidden);
  std::fill(range_output + (end - begin), out + keys.size(), kHidden);
  if (dense.empty()) {
    std::fill_n(range_output, end - begin, 0.0);
  } else {
    dense.get_row(b, h, i).load(range_output, begin, end - begin);
  }
  if (!holes.empty()) {
    const uint8_t* is_hole = holes.data() + b * kv_len + begin;
    for (int64_t j = 0; j < end - begin; ++j)
      range_output[j] = is_hole[j] != 0 ? kHidden : range_output[j];
  }
  if (!kv_document.empty()) {
    const int32_t query_document = q_document[b * q_len + i];
    const int32_t* document = kv_document.data() + b * kv_len + begin;
    for (int64_t j = 0; j < end - begin; ++j)
      range_output[j] = document[j] != query_document ? kHidden : range_output[j];
  }
}

bool Mask::is_visible(int64_t b, int64_t h, int64_t i, int64_t j) const {
  double bias_values = 0;
  write_bias(b, h, i, {j, j + 1}, &bias_values);
  return bias_values != kHidden;
}

int64_t Mask::count_visible(int64_t b, int64_t h, int64_t i) const {
  const Span keys = get_key_range(b, i);
  if (is_banded()) return keys.size();
  constexpr int64_t kChunkSize = 512;
  double bias_values[kChunkSize];
  int64_t count = 0;
  for (int64_t begin = keys.begin; begin < keys.end; begin += kChunkSize) {
    const Span chunk{begin, std::min(begin + kChunkSize, keys.end)};
    write_bias(b, h, i, chunk, bias_values);
    count += chunk.size() - std::count(bias_values, bias_values + chunk.size(), kHidden);
  }
  return count;
}

void Mask::drop_position_rules() { rules = {.bottom_right = rules.bottom_right}; }

void Mask::drop_documents() {
  q_document.clear();
  kv_document.clear();
}

void Mask::drop_padding() {
  std::ranges::fill(sequences, SequenceExtent{{0, q_len}, {0, kv_len}});
  holes.clear();
}

}  // namespace attncheck
