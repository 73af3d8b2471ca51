#include "spec/constraint.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <optional>
#include <span>

#include "base/strings.h"

namespace attncheck {
namespace {

constexpr std::string_view kSymbols[] = {"=", "!=", "<=", ">", ">=", "<"};
constexpr size_t kMaxNegatedClauses = 256;

// Splits `source` at whitespace, except whitespace adjacent to an operator.
std::vector<std::string> split_clauses(std::string_view source) {
  constexpr std::string_view kOperators = "=!<>%,|";
  std::vector<std::string> words;
  for (const std::string& word : split_string(to_lowercase(strip_quotes(source)))) {
    const bool continues =
        !words.empty() && (kOperators.find(word.front()) != std::string::npos ||
                           kOperators.find(words.back().back()) != std::string::npos);
    if (continues) {
      words.back() += word;
    } else {
      words.push_back(word);
    }
  }
  return words;
}

Operand parse_operand(const Field& left, const std::string& word, bool is_value) {
  const bool names_value = std::ranges::find(left.value_names, word) != left.value_names.end();
  if (const Field* other = names_value ? nullptr : find_field(word)) return {.field = other};
  if (word.find_first_of("=<>") != std::string::npos) {
    throw InputError(
        format_string("cannot read '{}': separate clauses with spaces, not commas", word));
  }
  const double number = left.parse_value(word);
  if (is_value && !left.is_valid_value(number)) {
    throw InputError(format_string("{} cannot be {}: it is {} from {} to {}", left.name, word,
                                   left.integral ? "a whole number" : "a number", left.min,
                                   left.max));
  }
  return {.number = number};
}

// A comma separates values, as in head_dim=64,128. It may be a thousands separator if three digits
// follow it that start with 0, or that complete a power of two, as in kv_len=16,384.
void reject_thousands_separators(const Field& field, const std::vector<std::string>& operands) {
  for (size_t i = 1; field.integral && i < operands.size(); ++i) {
    const std::string& digits = operands[i];
    const double joined = parse_number(operands[i - 1] + digits).value_or(0);
    if (digits.size() != 3 || operands[i - 1].size() > 3 || joined < 1000) continue;
    const bool is_power_of_two = std::has_single_bit(static_cast<uint64_t>(joined));
    if (digits[0] != '0' && !(is_power_of_two && field.is_valid_value(joined))) continue;
    throw InputError(
        format_string("'{0},{1}' is ambiguous in {2}: write {0}{1} for one number, or "
                      "{2}={0}|{2}={3} for two",
                      operands[i - 1], digits, field.name, std::stoi(digits)));
  }
}

Atom parse_atom(const std::string& word) {
  const size_t begin = word.find_first_of("=!<>");
  const size_t end = word.find_first_not_of("=!<>", begin);
  if (begin == 0 || end == std::string::npos) {
    throw InputError(
        format_string("cannot read '{}': expected something like causal=1 or kv_len<=64", word));
  }
  const std::string symbol = word.substr(begin, end - begin);
  const auto* relation = std::ranges::find(kSymbols, symbol == "==" ? "=" : symbol);
  if (relation == std::end(kSymbols))
    throw InputError(format_string("unknown operator in '{}'", word));

  const size_t percent = std::min(word.find('%'), begin);
  Atom atom{.field = &get_field(word.substr(0, percent)),
            .relation = static_cast<Relation>(relation - kSymbols)};
  if (percent < begin) {
    atom.modulus = parse_operand(*atom.field, word.substr(percent + 1, begin - percent - 1), false);
    if (!atom.modulus.field && atom.modulus.number < 1) {
      throw InputError(format_string("the modulus in '{}' must be at least 1", word));
    }
  }
  const bool is_list = atom.relation <= Relation::kNotIn;
  const std::vector<std::string> operands = split_string(word.substr(end), ",");
  if (atom.field->value_names.empty()) reject_thousands_separators(*atom.field, operands);
  for (const std::string& operand : operands) {
    atom.operands.push_back(parse_operand(*atom.field, operand, is_list && !atom.has_modulus()));
  }
  if (atom.operands.empty() || (!is_list && atom.operands.size() > 1)) {
    throw InputError(format_string("'{}' needs one value", word));
  }
  return atom;
}

Clause parse_clause(const std::string& word, const std::string& layout_prefix) {
  Clause clause;
  for (const std::string& atom : split_string(word, "|")) {
    clause.atoms.push_back(parse_atom(atom.starts_with("layout") ? layout_prefix + atom : atom));
  }
  if (clause.atoms.empty()) throw InputError("'|' needs something on each side");
  return clause;
}

// The bytes [begin, end) of a Case.
struct ByteRange {
  size_t begin = sizeof(Case);
  size_t end = 0;
};

// A derived field reads any byte. A stored one has the bytes that storing a value overwrites.
ByteRange find_field_bytes(const Field& f) {
  if (!f.is_stored()) return {0, sizeof(Case)};
  std::array<Case, 2> cases;
  for (size_t n = 0; n < cases.size(); ++n) {
    std::memset(static_cast<void*>(&cases[n]), static_cast<int>(n), sizeof(Case));
    f.store_value(cases[n], f.min);
  }
  const auto* bytes = reinterpret_cast<const char*>(cases.data());
  ByteRange range;
  for (size_t n = 0; n < sizeof(Case); ++n) {
    if (bytes[n] == bytes[sizeof(Case) + n]) range = {std::min(range.begin, n), n + 1};
  }
  return range;
}

// Returns a test for the defaults of all fields that `atoms` read, if they fit in one word.
std::optional<DefaultsTest> make_defaults_test(std::span<const Atom> atoms) {
  static const std::vector<ByteRange> field_bytes = [] {
    std::vector<ByteRange> ranges(get_fields().size());
    std::ranges::transform(get_fields(), ranges.begin(), find_field_bytes);
    return ranges;
  }();
  ByteRange range;
  const auto add_field = [&](const Field* f) {
    if (!f) return;
    range = {std::min(range.begin, field_bytes[f->index].begin),
             std::max(range.end, field_bytes[f->index].end)};
  };
  for (const Atom& atom : atoms) {
    add_field(atom.field);
    add_field(atom.modulus.field);
    for (const Operand& operand : atom.operands) add_field(operand.field);
  }
  if (range.end > range.begin + sizeof(uint64_t)) return std::nullopt;
  DefaultsTest test{.offset = std::min(range.begin, sizeof(Case) - sizeof(uint64_t))};
  std::memset(reinterpret_cast<char*>(&test.mask) + (range.begin - test.offset), 0xff,
              range.end - range.begin);
  static constexpr Case kDefaults;
  test.default_bits = test.read_bits(kDefaults);
  return test;
}

// A derived flag that is off by default stays off while one clause of its definition is violated.
std::optional<DefaultsTest> make_flag_test(const Field& flag) {
  for (const std::string& word : split_clauses(flag.definition)) {
    const Clause clause = parse_clause(word, "");
    if (clause.has_satisfied_atom({})) continue;
    if (const std::optional<DefaultsTest> test = make_defaults_test(clause.atoms)) return test;
  }
  return std::nullopt;
}

std::optional<DefaultsTest> make_shortcut(const Atom& atom) {
  static const std::vector<std::optional<DefaultsTest>> flag_tests = [] {
    std::vector<std::optional<DefaultsTest>> tests(get_fields().size());
    std::ranges::transform(get_fields(), tests.begin(), make_flag_test);
    return tests;
  }();
  const bool has_constant_operands =
      !atom.modulus.field && std::ranges::none_of(atom.operands, &Operand::field);
  const std::optional<DefaultsTest> test = !atom.field->is_stored() && has_constant_operands
                                               ? flag_tests[atom.field->index]
                                               : make_defaults_test({&atom, 1});
  return test && atom.is_satisfied_by({}) ? test : std::nullopt;
}

}  // namespace

void Constraint::add_clause(Clause clause) {
  std::optional<DefaultsTest> shortcut;
  for (size_t n = 0; n < clause.atoms.size() && !shortcut; ++n)
    shortcut = make_shortcut(clause.atoms[n]);
  clause.shortcut = shortcut.value_or(DefaultsTest{});
  clauses_.push_back(std::move(clause));
}

Atom Atom::make_negation() const {
  return {field, modulus, static_cast<Relation>(static_cast<int>(relation) ^ 1), operands};
}

bool Atom::is_satisfied_by_value(double value, const Case& c) const {
  if (has_modulus()) {
    const double divisor = modulus.get_value(c);
    if (divisor != 0) value -= divisor * std::floor(value / divisor);
  }
  const auto is_equal = [&](const Operand& operand) { return operand.get_value(c) == value; };
  switch (relation) {
    case Relation::kIn:
      return std::ranges::any_of(operands, is_equal);
    case Relation::kNotIn:
      return std::ranges::none_of(operands, is_equal);
    case Relation::kAtMost:
      return value <= operands[0].get_value(c);
    case Relation::kAbove:
      return value > operands[0].get_value(c);
    case Relation::kAtLeast:
      return value >= operands[0].get_value(c);
    case Relation::kBelow:
      return value < operands[0].get_value(c);
  }
  return false;
}

std::string Atom::to_string() const {
  const auto format_operand = [&](const Operand& operand) {
    return operand.field ? operand.field->name : field->format_value(operand.number);
  };
  std::vector<std::string> values(operands.size());
  std::ranges::transform(operands, values.begin(), format_operand);
  return format_string("{}{}{}{}", field->name, has_modulus() ? "%" + format_operand(modulus) : "",
                       kSymbols[static_cast<int>(relation)], join_strings(values, ","));
}

bool Clause::has_satisfied_atom(const Case& c) const {
  return std::ranges::any_of(atoms, [&](const Atom& atom) { return atom.is_satisfied_by(c); });
}

std::string Clause::to_string() const {
  std::vector<std::string> words(atoms.size());
  std::ranges::transform(atoms, words.begin(), &Atom::to_string);
  return join_strings(words, "|");
}

Constraint::Constraint(std::string_view source, size_t max_length) {
  if (source.size() > max_length) {
    throw InputError(format_string("a constraint may have at most {} characters", max_length));
  }
  for (const std::string& word : split_clauses(source)) {
    const bool names_all_layouts = ("|" + word).find("|layout") != std::string::npos;
    for (const char* tensor : {"q_", "k_", "v_", "out_"}) {
      add_clause(parse_clause(word, tensor));
      if (!names_all_layouts) break;
    }
  }
}

const Clause* Constraint::find_violated_clause(const Case& c) const {
  for (const Clause& clause : clauses_) {
    if (!clause.is_satisfied_by(c)) return &clause;
  }
  return nullptr;
}

std::string Constraint::to_string() const {
  std::vector<std::string> words(clauses_.size());
  std::ranges::transform(clauses_, words.begin(), &Clause::to_string);
  return join_strings(words, " ");
}

Constraint& Constraint::operator+=(const Constraint& other) {
  clauses_.insert(clauses_.end(), other.clauses_.begin(), other.clauses_.end());
  return *this;
}

Constraint Constraint::make_negation() const {
  Constraint negation;
  negation.clauses_.emplace_back();
  for (const Clause& clause : clauses_) {
    if (negation.clauses_.size() * clause.atoms.size() > kMaxNegatedClauses) {
      throw InputError("the constraint has too many alternatives; split it in two");
    }
    std::vector<Clause> product;
    for (const Clause& partial : negation.clauses_) {
      for (const Atom& atom : clause.atoms) {
        product.push_back(partial);
        product.back().atoms.push_back(atom.make_negation());
      }
    }
    negation.clauses_ = std::move(product);
  }
  return negation;
}

const Constraint& get_well_formed_constraint() {
  // The solver repairs clauses in order, so this order decides which cases a seed generates. The
  // rules of any other field follow.
  constexpr const char* kFirstFields =
      "group dtypes_fit pad_right pad_left q_pad_right q_pad_left prefix align shared repeats "
      "q_layout k_layout v_layout out_layout mask_layout dense bias spelling mask_fits fill_hides "
      "with_bottom_right fold";
  static const Constraint rules = [] {
    const std::vector<std::string> first_names = split_string(kFirstFields);
    Constraint all;
    for (const std::string& name : first_names) all += Constraint(get_field(name).rules);
    for (const Field& f : get_fields()) {
      if (std::ranges::count(first_names, f.name) == 0) all += Constraint(f.rules);
    }
    return all;
  }();
  return rules;
}

}  // namespace attncheck
