// Fields that are computed from the stored fields, for use in constraints.
#include <algorithm>
#include <cmath>
#include <functional>

#include "base/strings.h"
#include "spec/dtype.h"
#include "spec/fields.h"
#include "spec/recipes.h"
#include "spec/tensor_table.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

template <class Get>
Field make_trait(const char* name, const char* description, const char* dependencies, Get) {
  const bool is_flag = std::is_same_v<std::invoke_result_t<Get, Case>, bool>;
  return {.name = name,
          .role = Role::kTrait,
          .description = description,
          .get_value = [](const Case& c) { return static_cast<double>(Get{}(c)); },
          .min = is_flag ? 0 : -HUGE_VAL,
          .max = is_flag ? 1 : HUGE_VAL,
          .dependencies = dependencies};
}

template <class Get>
Field make_argument(const std::string& name, const char* description, const char* dependencies,
                    Get get) {
  Field f = make_trait(("with_" + name).c_str(), description, dependencies, get);
  f.role = Role::kArgument;
  return f;
}

// Every well-formed case has this flag set.
Field make_required(Field f) {
  f.rules = f.name + "=1";
  return f;
}

Field set_member(std::string Field::* member, std::string constraint, Field f) {
  f.*member = std::move(constraint);
  return f;
}

// An argument that is passed where the stored field `field` has the value named `value_name`.
template <auto Member, auto Value>
Field make_value_argument(const char* name, const char* description, const char* field,
                          const char* value_name) {
  return set_member(
      &Field::definition, format_string("{}={}", field, value_name),
      make_argument(name, description, field, [](const Case& c) { return c.*Member == Value; }));
}

template <Format Value>
Field make_format_argument(const char* name, const char* description) {
  return set_member(&Field::definition, format_string("k_format={0}|v_format={0}", name),
                    make_argument(name, description, "k_format v_format", [](const Case& c) {
                      return c.k_format == Value || c.v_format == Value;
                    }));
}

bool has_layout_in_range(const Case& c, Layout first, Layout last) {
  return std::ranges::any_of(kLayoutFields, [&](Layout Case::* layout) {
    return c.*layout >= first && c.*layout <= last;
  });
}

// Packed and paged calls pass the key lengths through their own arguments.
bool passes_kv_lens(const Case& c) {
  return c.pad_right > 0 && !has_materialized_padding(c) && !c.packed && c.page_size == 0 &&
         !c.append;
}

bool has_required_mask_axes(const Case& c) {
  Case widened = c;
  expand_mask_shape(widened);
  return widened.mask_shape == c.mask_shape && widened.mask_rank == c.mask_rank;
}

bool has_compatible_dtypes(const Case& c) {
  const auto is_compatible = [&](Dtype other) {
    return (other == Dtype::kF64) == (c.dtype == Dtype::kF64);
  };
  return is_compatible(c.k_dtype) && is_compatible(c.v_dtype) && is_compatible(c.out_dtype) &&
         (c.mask_dtype != Dtype::kF64 || c.dtype == Dtype::kF64);
}

bool is_fill_sufficient(const Case& c) {
  if (!has_finite_fill(c)) return true;
  return -get_mask_fill(c) <= get_dtype_info(c.mask_dtype).largest &&
         4 * get_score_bound(c) < -get_mask_fill(c);
}

