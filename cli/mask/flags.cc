#include "base/strings.h"
#include "cli/mask/panels.h"

namespace attncheck {
namespace {

// Formats each sequence's range of non-pad slots, such as "kv_end=3,4". Pads inside the range are
// listed as holes.
template <class IsPad>
std::string format_extents(const char* axis, int64_t batch_size, int64_t length, IsPad is_pad) {
  std::vector<std::string> begins, ends;
  std::string holes;
  for (int64_t b = 0; b < batch_size; ++b) {
    Span real_span{0, length};
    while (real_span.end > 0 && is_pad(b, real_span.end - 1)) --real_span.end;
    while (real_span.begin < real_span.end && is_pad(b, real_span.begin)) ++real_span.begin;
    begins.push_back(format_string("{}", real_span.begin));
    ends.push_back(format_string("{}", real_span.end));
    for (int64_t slot = real_span.begin; slot < real_span.end; ++slot) {
      if (is_pad(b, slot)) holes += format_string("{}_hole[{},{}]=1\n", axis, b, slot);
    }
  }
  return format_string("{0}_begin={1}\n{0}_end={2}\n{3}", axis, join_strings(begins, ","),
                       join_strings(ends, ","), holes);
}

}  // namespace

std::string format_mask_flags(const Mask& mask) {
  const bool hides_whole_rows = mask.dense.get_shape()[1] == 1 && mask.dense.get_shape()[3] == 1;
  if (!mask.kv_document.empty() || (!mask.dense.empty() && !hides_whole_rows))
    throw InputError("flags and lengths cannot represent documents or a dense mask");
  const PositionRules& rules = mask.rules;
  const int64_t batch_size = std::ssize(mask.sequences);
  std::vector<std::string> first_positions(batch_size);
  for (int64_t b = 0; b < batch_size; ++b)
    first_positions[b] = format_string("{}", mask.get_query_position(b, 0));
  return format_string("causal={:d}\nprefix={}\nwindow_left={}\nwindow_right={}\nchunk={}\n",
                       rules.causal, rules.prefix, rules.window_left, rules.window_right,
                       rules.chunk) +
         format_string("first_position={}\n", join_strings(first_positions, ",")) +
         format_extents("kv", batch_size, mask.kv_len,
                        [&](int64_t b, int64_t j) { return mask.is_pad_key(b, j); }) +
         format_extents("q", batch_size, mask.q_len, [&](int64_t b, int64_t i) {
           return !mask.sequences[b].queries.contains(i) ||
                  (hides_whole_rows && mask.dense.get_row(b, 0, i)[0] == kHidden);
         });
}

}  // namespace attncheck
