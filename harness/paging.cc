#include "harness/paging.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "base/hash.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

constexpr int64_t kFreePages = 2;

int64_t count_pages(int64_t slots, int64_t page_size) {
  return (slots + page_size - 1) / page_size;
}

// Returns whether sequence `b` can share the physical page of sequence 0 at index `page`.
bool can_share_page(const Problem& p, int64_t b, int64_t page) {
  const int64_t first = page * p.c.page_size;
  const int64_t end = std::min(p.mask.sequences[0].keys.end, p.mask.sequences[b].keys.end);
  if (b == 0 || p.c.shared != Shared::kBatch || first + p.c.page_size > end) return false;
  for (const Array* array : {&p.k, &p.v, &p.k_descale, &p.v_descale}) {
    if (array->get_shape()[2] < first + p.c.page_size) continue;  // It has no row for each slot.
    const size_t bytes = p.c.page_size * array->get_shape()[3] * element_bytes(array->get_dtype());
    for (int64_t h = 0; h < p.c.kv_heads(); ++h) {
      if (std::memcmp(array->get_row(0, h, first).data, array->get_row(b, h, first).data, bytes) !=
          0)
        return false;
    }
  }
  return true;
}

Array make_filled_array(uint32_t dtype, const Shape& shape, double fill_value) {
  Array array(dtype, shape);
  const Array filler_row(dtype, {1, 1, 1, shape[3]});
  fill_row(filler_row.get_row(0, 0, 0), fill_value);
  for_each_row(shape, [&](int64_t p, int64_t h, int64_t j) {
    copy_row(filler_row.get_row(0, 0, 0), array.get_row(p, h, j));
  });
  return array;
}

}  // namespace

PageLayout plan_pages(const Problem& problem) {
  const Case& c = problem.c;
  PageLayout paging{.pages_per_sequence = count_pages(c.kv_len, c.page_size)};
  paging.page_count = c.batch * paging.pages_per_sequence + kFreePages;
  std::vector<int32_t> shuffled(paging.page_count);
  std::iota(shuffled.begin(), shuffled.end(), 0);
  Rng rng(compute_hash(c.seed, Stream::kPages));
  rng.shuffle_elements(shuffled);

  for (int64_t b = 0; b < c.batch; ++b) {
    const int64_t used_page_count = count_pages(problem.mask.sequences[b].keys.end, c.page_size);
    for (int64_t page = 0; page < paging.pages_per_sequence; ++page) {
      // A stale entry refers to an arbitrary page, which is free or owned by another sequence.
      if (page >= used_page_count) {
        paging.table.push_back(shuffled[rng.sample_integer(0, paging.page_count - 1)]);
      } else {
        paging.table.push_back(can_share_page(problem, b, page) ? paging.table[page]
                                                                : shuffled[paging.table.size()]);
      }
    }
  }
  if (c.k_layout == Layout::kFar || c.v_layout == Layout::kFar) {
    const int64_t page_elements = c.kv_heads() * c.page_size * std::max(c.head_dim, c.v_dim);
    paging.page_number_offset =
        std::min<int64_t>(INT32_MAX - paging.page_count, (int64_t{1} << 32) / page_elements + 1);
  }
  return paging;
}

Array fill_pages(const Problem& problem, const PageLayout& paging, const Array& values,
                 double fill_value) {
  const Case& c = problem.c;
  Array pool = make_filled_array(
      values.get_dtype(), {paging.page_count, c.kv_heads(), c.page_size, values.get_shape()[3]},
      fill_value);
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    const int64_t page = j / c.page_size;
    if (page * c.page_size >= problem.mask.sequences[b].keys.end) return;
    copy_row(values.get_row(b, h, j),
             pool.get_row(paging.table[b * paging.pages_per_sequence + page], h, j % c.page_size));
  });
  return pool;
}

std::vector<int32_t> plan_cache_indices(const Case& c) {
  std::vector<int32_t> indices(c.batch + kFreePages);
  std::iota(indices.begin(), indices.end(), 0);
  Rng(compute_hash(c.seed, Stream::kPages)).shuffle_elements(indices);
  indices.resize(c.batch);
  return indices;
}

Array fill_indexed_cache(const std::vector<int32_t>& indices, const Array& values,
                         double fill_value) {
  Shape shape = values.get_shape();
  shape[0] += kFreePages;
  Array cache = make_filled_array(values.get_dtype(), shape, fill_value);
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
    copy_row(values.get_row(b, h, j), cache.get_row(indices[b], h, j));
  });
  return cache;
}

}  // namespace attncheck
