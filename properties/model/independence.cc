// Checks that a model's outputs are independent of pads, later tokens, other sequences and earlier
// calls.
#include <algorithm>

#include "base/strings.h"
#include "properties/model/model_comparator.h"
#include "properties/model/model_property.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

// Returns whether any token was changed.
template <class Predicate>
bool change_selected_tokens(const Model& model, TokenBatch& tokens, Predicate is_selected) {
  bool has_changed = false;
  for_each_row({1, tokens.batch_size, tokens.length}, [&](int64_t, int64_t b, int64_t i) {
    if (!is_selected(b, i)) return;
    model.change_token(tokens, b, i);
    has_changed = true;
  });
  return has_changed;
}

int64_t find_most_padded_sequence(const ModelInputs& inputs) {
  int64_t most_padded_index = 0;
  const auto count_real_tokens = [&](int64_t b) {
    return inputs.tokens.get_real_span(b).size() + inputs.source.get_real_span(b).size();
  };
  for (int64_t b = 1; b < inputs.tokens.batch_size; ++b)
    most_padded_index =
        count_real_tokens(b) < count_real_tokens(most_padded_index) ? b : most_padded_index;
  return most_padded_index;
}

Verdict check_no_pad(const Case& c, Backend& backend) {
  Model model(c, backend);
  ModelComparator comparator(model);
  const ModelOutputs padded = model.run_forward(model.inputs);
  // A model that identifies pads by id would treat a changed pad as a real token.
  for (TokenBatch ModelInputs::* member : {&ModelInputs::tokens, &ModelInputs::source}) {
    ModelInputs changed = model.inputs;
    const auto is_pad = [&](int64_t b, int64_t i) { return !(changed.*member).is_real(b, i); };
    if (!model.has_feature("pad_mask") || !change_selected_tokens(model, changed.*member, is_pad))
      continue;
    const ModelOutputs after = model.run_forward(changed);
    for (int64_t b = 0; b < c.batch; ++b) {
      comparator.require_unchanged(padded, after, b, padded.positions,
                                   member == &ModelInputs::source
                                       ? "with the ids of the source's pads"
                                       : "with the ids of pads");
    }
  }
  comparator.require_same_unbatched(padded, find_most_padded_sequence(model.inputs),
                                    "when it is padded");
  return comparator.get_verdict();
}

Verdict check_no_future(const Case& c, Backend& backend) {
  Model model(c, backend);
  ModelComparator comparator(model);
  const ModelOutputs before = model.run_forward(model.inputs);
  if (before.positions.begin > 0) {
    return {.status = Status::kSkipped,
            .message = "the model returns only the last position, which has no future",
            .is_inapplicable = true};
  }
  const TokenBatch& tokens = model.inputs.tokens;
  std::vector<int64_t> cutoffs(c.batch);
  for (int64_t b = 0; b < c.batch; ++b) {
    const Span real_span = tokens.get_real_span(b);
    cutoffs[b] = Rng(compute_hash(c.seed, Stream::kProperty, b))
                     .sample_integer(real_span.begin + 1, real_span.end - 1);
  }
  ModelInputs changed = model.inputs;
  change_selected_tokens(model, changed.tokens, [&](int64_t b, int64_t i) {
    return i >= cutoffs[b] && tokens.is_real(b, i);
  });
  const ModelOutputs after = model.run_forward(changed);
  for (int64_t b = 0; b < c.batch; ++b) {
    if (!tokens.get_real_span(b).contains(cutoffs[b])) continue;
    comparator.require_unchanged(before, after, b, {0, cutoffs[b]},
                                 format_string("with the tokens from position {} on", cutoffs[b]));
  }
  return comparator.get_verdict();
}

Verdict check_batch_independent(const Case& c, Backend& backend) {
  Model model(c, backend);
  ModelComparator comparator(model);
  const int64_t kept_index =
      Rng(compute_hash(c.seed, Stream::kProperty)).sample_integer(0, c.batch - 1);
  ModelInputs changed = model.inputs;
  for (TokenBatch* tokens : {&changed.tokens, &changed.source})
    change_selected_tokens(model, *tokens, [&](int64_t b, int64_t i) {
      return b != kept_index && tokens->is_real(b, i);
    });
  const ModelOutputs before = model.run_forward(model.inputs);
  comparator.require_unchanged(before, model.run_forward(changed), kept_index, before.positions,
                               "with the tokens of other sequences");
  // Padded sequences are skipped, because the no-pad property reports differences caused by pads.
  const ModelInputs single_inputs = model.inputs.extract_unpadded_sequence(kept_index);
  if (single_inputs.tokens.length == changed.tokens.length &&
      single_inputs.source.length == changed.source.length)
    comparator.require_same_unbatched(before, kept_index, "when it runs in a batch");
  return comparator.get_verdict();
}

