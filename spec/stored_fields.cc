// The stored fields of a Case: their ranges, descriptions and sampling distributions.
#include <cmath>
#include <type_traits>

#include "base/strings.h"
#include "spec/dtype.h"
#include "spec/fields.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

using Sample = double (*)(const Case&, Rng&);

constexpr double kMaxLength = 1 << 24;
constexpr const char* kLayouts = "bhld blhd lbhd padded fused expanded far transposed stepped";
constexpr const char* kFormats = "none e4m3 e5m2 int8 mxfp8 q8_0 q4_0";
constexpr const char* kMaskShapes =
    "bhqk bhq1 bh1k bh11 b1qk b1q1 b11k b111 1hqk 1hq1 1h1k 1h11 11qk 11q1 111k 1111";

template <auto Member>
Field make_number_field(const char* name, const char* description, double min, double max,
                        double probability, Sample sample = nullptr) {
  using Type = std::remove_reference_t<decltype(Case{}.*Member)>;
  return {.name = name,
          .description = description,
          .get_value = [](const Case& c) { return static_cast<double>(c.*Member); },
          .min = min,
          .max = max,
          .integral = !std::is_floating_point_v<Type>,
          .store_value =
              [](Case& c, double value) {
                using Intermediate =
                    std::conditional_t<std::is_floating_point_v<Type>, double, int64_t>;
                c.*Member = static_cast<Type>(static_cast<Intermediate>(value));
              },
          .sample_value = sample,
          .probability = probability};
}

template <auto Member>
Field make_flag_field(const char* name, const char* description, double probability) {
  return make_number_field<Member>(name, description, 0, 1, probability);
}

template <auto Member>
Field make_enum_field(const char* name, const char* description, std::string_view values,
                      double probability, Sample sample = nullptr) {
  std::vector<std::string> names = split_string(values);
  Field f = make_number_field<Member>(name, description, 0, static_cast<double>(names.size() - 1),
                                      probability, sample);
  f.value_names = std::move(names);
  return f;
}

Field set_role(Role role, Field f) {
  f.role = role;
  return f;
}

Field set_hides_keys(Field f) {
  f.hides_keys = true;
  return f;
}

Field set_precondition(const char* constraint, Field f) {
  f.precondition = constraint;
  return f;
}

Field set_correlated_constraint(const char* constraint, Field f) {
  f.correlated_constraint = constraint;
  return f;
}

Field add_rules(const char* rules, Field f) {
  f.rules = rules;
  return f;
}

Field set_computed_default(double (*compute_default)(const Case&),
                           std::string non_default_constraint, Field f) {
  f.non_default_constraint = std::move(non_default_constraint);
  f.compute_default = compute_default;
  return f;
}

template <auto Member>
double get_member_value(const Case& c) {
  return static_cast<double>(c.*Member);
}

template <int... Choices>
double sample_choice(const Case&, Rng& rng) {
  return rng.sample_choice({Choices...});
}

template <int High>
double sample_up_to(const Case&, Rng& rng) {
  return sample_length(1, rng.sample_log_uniform(High) + 1, rng);
}

// Samples from [1, c.*Length], biased toward both ends and toward tile boundaries.
template <auto Length>
double sample_sublength(const Case& c, Rng& rng) {
  const int64_t length = c.*Length;
  switch (rng.sample_integer(0, 4)) {
    case 0:
      return rng.sample_log_uniform(length);
    case 1:
      return length + 1 - rng.sample_log_uniform(length);
    case 2:
      return sample_length(1, length, rng);
    case 3:
      return length - sample_length(1, length - 1, rng);
    default:
      return sample_length(1, rng.sample_log_uniform(length), rng);
  }
}

// In self-attention, queries and keys have the same pads.
template <auto KeyPads>
double sample_query_pads(const Case& c, Rng& rng) {
  const bool same = c.*KeyPads > 0 && c.*KeyPads <= c.q_len && rng.sample_bernoulli(0.5);
  return same ? c.*KeyPads : sample_sublength<&Case::q_len>(c, rng);
}

