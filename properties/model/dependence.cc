// Finds which outputs depend on which tokens, by changing one token at a time.
#include <algorithm>
#include <map>

#include "base/strings.h"
#include "properties/mask_builder/grid.h"
#include "properties/model/model_comparator.h"
#include "properties/model/model_property.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxTokens = 12;  // for each of source and target; each token costs one call
constexpr size_t kDiagramWidth = 88;

// In order of reporting priority.
enum class DependencyError : uint8_t {
  kFutureLeak,
  kPadLeak,
  kSourcePadLeak,
  kNoSource,
  kUnidirectional,
  kNoPast,
  kNone
};

constexpr const char* kCauses[] = {
    "later tokens reach an output: the causal mask is missing in some layer, or is off by one",
    "pads reach an output: the padding mask is missing in some layer, or lies along the wrong axis",
    "the source's pads reach an output: the encoder or the cross-attention lacks their mask",
    "the source does not reach the decoder: cross-attention is skipped, or its mask hides all",
    "the encoder does not see later tokens: it has a causal mask",
    "earlier tokens do not reach an output: the mask hides too much",
    ""};

// The outputs after changing the token at `token_index` in every sequence.
struct Column {
  bool is_source;
  int64_t token_index;
  ModelOutputs outputs;
};

class DependencyMatrix {
 public:
  DependencyMatrix(const Case& c, Backend& backend)
      : model_(c, backend), baseline_outputs_(model_.run_forward(model_.inputs)) {
    add_columns(&ModelInputs::source);
    add_columns(&ModelInputs::tokens);
  }

  // Returns the diagnosis of the sequence with the most severe error.
  Diagnosis make_diagnosis() {
    std::map<DependencyError, Diagnosis> by_error;
    for (int64_t b = 0; b < model_.c.batch; ++b) {
      DependencyError error = DependencyError::kNone;
      const std::string diagram = render_diagram(b, error);
      by_error[error] = {.cause = kCauses[static_cast<int>(error)], .picture = diagram};
    }
    return by_error.begin()->second;
  }

 private:
  const TokenBatch& get_token_batch(const Column& column) const {
    return column.is_source ? model_.inputs.source : model_.inputs.tokens;
  }

  bool can_change_token(const TokenBatch& tokens, int64_t b, int64_t j) const {
    return tokens.is_real(b, j) || model_.has_feature("pad_mask");
  }

  void add_columns(TokenBatch ModelInputs::* member) {
    const int64_t length = (model_.inputs.*member).length;
    for (int64_t j = std::max<int64_t>(0, length - kMaxTokens); j < length; ++j) {
      ModelInputs changed = model_.inputs;
      for (int64_t b = 0; b < model_.c.batch; ++b) {
        if (can_change_token(changed.*member, b, j)) model_.change_token(changed.*member, b, j);
      }
      columns_.push_back({member == &ModelInputs::source, j, model_.run_forward(changed)});
    }
  }

  bool is_dependency_allowed(const Column& column, int64_t b, int64_t i) const {
    return get_token_batch(column).is_real(b, column.token_index) &&
           (column.is_source || !model_.c.causal || column.token_index <= i);
  }

  // A missing dependency on a distant token is not an error, because the model may have a window.
  DependencyError classify_dependency(const Column& column, int64_t b, int64_t i,
                                      bool has_dependency) const {
    if (has_dependency == is_dependency_allowed(column, b, i)) return DependencyError::kNone;
    if (column.is_source)
      return has_dependency ? DependencyError::kSourcePadLeak : DependencyError::kNoSource;
    if (has_dependency)
      return get_token_batch(column).is_real(b, column.token_index) ? DependencyError::kFutureLeak
                                                                    : DependencyError::kPadLeak;
    if (std::abs(column.token_index - i) != 1) return DependencyError::kNone;
    return column.token_index > i ? DependencyError::kUnidirectional : DependencyError::kNoPast;
  }