Verdict check_repeatable(const Case& c, Backend& backend) {
  Model model(c, backend);
  try {
    ModelComparator(model).require_repeatable();
  } catch (const PropertyAbort& stopped) {
    if (stopped.verdict.status != Status::kSkipped) throw;
    fail_property(FailureType::kRandom, "two calls with the same tokens give different outputs");
  }
  return {};
}

// Returns whether property `name` fails on `c` only by differences within the rounding tolerance.
bool is_rounding_level_failure(const char* name, const Case& c, Backend& backend) {
  const Property& p = get_property(name, TargetType::kModel);
  if (!is_in_domain(p, c) || evaluate_property(p, c, backend).kind != FailureType::kBits)
    return false;
  const Conventions saved_conventions = backend.get_conventions();
  backend.capabilities.conventions.key_coupling = true;
  const Status relaxed = evaluate_property(p, c, backend).status;
  backend.capabilities.conventions = saved_conventions;
  return relaxed == Status::kPassed;
}

Diagnosis make_rounding_diagnosis() {
  return {.cause =
              "only the last bits move: a faint leak, or tokens that share a product, as in a "
              "mixture of experts",
          .declaration = "key_coupling=yes"};
}

Diagnosis explain_pad_failure(const Case& c, Backend& backend) {
  return is_rounding_level_failure("no-pad", c, backend) ? make_rounding_diagnosis()
                                                         : explain_dependence(c, backend);
}

Diagnosis explain_future_failure(const Case& c, Backend& backend) {
  return is_rounding_level_failure("no-future", c, backend) ? make_rounding_diagnosis()
                                                            : explain_dependence(c, backend);
}

Diagnosis explain_batch_failure(const Case& c, Backend& backend) {
  if (is_rounding_level_failure("batch-independent", c, backend)) return make_rounding_diagnosis();
  const Verdict verdict =
      evaluate_property(get_property("batch-independent", TargetType::kModel), c, backend);
  if (verdict.kind != FailureType::kBits && verdict.kind != FailureType::kValue) return {};
  return {.cause = "sequences mix: look for a mask, a softmax or a norm along the batch axis"};
}

Diagnosis explain_randomness(const Case& c, Backend& backend) {
  if (evaluate_property(get_property("repeatable", TargetType::kModel), c, backend).kind !=
      FailureType::kRandom)
    return {};
  return {.cause =
              "dropout is left on, or something else is random: call model.eval(), and pass "
              "dropout_p=0 to functions such as scaled_dot_product_attention"};
}

}  // namespace

extern const Property kModelNoPad = make_model_property(
    {.name = "no-pad",
     .claim = "pads, of the source or the target, change no real token's output",
     .domain = "padded=1 steps=1 weights=0",
     .check_case = check_no_pad,
     .tier = Tier::kCore,
     .case_count = 100,
     .explain_failure = explain_pad_failure});
extern const Property kModelNoFuture =
    make_model_property({.name = "no-future",
                         .claim = "later tokens change no bit of an output",
                         .domain = "causal=1 q_len>1 steps=1 weights=0",
                         .check_case = check_no_future,
                         .tier = Tier::kCore,
                         .case_count = 100,
                         .explain_failure = explain_future_failure});
extern const Property kModelBatchIndependent =
    make_model_property({.name = "batch-independent",
                         .claim = "other sequences change no bit of an output",
                         .domain = "batch>1 steps=1 weights=0",
                         .check_case = check_batch_independent,
                         .case_count = 40,
                         .explain_failure = explain_batch_failure});
extern const Property kModelRepeatable =
    make_model_property({.name = "repeatable",
                         .claim = "the same tokens give the same outputs",
                         .domain = "batch>1 q_len>=8 kv_len>=8 padded=0 steps=1 weights=0",
                         .check_case = check_repeatable,
                         .case_count = 20,
                         .explain_failure = explain_randomness});

}  // namespace attncheck