double sample_window(const Case& c, Rng& rng) {
  return rng.sample_bernoulli(0.15)
             ? 0
             : sample_sublength<&Case::kv_len>(c, rng) - rng.sample_integer(0, 1);
}

double sample_head_size(const Case&, Rng& rng) {
  if (rng.sample_bernoulli(0.3)) return sample_up_to<16>({}, rng);
  if (rng.sample_bernoulli(0.25)) return sample_up_to<576>({}, rng);
  if (rng.sample_bernoulli(0.02)) return rng.sample_choice({288, 320, 384, 640, 768, 1024});
  return rng.sample_choice(
      {8, 16, 24, 32, 40, 48, 64, 64, 72, 80, 96, 112, 128, 128, 160, 192, 256, 512, 576});
}

double sample_scale(const Case&, Rng& rng) {
  return rng.sample_choice({1.0, 1.0, 0.5, 0.3, 0.125, 0.01, 2.0, 7.0, 0.0, -1.0, -0.2});
}

double sample_softcap(const Case&, Rng& rng) {
  return rng.sample_choice(
      {0.5, 0.5, 1.0, 1.0, 2.0, 2.0, 5.0, 5.0, 10.0, 20.0, 30.0, 30.0, 50.0, 100.0});
}

double sample_dropout(const Case&, Rng& rng) {
  return rng.sample_choice({0.05, 0.1, 0.1, 0.17, 0.25, 0.3, 0.5, 0.7, 0.9});
}

// Multi-query and latent attention models have groups of up to 128.
double sample_group(const Case&, Rng& rng) {
  if (rng.sample_bernoulli(0.05)) return sample_length(9, 128, rng);
  if (rng.sample_bernoulli(0.1)) return rng.sample_choice({12, 24, 32, 48, 64, 71, 96, 128});
  return rng.sample_choice({2, 2, 2, 3, 4, 4, 5, 6, 7, 8, 16});
}

double sample_page_size(const Case&, Rng& rng) {
  if (rng.sample_bernoulli(0.12)) return rng.sample_choice({512, 544, 1024, 2048});
  return rng.sample_choice({1, 2, 3, 4, 5, 8, 16, 16, 24, 32, 48, 64, 128, 256});
}

double sample_top_k(const Case& c, Rng& rng) {
  if (rng.sample_bernoulli(0.3))
    return rng.sample_choice({16, 32, 64, 64, 128, 128, 256, 512, 2048});
  return sample_sublength<&Case::kv_len>(c, rng) + rng.sample_choice({0, 0, 1, 3});
}

template <auto Length>
double sample_block_size(const Case& c, Rng& rng) {
  if (rng.sample_bernoulli(0.3)) return sample_sublength<Length>(c, rng);
  return std::bit_floor<uint64_t>(rng.sample_log_uniform(std::min<int64_t>(2 * c.*Length, 256)));
}

double sample_rotary_dim(const Case& c, Rng& rng) {
  const int64_t pair_count = std::max<int64_t>(1, c.head_dim / 2);
  if (rng.sample_bernoulli(0.4)) return 2 * pair_count;
  if (pair_count >= 8 && rng.sample_bernoulli(0.6))
    return 16 * rng.sample_integer(1, pair_count / 8);
  return 2 * rng.sample_integer(1, pair_count);
}

// Most backends use only the first few indices.
double sample_tuning(const Case&, Rng& rng) { return rng.sample_log_uniform(255); }

// Biased toward shapes that models use. Never broadcasts an axis along which the rules vary.
double sample_mask_shape(const Case& c, Rng& rng) {
  const int64_t common_shape = rng.sample_choice<int64_t>(
      {kMaskHeads, kMaskBatch, kMaskBatch | kMaskHeads, kMaskHeads | kMaskQueries});
  return (rng.sample_bernoulli(0.5) ? common_shape : rng.sample_integer(1, 15)) &
         ~get_varying_mask_axes(c);
}

double sample_mask_rank(const Case& c, Rng& rng) {
  Case lowest = c;
  lowest.mask_rank = 1;
  expand_mask_shape(lowest);
  return rng.sample_bernoulli(0.7) ? lowest.mask_rank : rng.sample_integer(lowest.mask_rank, 3);
}