// Which axes and rank a fitting mask tensor has, for each rule that is materialized in it.
std::string make_mask_fits_invariant() {
  const std::string has_batch = "|batch=1|mask_shape<1hqk";
  const std::string has_queries = "|q_len=1|mask_shape=bhqk,bhq1,b1qk,b1q1,1hqk,1hq1,11qk,11q1";
  const std::string has_keys = "|mask_shape=bhqk,bh1k,b1qk,b11k,1hqk,1h1k,11qk,111k";
  std::string invariant =
      "mask_fits=0|mask_rank=4|mask_shape>=1hqk mask_fits=0|mask_rank>=3|mask_shape>=11qk "
      "mask_fits=0|mask_rank>=2|mask_shape>=111k";
  const auto add_clauses = [&](const char* fold, const char* inactive_rules,
                               std::initializer_list<std::string> axes) {
    for (const std::string& rule : split_string(inactive_rules)) {
      for (const std::string& axis : axes)
        invariant += format_string(" mask_fits=0|spelling=flags|{}|{}{}", fold, rule, axis);
    }
  };
  add_clauses("fold!=all", "causal=0 window_left<0 window_right<0 chunk=0",
              {has_queries, has_keys});
  add_clauses("fold!=all", "doc_len=0", {has_batch, has_queries, has_keys});
  add_clauses("fold=none", "pad_left=0 pad_right=0 holes=0", {has_batch, has_keys});
  add_clauses("fold=none", "q_pad_left=0 q_pad_right=0", {has_batch, has_queries});
  return invariant;
}

}  // namespace

