// A page table for a problem: shuffled and shared pages, stale entries, and free pages.
#pragma once

#include <cstdint>
#include <vector>

#include "spec/problem.h"

namespace attncheck {

struct PageLayout {
  int64_t page_count = 0;  // in the pool, free ones included
  int64_t pages_per_sequence = 0;
  int64_t page_number_offset = 0;  // added to page numbers in the upper half of the pool
  std::vector<int32_t> table;      // [batch * pages_per_sequence], indices into the pool

  int64_t get_page_number(int64_t pool_index) const {
    return pool_index + (pool_index >= page_count / 2 ? page_number_offset : 0);
  }
};

PageLayout plan_pages(const Problem& problem);

// Returns K or V as [pages, kv_heads, page_size, dim], with `fill_value` in unused slots.
Array fill_pages(const Problem& problem, const PageLayout& paging, const Array& values,
                 double fill_value);

// Returns attncheck_call::cache_batch_idx: distinct indices into a cache with unused entries.
std::vector<int32_t> plan_cache_indices(const Case& c);

// Returns K or V with sequence b at indices[b], and with `fill_value` in the unused entries.
Array fill_indexed_cache(const std::vector<int32_t>& indices, const Array& values,
                         double fill_value);

}  // namespace attncheck