double compute_default_scale(const Case& c) {
  return 1 / std::sqrt(static_cast<double>(c.head_dim));
}

}  // namespace

std::vector<Field> make_stored_fields() {
  using C = Case;
  const auto set_size_role = [](Field f) { return set_role(Role::kSize, std::move(f)); };
  const auto default_to_q_dtype = [](Field f) {
    std::string non_default_constraint = f.name + "!=dtype";
    return set_computed_default(get_member_value<&C::dtype>, std::move(non_default_constraint),
                                std::move(f));
  };
  const auto require_mask_tensor = [](Field f) {
    return set_precondition("spelling!=flags", std::move(f));
  };
  const auto require_backward = [](Field f) {
    return set_precondition("backward=1", std::move(f));
  };
  std::string dtypes;
  for (const DtypeInfo& dtype : kFloatDtypes) dtypes += format_string("{} ", dtype.name);
  const Sample sample_key_count = sample_sublength<&C::kv_len>;
  // Sparse memory is slow to map, so `far` is the rarest.
  const Sample layout = sample_choice<1, 1, 1, 2, 2, 3, 3, 4, 4, 5, 5, 6, 7, 7, 8, 8>;
  const Sample format = sample_choice<1, 1, 1, 1, 2, 2, 3, 3, 4, 5, 6>;
  const Sample no_f64 = sample_choice<0, 2, 3>;
  // clang-format off
  return {
      set_size_role(make_number_field<&C::batch>("batch", "sequences", 1, kMaxLength, 0, sample_up_to<8>)),
      set_size_role(make_number_field<&C::heads>("heads", "query heads", 1, kMaxLength, 0, sample_up_to<16>)),
      set_size_role(make_number_field<&C::q_len>("q_len", "query slots", 1, kMaxLength, 0, sample_up_to<256>)),
      set_size_role(make_number_field<&C::kv_len>("kv_len", "key slots", 1, kMaxLength, 0, sample_up_to<1024>)),
      set_size_role(make_number_field<&C::head_dim>("head_dim", "size of a query or key", 1, 4096, 0, sample_head_size)),
      add_rules("heads%group=0",
                set_correlated_constraint("kv_heads>1", make_number_field<&C::group>("group", "{} query heads to a key head", 1, kMaxLength, 0.3, sample_group))),
      set_computed_default(get_member_value<&C::head_dim>, "v_dim!=head_dim", make_number_field<&C::v_dim>("v_dim", "values of size {}", 1, 4096, 0.2, sample_head_size)),
      set_computed_default(compute_default_scale, "with_scale=1", make_number_field<&C::scale>("scale", "scale {}", -1e4, 1e4, 0.2, sample_scale)),

      make_enum_field<&C::dtype>("dtype", "Q in {}", dtypes, 0.7, sample_choice<1, 2, 2, 2, 3, 3, 3>),
      default_to_q_dtype(make_enum_field<&C::k_dtype>("k_dtype", "K in {}", dtypes, 0.08, no_f64)),
      default_to_q_dtype(make_enum_field<&C::v_dtype>("v_dtype", "V in {}", dtypes, 0.08, no_f64)),
      default_to_q_dtype(make_enum_field<&C::out_dtype>("out_dtype", "output in {}", dtypes, 0.06, no_f64)),
      set_precondition("spelling>bool", default_to_q_dtype(make_enum_field<&C::mask_dtype>("mask_dtype", "mask in {}", dtypes, 0.25, sample_choice<0, 0, 2, 3>))),

      make_flag_field<&C::causal>("causal", "causal", 0.4),
      add_rules("align=top_left|positional=1",
                set_precondition("positional=1", make_enum_field<&C::align>("align", "aligned {}", "top_left bottom_right", 0.65))),
      add_rules("prefix=0|causal=1",
                make_number_field<&C::prefix>("prefix", "a prefix of {}", 0, kMaxLength, 0.07, sample_key_count)),
      set_hides_keys(make_number_field<&C::window_left>("window_left", "a window of {} to the left", -1, 0x7fffffff, 0.2, sample_window)),
      set_hides_keys(make_number_field<&C::window_right>("window_right", "a window of {} to the right", -1, 0x7fffffff, 0.1, sample_window)),
      set_hides_keys(make_number_field<&C::chunk>("chunk", "local chunks of {}", 0, kMaxLength, 0.08, sample_key_count)),
      add_rules("pad_right<=kv_len",
                set_correlated_constraint("batch>1", make_number_field<&C::pad_right>("pad_right", "key pads on the right: {}", 0, kMaxLength, 0.3, sample_key_count))),
      add_rules("pad_left<=kv_len",
                set_hides_keys(make_number_field<&C::pad_left>("pad_left", "key pads on the left: {}", 0, kMaxLength, 0.15, sample_key_count))),
      add_rules("q_pad_right<=q_len",
                make_number_field<&C::q_pad_right>("q_pad_right", "query pads on the right: {}", 0, kMaxLength, 0.13, sample_query_pads<&C::pad_right>)),
      add_rules("q_pad_left<=q_len",
                set_hides_keys(make_number_field<&C::q_pad_left>("q_pad_left", "query pads on the left: {}", 0, kMaxLength, 0.06, sample_query_pads<&C::pad_left>))),
      set_hides_keys(make_number_field<&C::holes>("holes", "{}% of keys are pads", 0, 100, 0.07, sample_choice<2, 10, 30, 50, 90>)),
      set_hides_keys(make_number_field<&C::doc_len>("doc_len", "documents of about {} keys", 0, kMaxLength, 0.07, sample_key_count)),
      // Only a mask tensor can express these two.
      add_rules("dense=none|spelling!=flags",
                make_enum_field<&C::dense>("dense", "a dense mask ({})", "none random sparse rows blocks late mostly tree", 0.27, sample_choice<1, 1, 1, 1, 2, 2, 3, 3, 4, 4, 4, 4, 5, 5, 6, 6, 7>)),
      add_rules("bias=none|spelling!=flags,bool",
                make_enum_field<&C::bias>("bias", "a {} bias", "none normal large shifted", 0.13, sample_choice<1, 1, 2, 3>)),
      make_number_field<&C::softcap>("softcap", "softcap {}", 0, 1e4, 0.12, sample_softcap),
      make_flag_field<&C::alibi>("alibi", "ALiBi", 0.11),
      make_flag_field<&C::sinks>("sinks", "sinks", 0.11),

      add_rules("fold=all|spelling!=flags mask_shape=bhqk|spelling!=flags mask_layout=bhld|spelling!=flags mask_dtype=dtype|spelling!=flags,bool",
                make_enum_field<&C::spelling>("spelling", "mask spelled as {}", "flags bool additive fill lowest", 0.2, sample_choice<1, 1, 1, 2, 2, 2, 3, 4>)),
      add_rules("fold!=padding|prefix=0 fold!=padding|chunk=0",
                require_mask_tensor(make_enum_field<&C::fold>("fold", "rules in the mask tensor: {}", "all padding none", 0.4))),
      require_mask_tensor(make_enum_field<&C::mask_shape>("mask_shape", "mask shape {}", kMaskShapes, 0.6, sample_mask_shape)),
      set_correlated_constraint("dense!=none batch=heads", set_precondition("mask_shape>=1hqk", make_number_field<&C::mask_rank>("mask_rank", "mask of rank {}", 1, 4, 0.6, sample_mask_rank))),

      make_enum_field<&C::scores>("scores", "{} scores", "normal flat gentle peaked dominant needle rising falling low high very_low very_high", 0.45),
      make_enum_field<&C::values>("values", "{} values", "normal positive large tiny", 0.25, sample_choice<1, 1, 2, 3>),
      make_enum_field<&C::poison>("poison", "{} poison", "moderate large", 0.6),
      add_rules("shared!=batch|batch>1 shared!=heads|kv_heads>1",
                make_enum_field<&C::shared>("shared", "values repeat along the {}", "none batch heads", 0.07)),
      add_rules("repeats=kv|shared!=none repeats=kv|page_size=0",
                set_precondition("shared!=none", make_enum_field<&C::repeats>("repeats", "only in {}", "kv q k v", 0.5))),
      // A property's `call_mode` decides it. The mask must not vary with the head, and codes need a sign bit.
      add_rules("symmetric=0|shared=none symmetric=0|weights=0 symmetric=0|dropout=0 symmetric=0|dmask=0 symmetric=0|dsinks=0 "
                "symmetric=0|sparse=none symmetric=0|rotary=none symmetric=0|k_format<int8 symmetric=0|v_format<int8 "
                "symmetric=0|dense=none|mask_shape=b1qk,b11k,11qk,111k symmetric=0|bias=none|mask_shape=b1qk,b11k,11qk,111k",
                make_flag_field<&C::symmetric>("symmetric", "heads derived by symmetry", 0)),

      add_rules("q_layout!=expanded|repeats=q",
                make_enum_field<&C::q_layout>("q_layout", "Q laid out {}", kLayouts, 0.2, layout)),
      add_rules("k_layout!=expanded|shared!=none k_layout!=expanded|repeats=kv,k",
                make_enum_field<&C::k_layout>("k_layout", "K laid out {}", kLayouts, 0.2, layout)),
      add_rules("v_layout!=expanded|shared!=none v_layout!=expanded|repeats=kv,v",
                make_enum_field<&C::v_layout>("v_layout", "V laid out {}", kLayouts, 0.2, layout)),
      add_rules("out_layout!=expanded",
                make_enum_field<&C::out_layout>("out_layout", "output laid out {}", kLayouts, 0.15, layout)),
      add_rules("mask_layout!=expanded|mask_shape!=bhqk",
                require_mask_tensor(make_enum_field<&C::mask_layout>("mask_layout", "mask laid out {}", kLayouts, 0.3, layout))),
      make_flag_field<&C::unaligned>("unaligned", "unaligned buffers", 0.1),
      make_number_field<&C::spare>("spare", "spare slots after K and V: {}", 0, kMaxLength, 0.08, sample_up_to<64>),
      // Packed, paged and appending calls have flags and lengths only.
      add_rules("packed=0|spelling=flags packed=0|pad_left=0 packed=0|q_pad_left=0 packed=0|holes=0 packed=0|doc_len=0 packed=0|weights=0 packed=0|append=0",
                set_correlated_constraint("batch>1 pad_right>0 q_pad_right>0", make_flag_field<&C::packed>("packed", "packed sequences", 0.12))),
      add_rules("page_size=0|spelling=flags page_size=0|holes=0 page_size=0|doc_len=0 page_size=0|weights=0 page_size=0|spare=0",
                set_correlated_constraint("pad_right>0", make_number_field<&C::page_size>("page_size", "pages of {}", 0, 1 << 16, 0.15, sample_page_size))),
      add_rules("append=0|spelling=flags append=0|past>=0 append=0|q_pad_right=0 append=0|q_pad_left=0 append=0|shared=none",
                set_correlated_constraint("batch>1 pad_right>0", make_flag_field<&C::append>("append", "the backend appends", 0.1))),
      make_flag_field<&C::lse>("lse", "log-sum-exp returned", 0.22),
      // The expected weights cost kv_len columns of V.
      add_rules("weights=0|kv_len<=1100",
                make_flag_field<&C::weights>("weights", "weights returned", 0.11)),

      // A property's `call_mode` decides `backward` and `dropout`, so neither is sampled.
      add_rules("backward=0|page_size=0 backward=0|append=0 backward=0|weights=0",
                make_flag_field<&C::backward>("backward", "with the backward pass", 0)),
      add_rules("grads=qkv|backward=1 grads!=none|dmask=1|dsinks=1",
                require_backward(make_enum_field<&C::grads>("grads", "gradients for {}", "qkv q k v qk qv kv none", 0.25))),
      add_rules("dmask=0|backward=1 dmask=0|spelling>bool dmask=0|mask_layout!=expanded",
                set_precondition("backward=1 spelling>bool", make_flag_field<&C::dmask>("dmask", "the mask's gradient", 0.6))),
      add_rules("dsinks=0|backward=1 dsinks=0|sinks=1",
                set_precondition("backward=1 sinks=1", make_flag_field<&C::dsinks>("dsinks", "the sinks' gradient", 0.8))),
      add_rules("dlse=0|backward=1 dlse=0|lse=1",
                set_precondition("backward=1 lse=1", make_flag_field<&C::dlse>("dlse", "a gradient for the log-sum-exp", 0.6))),
      add_rules("dout=dense|backward=1",
                require_backward(make_enum_field<&C::dout>("dout", "{} dout", "dense sparse rows repeated constant", 0.4, sample_choice<1, 1, 2, 2, 2, 3, 4>))),
      add_rules("dout_layout=bhld|backward=1 dout_layout!=expanded|dout=repeated,constant",
                require_backward(make_enum_field<&C::dout_layout>("dout_layout", "dout laid out {}", kLayouts, 0.4, layout))),
      add_rules("dropout=0|weights=0",
                make_number_field<&C::dropout>("dropout", "dropout {}", 0, 0.95, 0, sample_dropout)),

      add_rules("k_format=none|k_dtype=dtype k_format<mxfp8|head_dim%32=0 k_format<mxfp8|append=0 k_format!=int8|descale!=none",
                make_enum_field<&C::k_format>("k_format", "K quantized as {}", kFormats, 0.4, format)),
      add_rules("v_format=none|v_dtype=dtype v_format<mxfp8|v_dim%32=0 v_format<mxfp8|append=0 v_format!=int8|descale!=none v_format=none|values=normal,positive",
                set_computed_default(get_member_value<&C::k_format>, "v_format!=k_format", make_enum_field<&C::v_format>("v_format", "V's format {}", kFormats, 0.08, sample_choice<0, 0, 0, 1, 2, 3, 4, 5, 6>))),
      add_rules("q_format=none|q_format=k_format q_format=none|v_format=k_format q_format=none|descale!=token",
                set_precondition("k_format=e4m3,e5m2", make_enum_field<&C::q_format>("q_format", "Q quantized as {}", "none e4m3 e5m2", 0.4, [](const C& c, Rng&) { return c.k_format == Format::kE5m2 ? 2.0 : 1.0; }))),
      add_rules("descale=none|k_format=e4m3,e5m2,int8|v_format=e4m3,e5m2,int8 descale!=token|append=0",
                set_precondition("quantized=1", make_enum_field<&C::descale>("descale", "a descale for each {}", "none tensor head token", 0.9))),
      add_rules("descale_values=powers_of_two|descale!=none|k_format>=q8_0|v_format>=q8_0",
                set_precondition("quantized=1", make_enum_field<&C::descale_values>("descale_values", "{} descales", "powers_of_two any", 0.4))),
      add_rules("codes=wide|quantized=1 codes!=all|v_format!=none codes!=all|latent=none codes!=all|values=normal",
                set_precondition("quantized=1", make_enum_field<&C::codes>("codes", "{} codes", "wide small all", 0.4))),
      add_rules("latent=none|values=normal,positive latent=none|backward=0 latent=none|dropout=0 "
                "latent!=v_in_k|v_dim<=head_dim latent!=v_in_k|v_dim<head_dim|scores<dominant latent!=v_in_k|v_dtype=k_dtype "
                "latent!=v_in_k|v_format=k_format latent!=v_in_k|k_format<mxfp8 latent!=v_in_k|append=0 "
                // V shares the descale of K, which must stay within kMaxValueDescale.
                "latent!=v_in_k|codes=wide|scores<peaked latent!=v_in_k|quantized=0|scores<very_low",
                set_correlated_constraint("v_dim!=head_dim group>1", make_enum_field<&C::latent>("latent", "latent attention ({})", "none v_in_k qv", 0.2))),
      add_rules("sparse=none|spelling=flags sparse=none|holes=0 sparse=none|doc_len=0 "
                "sparse!=tree|q_len>1 sparse!=tree|past>=0 sparse!=tree|q_pad_left=0 sparse!=tree|positional=0|align=bottom_right "
                "sparse!=tree|window_left<0 sparse!=tree|window_right<0 sparse!=tree|chunk=0 sparse!=tree|alibi=0 sparse!=tree|prefix=0",
                make_enum_field<&C::sparse>("sparse", "sparse attention ({})", "none indices blocks tree", 0.3, sample_choice<1, 1, 2, 3>)),
      add_rules("top_k=0|sparse=indices top_k>0|sparse!=indices",
                set_precondition("sparse=indices", make_number_field<&C::top_k>("top_k", "lists of {}", 0, 1 << 16, 1, sample_top_k))),
      add_rules("index_order=sorted|sparse=indices",
                set_precondition("sparse=indices", make_enum_field<&C::index_order>("index_order", "index order {}", "sorted shuffled invalid_first", 0.7))),
      add_rules("large_indices=0|sparse=indices",
                set_precondition("sparse=indices", make_flag_field<&C::large_indices>("large_indices", "indices past the last slot", 0.4))),
      add_rules("q_block=0|sparse=blocks q_block>0|sparse!=blocks",
                set_precondition("sparse=blocks", make_number_field<&C::q_block>("q_block", "query blocks of {}", 0, 1 << 16, 1, sample_block_size<&C::q_len>))),
      add_rules("kv_block=0|sparse=blocks kv_block>0|sparse!=blocks",
                set_precondition("sparse=blocks", make_number_field<&C::kv_block>("kv_block", "key blocks of {}", 0, 1 << 16, 1, sample_block_size<&C::kv_len>))),
      // Libraries treat a window that covers every key as none, which moves the queries' rotary rows.
      add_rules("rotary=none|append=1 rotary=none|quantized=0 rotary=none|latent!=v_in_k rotary=none|sparse!=tree rotary=none|dropout=0 "
                "rotary=none|positional=0|align=bottom_right rotary=none|causal=1|chunk=0 rotary=none|causal=1|window_left<past "
                "rotary=none|causal=1|window_right<0|window_left>=0",
                make_enum_field<&C::rotary>("rotary", "{} rotary embeddings", "none interleaved half", 0.15)),
      add_rules("rotary_dim=0|rotary!=none rotary_dim>0|rotary=none rotary_dim%2=0 rotary_dim<=head_dim",
                set_precondition("rotary!=none", make_number_field<&C::rotary_dim>("rotary_dim", "{} rotated columns", 0, 4096, 1, sample_rotary_dim))),
      add_rules("cache_batch_idx=0|packed=0 cache_batch_idx=0|page_size=0 cache_batch_idx=0|backward=0",
                set_correlated_constraint("batch>1", make_flag_field<&C::cache_batch_idx>("cache_batch_idx", "an index into the cache for each sequence", 0.12))),

      make_number_field<&C::steps>("steps", "decoded in {} calls", 1, 64, 0.8, sample_choice<2, 2, 3, 3, 4, 6, 8>),
      make_flag_field<&C::rollback>("rollback", "a rejected draft rolled back", 0.3),
      make_flag_field<&C::reorder>("reorder", "the batch reordered between calls", 0.3),

      make_number_field<&C::threads>("threads", "{} threads", 1, 256, 0.2, sample_choice<2, 2, 3, 4>),
      make_number_field<&C::num_splits>("num_splits", "keys split in {}", 0, 128, 0.3, sample_choice<1, 2, 2, 3, 4, 5, 7, 8, 16, 32, 64, 128>),
      make_number_field<&C::tuning>("tuning", "tuning arguments number {}", 0, 255, 0.3, sample_tuning),
      make_number_field<&C::variant>("variant", "kernel variant {}", 0, 15, 0),
      set_role(Role::kSeed, make_number_field<&C::seed>("seed", "chooses the data", 0, 0xffffffff, 0, [](const C&, Rng& rng) -> double { return rng.sample_integer(0, 9999); })),
  };
  // clang-format on
}

}  // namespace attncheck