std::vector<Field> make_derived_fields() {
  using C = const Case&;
  constexpr const char* kLayouts = "q_layout k_layout v_layout out_layout mask_layout spare";
  constexpr const char* kPositionFields =
      "align causal window_left window_right chunk alibi spelling fold";
  const auto add_definition = std::bind_front(set_member, &Field::definition);
  const auto add_invariant = std::bind_front(set_member, &Field::invariant);
  const auto add_rules = std::bind_front(set_member, &Field::rules);
  const std::string rules_as_flags = " spelling=flags|fold!=all";
  const std::string pads_as_flags = " spelling=flags|fold=none";
  const std::string position_as_flags =
      " alibi=1|causal=1|window_left>=0|window_right>=0|chunk>0 alibi=1|spelling=flags|fold!=all";
  // clang-format off
  return {
      add_invariant("kv_heads<=heads",
                    make_trait("kv_heads", "key heads", "heads group", [](C c) { return c.kv_heads(); })),
      add_invariant("real_keys<=kv_len real_keys<kv_len|pad_left=0 real_keys<kv_len|pad_right=0",
                    make_trait("real_keys", "the fewest keys between a sequence's pads", "kv_len pad_left pad_right",
            [](C c) { return c.kv_len - c.pad_left - c.pad_right; })),
      add_invariant("real_queries<=q_len real_queries<q_len|q_pad_left=0 real_queries<q_len|q_pad_right=0",
                    make_trait("real_queries", "the fewest queries between a sequence's pads", "q_len q_pad_left q_pad_right",
            [](C c) { return c.q_len - c.q_pad_left - c.q_pad_right; })),
      add_invariant("past<real_keys past<0|q_len<=real_keys past<=0|q_len<real_keys "
                    "past>0|q_len>=real_keys past<=0|q_len<kv_len "
                    "past<0|q_len<kv_len|pad_left=0 past<0|q_len<kv_len|pad_right=0",
                    make_trait("past", "the fewest real keys, less the queries", "q_len kv_len pad_left pad_right",
            [](C c) { return c.kv_len - c.pad_left - c.pad_right - c.q_len; })),
      add_definition("pad_right>0|pad_left>0|holes>0|q_pad_right>0|q_pad_left>0",
             make_trait("padded", "some key or query is a pad", "pad_right pad_left holes q_pad_right",
            [](C c) { return has_key_pads(c) || has_query_pads(c); })),
      add_definition("causal=1|window_left>=0|window_right>=0|chunk>0|alibi=1|doc_len>0",
             make_trait("positional", "something depends on where a query sits", "causal window_left window_right chunk alibi doc_len",
            [](C c) { return has_position_rule(c) || c.alibi || c.doc_len > 0; })),
      add_invariant("empty_rows=0|padded=1|dense!=none|window_left>=0|window_right>=0|chunk>0|doc_len>0|align=bottom_right|sparse=indices,blocks "
                    "empty_rows=1|q_pad_left=0 empty_rows=1|q_pad_right=0",
                    make_trait("empty_rows", "some query sees no key", "pad_right pad_left q_pad_right dense causal align window_left window_right chunk holes doc_len q_pad_left sparse",
            [](C c) { return has_empty_row(c); })),
      add_rules("quantized=0|dtype!=f64 quantized=0|backward=0 quantized=0|dropout=0",
                add_definition("k_format!=none|v_format!=none",
             make_trait("quantized", "K or V has a format", "k_format v_format", [](C c) { return is_quantized(c); }))),
      add_invariant(make_mask_fits_invariant(),
                    make_required(make_trait("mask_fits", "the mask tensor has every axis that its rules need", "mask_shape mask_rank",
            [](C c) { return has_required_mask_axes(c); }))),
      make_required(make_trait("dtypes_fit", "either all tensors are f64 or none is", "k_dtype v_dtype out_dtype mask_dtype dtype",
            [](C c) { return has_compatible_dtypes(c); })),
      make_required(make_trait("fill_hides", "a finite fill fits the mask's dtype and lies far below every score", "spelling scores scale",
            [](C c) { return is_fill_sufficient(c); })),

      add_definition("group>1",
             make_argument("groups", "grouped heads", "group", [](C c) { return c.group > 1; })),
      add_definition("v_dim!=head_dim",
             make_argument("v_dim", "a value size unlike the key size", "v_dim", [](C c) { return c.v_dim != c.head_dim; })),
      make_argument("scale", "any scale", "scale", [](C c) { return c.scale != 1 / std::sqrt(1.0 * c.head_dim); }),
      add_definition("k_dtype!=dtype|v_dtype!=dtype|out_dtype!=dtype",
             make_argument("mixed_dtypes", "K, V or the output in another dtype than Q", "k_dtype v_dtype out_dtype",
               [](C c) { return c.k_dtype != c.dtype || c.v_dtype != c.dtype || c.out_dtype != c.dtype; })),
      add_definition("causal=1" + rules_as_flags,
             make_argument("causal", "a causal flag", "causal spelling fold", [](C c) { return c.causal && !has_materialized_rules(c); })),
      add_definition("align=top_left" + position_as_flags,
             make_argument("top_left", "positions counted from the first slot", kPositionFields,
               [](C c) { return passes_position(c) && c.align == Align::kTopLeft; })),
      // Bottom-right alignment with right pads requires that the call passes the lengths.
      add_rules("with_bottom_right=0|spelling=flags|fold=none|pad_right=0 with_bottom_right=0|spelling=flags|fold=none|q_pad_right=0",
                add_definition("align=bottom_right" + position_as_flags,
             make_argument("bottom_right", "positions counted from the last slot", kPositionFields,
               [](C c) { return passes_position(c) && c.align == Align::kBottomRight; }))),
      add_definition("prefix>0" + rules_as_flags,
             make_argument("prefix", "a prefix length", "prefix spelling fold", [](C c) { return c.prefix > 0 && !has_materialized_rules(c); })),
      add_definition("window_left>=0|window_right>=0" + rules_as_flags,
             make_argument("window", "window sizes", "window_left window_right spelling fold", [](C c) { return has_window(c) && !has_materialized_rules(c); })),
      add_definition("chunk>0" + rules_as_flags,
             make_argument("chunk", "a local chunk size", "chunk spelling fold", [](C c) { return c.chunk > 0 && !has_materialized_rules(c); })),
      add_definition("pad_right>0 packed=0 page_size=0 append=0" + pads_as_flags,
             make_argument("kv_lens", "key lengths", "pad_right spelling fold packed page_size", [](C c) { return passes_kv_lens(c); })),
      add_definition("pad_left>0" + pads_as_flags,
             make_argument("kv_left_pads", "counts of left key pads", "pad_left spelling fold", [](C c) { return c.pad_left > 0 && !has_materialized_padding(c); })),
      add_definition("q_pad_right>0 packed=0" + pads_as_flags,
             make_argument("q_lens", "query lengths", "q_pad_right spelling fold packed", [](C c) { return c.q_pad_right > 0 && !has_materialized_padding(c) && !c.packed; })),
      add_definition("q_pad_left>0" + pads_as_flags,
             make_argument("q_left_pads", "counts of left query pads", "q_pad_left spelling fold", [](C c) { return c.q_pad_left > 0 && !has_materialized_padding(c); })),
      add_definition("holes>0" + pads_as_flags,
             make_argument("holes", "a pad flag for each key", "holes spelling fold", [](C c) { return c.holes > 0 && !has_materialized_padding(c); })),
      add_definition("doc_len>0" + rules_as_flags,
             make_argument("documents", "document ids", "doc_len spelling fold", [](C c) { return c.doc_len > 0 && !has_materialized_rules(c); })),
      add_definition("spelling=bool",
             make_argument("bool_mask", "a boolean mask", "spelling", [](C c) { return c.spelling == MaskEncoding::kBool; })),
      add_definition("spelling>bool",
             make_argument("additive_mask", "an additive mask", "spelling", [](C c) { return c.spelling > MaskEncoding::kBool; })),
      add_definition("mask_shape!=bhqk",
             make_argument("broadcast_mask", "a mask with broadcast axes", "mask_shape mask_rank", [](C c) { return c.mask_shape != 0; })),
      add_definition("mask_dtype!=dtype",
             make_argument("mask_dtype", "a mask in another dtype than Q", "mask_dtype", [](C c) { return c.mask_dtype != c.dtype; })),
      add_definition("softcap>0",
             make_argument("softcap", "a softcap", "softcap", [](C c) { return c.softcap > 0; })),
      add_definition("alibi=1",
             make_argument("alibi", "ALiBi slopes", "alibi", [](C c) { return c.alibi; })),
      add_definition("sinks=1",
             make_argument("sinks", "sink logits", "sinks", [](C c) { return c.sinks; })),
      add_definition("spare>0|q_layout!=bhld,transposed,stepped|k_layout!=bhld,transposed,stepped|v_layout!=bhld,transposed,stepped|out_layout!=bhld,transposed,stepped|mask_layout!=bhld,transposed,stepped",
             make_argument("strides", "any strides on the outer axes", kLayouts, [](C c) { return c.spare > 0 || has_layout_in_range(c, Layout::kBlhd, Layout::kFar); })),
      add_definition("q_layout>=transposed|k_layout>=transposed|v_layout>=transposed|out_layout>=transposed|mask_layout>=transposed",
             make_argument("inner_strides", "a last axis that is not contiguous", kLayouts, [](C c) { return has_layout_in_range(c, Layout::kTransposed, Layout::kStepped); })),
      add_definition("unaligned=1",
             make_argument("unaligned", "buffers aligned to one element only", "unaligned", [](C c) { return c.unaligned; })),
      add_definition("packed=1",
             make_argument("packed", "packed sequences", "packed", [](C c) { return c.packed; })),
      add_definition("page_size>0",
             make_argument("paged", "a paged cache", "page_size", [](C c) { return c.page_size > 0; })),
      add_definition("append=1",
             make_argument("append", "new keys to append to the cache", "append", [](C c) { return c.append; })),
      add_definition("lse=1",
             make_argument("lse", "log-sum-exp as an output", "lse", [](C c) { return c.lse; })),
      add_definition("weights=1",
             make_argument("weights", "weights as an output", "weights", [](C c) { return c.weights; })),
      add_definition("backward=1",
             make_argument("backward", "a backward pass", "backward", [](C c) { return c.backward; })),
      add_definition("grads!=qkv",
             make_argument("grad_subsets", "gradients for only some of Q, K and V", "grads", [](C c) { return c.grads != Gradients::kQkv; })),
      add_definition("dout_layout!=bhld",
             make_argument("dout_strides", "any strides for the output's gradient", "dout_layout", [](C c) { return c.dout_layout != Layout::kBhld; })),
      add_definition("dmask=1",
             make_argument("dmask", "the gradient of an additive mask", "dmask", [](C c) { return c.dmask; })),
      add_definition("dsinks=1",
             make_argument("dsinks", "the gradient of the sinks", "dsinks", [](C c) { return c.dsinks; })),
      add_definition("dlse=1",
             make_argument("dlse", "a gradient for the log-sum-exp", "dlse", [](C c) { return c.dlse; })),
      add_definition("dropout>0",
             make_argument("dropout", "a dropout probability and seed", "dropout", [](C c) { return c.dropout > 0; })),
      make_format_argument<Format::kE4m3>("e4m3", "K or V quantized as e4m3"),
      make_format_argument<Format::kE5m2>("e5m2", "K or V quantized as e5m2"),
      make_format_argument<Format::kInt8>("int8", "K or V quantized as int8"),
      make_format_argument<Format::kMxfp8>("mxfp8", "K or V quantized as mxfp8"),
      make_format_argument<Format::kQ8>("q8_0", "K or V quantized as q8_0"),
      make_format_argument<Format::kQ4>("q4_0", "K or V quantized as q4_0"),
      add_definition("v_format!=k_format",
             make_argument("mixed_formats", "K and V in different formats", "v_format k_format", [](C c) { return c.v_format != c.k_format; })),
      add_definition("q_format!=none",
             make_argument("fp8_q", "Q in the fp8 format of K and V", "q_format", [](C c) { return c.q_format != Format::kNone; })),
      make_value_argument<&Case::descale, Descale::kTensor>("tensor_descale", "a descale for each tensor", "descale", "tensor"),
      make_value_argument<&Case::descale, Descale::kHead>("head_descale", "a descale for each sequence and key head", "descale", "head"),
      make_value_argument<&Case::descale, Descale::kToken>("token_descale", "a descale for each slot and key head", "descale", "token"),
      make_value_argument<&Case::latent, Latent::kVInK>("v_in_k", "V as the first columns of K", "latent", "v_in_k"),
      make_value_argument<&Case::latent, Latent::kQv>("qv", "a second query that multiplies V", "latent", "qv"),
      make_value_argument<&Case::sparse, Sparse::kIndices>("indices", "a list of keys for each query", "sparse", "indices"),
      make_value_argument<&Case::large_indices, true>("large_indices", "ignored indices past the last slot", "large_indices", "1"),
      make_value_argument<&Case::sparse, Sparse::kBlocks>("block_mask", "a mask of blocks", "sparse", "blocks"),
      make_value_argument<&Case::sparse, Sparse::kTree>("tree_mask", "a mask among draft tokens", "sparse", "tree"),
      make_value_argument<&Case::rotary, Rotary::kInterleaved>("rotary_interleaved", "rotary embeddings of adjacent columns", "rotary", "interleaved"),
      make_value_argument<&Case::rotary, Rotary::kHalf>("rotary_half", "rotary embeddings of two halves", "rotary", "half"),
      make_value_argument<&Case::cache_batch_idx, true>("cache_batch_idx", "an index into the cache for each sequence", "cache_batch_idx", "1"),
      add_definition("threads>1",
             make_argument("threads", "a thread count", "threads", [](C c) { return c.threads > 1; })),
      add_definition("num_splits>0",
             make_argument("num_splits", "a number of key splits", "num_splits", [](C c) { return c.num_splits > 0; })),
      add_definition("tuning>0",
             make_argument("tuning", "other tuning arguments", "tuning", [](C c) { return c.tuning > 0; })),
  };
  // clang-format on
}

}  // namespace attncheck
