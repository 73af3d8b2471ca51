// Checks the required dependencies of a model's outputs. A mask that hides too many keys passes
// every leak test.
#include "base/strings.h"
#include "properties/model/model_comparator.h"
#include "properties/model/model_property.h"
#include "spec/recipes.h"

namespace attncheck {
namespace {

// A trained model may be insensitive to one replacement id, so several are tried.
constexpr int kMaxAttempts = 3;

class DependencyProbe {
 public:
  DependencyProbe(const Case& c, Backend& backend)
      : model_(c, backend),
        baseline_outputs_(model_.run_forward(model_.inputs)),
        rng_(compute_hash(c.seed, Stream::kProperty)) {
    ModelComparator(model_).require_repeatable();
    b_ = rng_.sample_integer(0, c.batch - 1);
  }

  // Returns a random real position that has an output, and a real neighbor at `offset`.
  int64_t sample_query(int64_t offset) {
    const Span real_span = model_.inputs.tokens.get_real_span(b_);
    const Span queries{
        std::max(real_span.begin + (offset < 0 ? 1 : 0), baseline_outputs_.positions.begin),
        real_span.end - (offset > 0 ? 1 : 0)};
    if (queries.size() == 0)
      abort_property(Status::kVacuous, "the sequence has too few real tokens");
    return rng_.sample_integer(queries.begin, queries.end - 1);
  }

  int64_t sample_source_token() {
    const Span real_span = model_.inputs.source.get_real_span(b_);
    return rng_.sample_integer(real_span.begin, real_span.end - 1);
  }

  void require_dependency(int64_t query, TokenBatch ModelInputs::* member, int64_t token_index) {
    for (int attempt = 0; attempt < kMaxAttempts; ++attempt) {
      ModelInputs changed = model_.inputs;
      model_.change_token(changed.*member, b_, token_index, attempt);
      const ModelOutputs after = model_.run_forward(changed);
      if (ModelComparator(model_).has_changed(baseline_outputs_.get_row(b_, query),
                                              after.get_row(b_, query)))
        return;
    }
    fail_property(FailureType::kNoDependence,
                  format_string("output {} of sequence {} does not depend on {}token {}", query, b_,
                                member == &ModelInputs::source ? "source " : "", token_index));
  }

 private:
  Model model_;
  ModelOutputs baseline_outputs_;
  Rng rng_;
  int64_t b_ = 0;
};

// Checks only adjacent tokens, so that a model with a window passes.
template <int... Offsets>
Verdict check_neighbor_dependency(const Case& c, Backend& backend) {
  DependencyProbe probe(c, backend);
  for (const int64_t offset : {Offsets...}) {
    const int64_t query = probe.sample_query(offset);
    probe.require_dependency(query, &ModelInputs::tokens, query + offset);
  }
  return {};
}

Verdict check_source_dependency(const Case& c, Backend& backend) {
  DependencyProbe probe(c, backend);
  const int64_t query = probe.sample_query(0);
  probe.require_dependency(query, &ModelInputs::source, probe.sample_source_token());
  return {};
}

}  // namespace

extern const Property kModelSeesBothWays =
    make_model_property({.name = "sees-both-ways",
                         .claim = "an encoder's output depends on the tokens on both sides",
                         .domain = "causal=0 real_keys>1 weights=0",
                         .check_case = check_neighbor_dependency<1, -1>,
                         .case_count = 20});
extern const Property kModelSeesPast =
    make_model_property({.name = "sees-past",
                         .claim = "a decoder's output depends on the token before",
                         .domain = "causal=1 real_queries>1 real_keys>1 steps=1 weights=0",
                         .check_case = check_neighbor_dependency<-1>,
                         .case_count = 20});
extern const Property kModelSeesSource =
    make_model_property({.name = "sees-source",
                         .claim = "a decoder's output depends on the source",
                         .domain = "q_len!=kv_len steps=1 weights=0",
                         .check_case = check_source_dependency,
                         .case_count = 20});

}  // namespace attncheck
