#include "properties/mask_builder/decoded_mask.h"

#include <algorithm>

#include "base/strings.h"

namespace attncheck {
namespace {

constexpr int64_t kProbeBatch = 5;

Case make_probe_case(const Case& c, const Backend& backend) {
  // With an off-by-one bug, a window of 0 hides every key, so the polarity could not be inferred.
  const bool should_widen =
      c.window_left == 0 && has_word(backend.capabilities.description.takes, "window");
  const int64_t window = should_widen ? 1 : c.window_left;
  const int64_t length = std::max({int64_t{7}, window + 4, c.prefix + 4});
  const Case unpadded{.batch = kProbeBatch,
                      .q_len = get_mask_role(c) == MaskRole::kCross ? length - 1 : length,
                      .kv_len = length,
                      .causal = c.causal,
                      .prefix = c.prefix,
                      .window_left = window,
                      .window_right = c.window_right < 0 ? -1 : window};
  Case padded = unpadded;
  padded.pad_right = 2;
  return backend.is_supported(padded) ? padded : unpadded;
}

// Returns the tensor's shape as [batch, heads, queries, keys]. The element order is unchanged.
Shape get_score_shape(const BuilderResult& builder_result, const MaskFormat& mask_format) {
  const auto& [values, rank] = builder_result.returned_masks[mask_format.index];
  const Shape& tensor_shape = values.get_shape();
  if (!mask_format.is_batch_first) return tensor_shape;
  if (rank == 2) return {tensor_shape[2], 1, 1, tensor_shape[3]};
  const int64_t batch =
      tensor_shape[1] % builder_result.c.batch == 0 ? builder_result.c.batch : tensor_shape[1];
  return {batch, tensor_shape[1] / batch, tensor_shape[2], tensor_shape[3]};
}

double get_mask_value(const BuilderResult& builder_result, const MaskFormat& mask_format,
                      const Shape& index) {
  const Shape shape = get_score_shape(builder_result, mask_format);
  const Array& values = builder_result.returned_masks[mask_format.index].values;
  int64_t offset = 0;
  for (int axis = 0; axis < 4; ++axis) offset = offset * shape[axis] + index[axis] % shape[axis];
  return Row{values.get_row(0, 0, 0).data, values.get_dtype(), offset + 1, 1}[offset];
}

std::string format_tensor_shape(const ReturnedMask& mask) {
  std::vector<std::string> sizes;
  for (int axis = 4 - mask.rank; axis < 4; ++axis)
    sizes.push_back(format_string("{}", mask.values.get_shape()[axis]));
  return "[" + join_strings(sizes, ",") + "]";
}

MaskFormat infer_axes(const BuilderResult& probe, size_t index, const Conventions& conventions) {
  const auto& [values, rank] = probe.returned_masks[index];
  MaskFormat mask_format{index};
  if (rank == 2) mask_format.is_batch_first = values.get_shape()[2] == kProbeBatch;
  if (rank == 3)
    mask_format.is_batch_first =
        !conventions.broadcasts_3d && values.get_shape()[1] % kProbeBatch == 0;
  mask_format.has_batch_on_head_axis = get_score_shape(probe, mask_format)[1] == kProbeBatch;
  return mask_format;
}

// Returns the formats of the tensors that apply to the probe's MaskRole, identified by their
// shapes.
std::vector<MaskFormat> select_formats_for_role(const BuilderResult& probe,
                                                const std::vector<MaskFormat>& all_formats) {
  if (probe.source_length == 0 || all_formats.size() == 1) return all_formats;
  const auto get_axis_size = [&](const MaskFormat& r, int axis) {
    return get_score_shape(probe, r)[axis];
  };
  const auto is_full_mask = [&](const MaskFormat& r) {
    return get_axis_size(r, 0) > 1 && get_axis_size(r, 2) > 1;
  };
  std::vector<MaskFormat> source_formats, target_formats;
  for (const MaskFormat& r : all_formats)
    (get_axis_size(r, 3) == probe.source_length ? source_formats : target_formats).push_back(r);

  const MaskRole role = get_mask_role(probe.c);
  // With three masks, one that is redundant with a full decoder mask is the cross-attention mask.
  if (role == MaskRole::kCross && all_formats.size() == 3 && target_formats.size() == 2) {
    if (is_full_mask(target_formats[0])) return {target_formats[1]};
    if (is_full_mask(target_formats[1])) return {target_formats[0]};
  }
  std::vector<MaskFormat> candidates = role == MaskRole::kDecoder ? target_formats : source_formats;
  if (role != MaskRole::kDecoder)
    std::erase_if(candidates, [&](const MaskFormat& r) {
      return get_axis_size(r, 2) > 1 && get_axis_size(r, 2) != probe.c.q_len;
    });
  const auto full_mask = std::ranges::find_if(candidates, is_full_mask);
  if (full_mask != candidates.end()) return {*full_mask};
  // Two source padding masks are, in order, the encoder mask and the cross-attention mask.
  if (candidates.size() == 2 && get_axis_size(candidates[0], 2) == 1 &&
      get_axis_size(candidates[1], 2) == 1)
    return {candidates[role == MaskRole::kCross ? 1 : 0]};
  return candidates;
}

Polarity infer_polarity(const BuilderResult& probe, const MaskFormat& mask_format) {
  double cell_counts[2] = {};
  double one_counts[2] = {};  // indexed by expected visibility: 0 is hidden, 1 is visible
  bool is_binary = true;
  for_each_row({kProbeBatch, 1, probe.c.q_len}, [&](int64_t b, int64_t, int64_t i) {
    for (int64_t j = 0; j < probe.c.kv_len && probe.is_checked_row(b, i); ++j) {
      const double value = get_mask_value(probe, mask_format, {b, 0, i, j});
      is_binary = is_binary && (value == 0 || value == 1);
      const int visibility = probe.mask.is_visible(b, 0, i, j) ? 1 : 0;
      cell_counts[visibility] += 1;
      one_counts[visibility] += value;
    }
  });
  const uint32_t dtype = probe.returned_masks[mask_format.index].values.get_dtype();
  const bool is_float = get_dtype_info(dtype).is_float;
  if (!is_binary || (is_float && one_counts[0] + one_counts[1] == 0)) return Polarity::kAdditive;
  // Even an incorrect mask correlates with one polarity of the expected mask. A constant mask is
  // interpreted as all visible.
  const double correlation = one_counts[1] * cell_counts[0] - one_counts[0] * cell_counts[1];
  return (correlation == 0 ? 2 * one_counts[1] > cell_counts[1] : correlation > 0)
             ? Polarity::kVisible
             : Polarity::kHidden;
}

std::string format_polarity(Polarity polarity, uint32_t dtype) {
  if (polarity == Polarity::kAdditive) return "added to the scores";
  return format_string("{} is {}", dtype == ATTNCHECK_BOOL ? "True" : "1",
                       polarity == Polarity::kVisible ? "visible" : "hidden");
}

std::string describe_mask_format(const BuilderResult& probe, const MaskFormat& mask_format) {
  const auto& [values, rank] = probe.returned_masks[mask_format.index];
  const Shape shape = get_score_shape(probe, mask_format);
  const char* names[] = {"batch", "heads", "queries", "keys"};
  if (mask_format.is_batch_first) names[4 - rank] = shape[1] > 1 ? "batch*heads" : "batch";
  std::vector<std::string> axes;
  for (int axis = 4 - rank; axis < 4; ++axis)
    axes.emplace_back(values.get_shape()[axis] == 1 ? "1" : names[axis]);
  const bool lacks_head_axis = rank == 3 && mask_format.is_batch_first && shape[1] == 1;
  return format_string(
      "{}[{}], {}{}",
      probe.returned_masks.size() > 1 ? format_string("mask {} ", mask_format.index + 1) : "",
      join_strings(axes, ","), format_polarity(mask_format.polarity, values.get_dtype()),
      lacks_head_axis ? ", before unsqueeze(1)" : "");
}

void require_polarity(const BuilderResult& probe, const MaskFormat& mask_format,
                      Polarity declared) {
  if (declared == Polarity::kAny || declared == mask_format.polarity) return;
  const uint32_t dtype = probe.returned_masks[mask_format.index].values.get_dtype();
  // A builder may return an additive causal mask together with boolean padding masks.
  const bool is_other_form = declared == Polarity::kAdditive
                                 ? dtype == ATTNCHECK_BOOL
                                 : mask_format.polarity == Polarity::kAdditive;
  if (is_other_form && probe.returned_masks.size() > 1) return;
  fail_property(FailureType::kPolarity,
                format_string("the mask reads as \"{}\", and is declared as \"{}\"",
                              format_polarity(mask_format.polarity, dtype),
                              format_polarity(declared, dtype)));
}

void require_broadcastable_shape(const BuilderResult& builder_result,
                                 const MaskFormat& mask_format) {
  const Case& c = builder_result.c;
  const Shape shape = get_score_shape(builder_result, mask_format);
  const std::string sizes =
      format_string("the mask is {}, and the scores are [{},heads,{},{}]",
                    format_tensor_shape(builder_result.returned_masks[mask_format.index]), c.batch,
                    c.q_len, c.kv_len);
  if (mask_format.has_batch_on_head_axis && shape[1] == c.batch && c.batch > 1 &&
      c.batch != kProbeBatch)
    fail_property(FailureType::kHeadAxis, sizes);
  const auto is_broadcastable = [&](int axis, int64_t size) {
    return shape[axis] == 1 || shape[axis] == size;
  };
  if (is_broadcastable(0, c.batch) && is_broadcastable(2, c.q_len) && is_broadcastable(3, c.kv_len))
    return;
  if (builder_result.returned_masks.size() == 1 && builder_result.source_length > 0 &&
      get_mask_role(c) != MaskRole::kCross)
    fail_property(FailureType::kOneMask, sizes);
  if (shape[3] != c.q_len || c.q_len == c.kv_len) fail_property(FailureType::kShape, sizes);
  fail_property(
      get_mask_role(c) == MaskRole::kCross ? FailureType::kTargetKeys : FailureType::kNoPast,
      sizes);
}

bool is_cell_visible(const BuilderResult& builder_result, const std::vector<MaskFormat>& formats,
                     const Shape& index) {
  return std::ranges::all_of(formats, [&](const MaskFormat& mask_format) {
    const double value = get_mask_value(builder_result, mask_format, index);
    if (mask_format.polarity == Polarity::kAdditive) return !is_fill(value);
    return (value != 0) == (mask_format.polarity == Polarity::kVisible);
  });
}

// Under a causal mask, right pads are visible only to pad queries, so this alone is not a failure.
bool has_unmasked_right_pads(const BuilderResult& probe, const std::vector<MaskFormat>& formats) {
  const int64_t last = probe.c.kv_len - 1;
  for (int64_t b = 0; probe.c.causal && b < kProbeBatch; ++b) {
    if (!probe.keys.is_real(b, last - 1))
      return is_cell_visible(probe, formats, {b, 0, last, last - 1});
  }
  return false;
}

}  // namespace

DecodedMask::DecodedMask(const Case& c, Backend& backend)
    : builder_result_(build_masks(c, backend)) {
  const BuilderResult probe = build_masks(make_probe_case(c, backend), backend);
  const auto list_ranks = [](const BuilderResult& builder_result) {
    std::vector<int> list(builder_result.returned_masks.size());
    std::ranges::transform(builder_result.returned_masks, list.begin(), &ReturnedMask::rank);
    return list;
  };
  if (list_ranks(probe) != list_ranks(builder_result_))
    fail_property(FailureType::kShape,
                  "the number of masks, or of their axes, changes with the batch");
  for (size_t index = 0; index < probe.returned_masks.size(); ++index)
    formats_.push_back(infer_axes(probe, index, backend.get_conventions()));
  formats_ = select_formats_for_role(probe, formats_);
  const char* role = std::array{"encoder", "decoder", "cross"}[static_cast<int>(get_mask_role(c))];
  if (formats_.empty())
    fail_property(FailureType::kShape, format_string("no mask has the shape of the {} mask", role));

  std::vector<std::string> descriptions;
  for (MaskFormat& mask_format : formats_) {
    mask_format.polarity = infer_polarity(probe, mask_format);
    descriptions.push_back(describe_mask_format(probe, mask_format));
  }
  backend.path = (probe.source_length > 0 ? format_string("{}: ", role) : "") +
                 join_strings(descriptions, " with ");
  if (has_unmasked_right_pads(probe, formats_))
    backend.path += "; pads are not masked, which is harmless only on the right";
  for (const MaskFormat& mask_format : formats_) {
    require_broadcastable_shape(builder_result_, mask_format);
    require_polarity(probe, mask_format, backend.get_conventions().polarity);
    head_count_ = std::max(head_count_, get_score_shape(builder_result_, mask_format)[1]);
  }
}

double DecodedMask::get_value(const MaskFormat& mask_format, const Shape& index) const {
  return get_mask_value(builder_result_, mask_format, index);
}

bool DecodedMask::is_visible(int64_t b, int64_t h, int64_t i, int64_t j) const {
  return is_cell_visible(builder_result_, formats_, {b, h, i, j});
}

}  // namespace attncheck