  std::string render_diagram(int64_t b, DependencyError& most_severe_error) {
    Grid expected_grid{"spec"};
    Grid actual_grid{"model"};
    for (const Column& column : columns_) {
      const bool is_real = get_token_batch(column).is_real(b, column.token_index);
      expected_grid.column_labels.push_back(format_string(
          "{}{}", is_real ? (column.is_source ? 's' : 't') : 'p', column.token_index));
    }
    const Span rows = baseline_outputs_.positions;
    for (int64_t i = std::max(rows.begin, rows.end - kMaxTokens); i < rows.end; ++i) {
      expected_grid.row_labels.push_back(format_string("out{}", i));
      for (const Column& column : columns_) {
        const bool is_checked = model_.inputs.tokens.is_real(b, i) &&
                                can_change_token(get_token_batch(column), b, column.token_index);
        const bool has_dependency = ModelComparator(model_).has_changed(
            baseline_outputs_.get_row(b, i), column.outputs.get_row(b, i));
        const DependencyError error =
            is_checked ? classify_dependency(column, b, i, has_dependency) : DependencyError::kNone;
        most_severe_error = std::min(most_severe_error, error);
        expected_grid.cells.push_back(
            is_checked ? format_string("{:d}", is_dependency_allowed(column, b, i)) : "-");
        actual_grid.cells.push_back(is_checked
                                        ? format_string("{:d}{}", has_dependency,
                                                        error == DependencyError::kNone ? "" : "*")
                                        : "-");
      }
    }
    actual_grid.column_labels = expected_grid.column_labels;
    actual_grid.row_labels = expected_grid.row_labels;
    return format_string("sequence {}: 1 where an output depends on {}a token (t) or a pad (p)\n",
                         b, model_.inputs.source.length > 0 ? "a source token (s), " : "") +
           "'*' is wrong, '-' is not judged\n" +
           render_grids({expected_grid, actual_grid}, kDiagramWidth);
  }

  Model model_;
  ModelOutputs baseline_outputs_;
  std::vector<Column> columns_;
};

// Under a causal mask, the target's right pads affect outputs only if they mask another sequence.
bool is_source_masked_by_target(const Case& c, Backend& backend) {
  const Case probe{.q_len = 4,
                   .kv_len = 4,
                   .dtype = c.dtype,
                   .k_dtype = c.dtype,
                   .v_dtype = c.dtype,
                   .out_dtype = c.dtype,
                   .mask_dtype = c.dtype,
                   .causal = true,
                   .q_pad_right = 2};
  return c.causal &&
         evaluate_property(get_property("no-pad", TargetType::kModel), probe, backend).kind ==
             FailureType::kValue &&
         !is_model_failing("no-future", probe, backend);
}

// Handles failures that changing one token cannot expose, as when pads are identified only by id.
std::string find_padding_cause(const Case& c, Backend& backend) {
  if (!is_model_failing("no-pad", c, backend)) return "";
  if (c.pad_left + c.q_pad_left > 0) return "left pads shift the positions, or are not masked";
  if (c.causal && c.pad_right > 0 && has_word(backend.capabilities.description.takes, "source"))
    return kCauses[static_cast<int>(DependencyError::kSourcePadLeak)];
  return "the number of pads matters: some layer does not mask them, or counts them";
}

}  // namespace

Diagnosis explain_dependence(const Case& c, Backend& backend) {
  try {
    Diagnosis diagnosis = DependencyMatrix(c, backend).make_diagnosis();
    if (is_source_masked_by_target(c, backend))
      diagnosis.cause = "the cross-attention mask is made from the target's pads, not the source's";
    if (diagnosis.cause.empty() && (has_key_pads(c) || has_query_pads(c)))
      diagnosis.cause = find_padding_cause(c, backend);
    return diagnosis;
  } catch (const PropertyAbort&) {
    return {};
  }
}

}  // namespace attncheck
