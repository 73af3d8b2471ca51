#include "engine/shape_pool.h"

#include <algorithm>
#include <cmath>

#include "base/hash.h"
#include "base/strings.h"
#include "generator/case_generator.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr const char* kValueFields = "scores values poison";

// Returns the fields that affect only the contents of the kernel's tensors.
std::string list_content_fields(const Case& c) {
  std::string names =
      format_string("{} seed dense bias holes doc_len pad_left q_pad_left", kValueFields);
  if (c.backward) names += " dout";
  if (!c.packed) names += " pad_right q_pad_right";
  if (has_materialized_rules(c)) names += " causal align prefix window_left window_right chunk";
  return names;
}

RepairOptions make_repair_options(const std::string& names) {
  RepairOptions repair_options;
  repair_options.pinned.set();
  for (const std::string& name : split_string(names))
    repair_options.pinned.reset(get_field(name).index);
  return repair_options;
}

Constraint make_argument_constraint(const Case& c) {
  Constraint constraint;
  for (const Field& f : get_fields()) {
    if (f.role == Role::kArgument)
      constraint += Constraint(format_string("{}={}", f.name, f.get_value(c)));
  }
  return constraint;
}

struct Lengths {
  int64_t q_len;
  int64_t kv_len;
};

// Partial and exact tiles, one query, more queries than keys, and rows that a kernel would split.
// The three tables have coprime lengths, so that their combinations do not repeat.
constexpr Lengths kBoundaryLengths[] = {{133, 133}, {1, 257},   {128, 128}, {65, 191}, {17, 1025},
                                        {7, 5},     {257, 257}, {129, 31},  {3, 4099}, {64, 512},
                                        {1, 1},     {63, 63},   {300, 513}, {2, 8193}, {33, 97},
                                        {16, 16},   {1, 2049},  {513, 65},  {2, 3}};
constexpr int64_t kBoundaryHeadDims[] = {64, 32, 128, 24, 16, 80, 256, 8, 96, 33, 1};
constexpr const char* kDtypes[] = {"f16", "f32",  "bf16", "f32", "f16",  "bf16", "f32",
                                   "f16", "bf16", "f32",  "f16", "bf16", "f64"};
// A backend that cannot have the boundary's q_len may require q_len=kv_len, which is expensive.
constexpr int64_t kMaxSquareLength = 520;
constexpr int64_t kMaxScoresPerBatchedHead = 20000;
constexpr int kArgumentsPerShape = 2;
constexpr int kPreferenceAttempts = 24;
constexpr double kSizeQuantile = 0.6;

bool add_if_satisfiable(Constraint& space, const Constraint& preference) {
  if (!find_case(space + preference, kPreferenceAttempts)) return false;
  space += preference;
  return true;
}

// Adds the first satisfiable element of `preferences` to `space`.
void add_first_satisfiable(Constraint& space, const std::vector<std::string>& preferences) {
  for (const std::string& preference : preferences) {
    if (add_if_satisfiable(space, Constraint(preference))) return;
  }
}

void add_boundary_sizes(Constraint& space, size_t index) {
  const auto [q_len, kv_len] = kBoundaryLengths[index % std::size(kBoundaryLengths)];
  const int64_t square_length = kv_len > kMaxSquareLength ? kv_len / 16 + 1 : kv_len;
  add_first_satisfiable(
      space, {format_string("q_len={} kv_len={}", q_len, kv_len),
              format_string("q_len=1 kv_len={}", kv_len),
              format_string("q_len={0} kv_len={0}", square_length),
              format_string("kv_len>={} kv_len<={}", square_length, 2 * square_length + 128)});
  const int64_t head_dim = kBoundaryHeadDims[index % std::size(kBoundaryHeadDims)];
  add_first_satisfiable(space,
                        {format_string("head_dim={}", head_dim),
                         format_string("head_dim>={} head_dim<={}", head_dim / 2, 2 * head_dim)});
  add_first_satisfiable(space, {format_string("dtype={}", kDtypes[index % std::size(kDtypes)]),
                                index % 2 == 0 ? "dtype=bf16" : "dtype=f16"});
  const bool is_batched = q_len * kv_len <= kMaxScoresPerBatchedHead && index % 5 != 4;
  add_first_satisfiable(space, {is_batched ? "batch=2,3" : "batch=1"});
  add_first_satisfiable(space, {is_batched ? "heads=2,3,4" : "heads=1,2"});
}

}  // namespace

ShapePool::ShapePool(const TestTarget& target, const std::vector<const Property*>& selected)
    : target_(target) {
  std::ranges::copy_if(selected, std::back_inserter(properties_), [&](const Property* p) {
    return !p->has_production_shapes() && find_case(target.get_search_space(p->name));
  });
  for (const Field& f : get_fields()) {
    if (f.role != Role::kArgument) continue;
    const Constraint argument(format_string("{}=1", f.name));
    if (find_case(target.get_possible_cases() + argument, kPreferenceAttempts))
      arguments_.push_back(argument);
  }
}

void ShapePool::add_shapes(int64_t shape_count) {
  for (int64_t index = 0; index < shape_count && !properties_.empty(); ++index) {
    // Every second shape is generated for a property that has none yet.
    const auto uncovered =
        std::ranges::find_if(properties_, [&](const Property* p) { return !has_shape_for(*p); });
    add_shape(index % 2 == 0 && uncovered != properties_.end() ? **uncovered : *properties_[0]);
  }
}

Constraint ShapePool::choose_shape_space(const Property& primary) {
  Constraint space = target_.get_search_space(primary.name);
  // The first shape satisfies as many core properties as possible.
  for (const Property* p : properties_) {
    if (shapes_.empty() && p->tier == Tier::kCore)
      add_if_satisfiable(space, target_.get_search_space(p->name));
  }
  add_if_satisfiable(space, Constraint("steps<=3"));
  add_boundary_sizes(space, shapes_.size());
  // Random options would leave most arguments out of a few shapes.
  for (int i = 0; i < kArgumentsPerShape && !shapes_.empty() && !arguments_.empty(); ++i)
    add_if_satisfiable(space, arguments_[next_argument_index_++ % arguments_.size()]);
  return space;
}

bool ShapePool::add_shape(const Property& primary) {
  Rng rng(compute_hash(target_.config.seed, shapes_.size()));
  const Constraint space = choose_shape_space(primary);
  std::optional<Case> shape = generate_case(primary, space, kSizeQuantile, rng);
  if (!shape) shape = find_case(space);
  if (shape) adapt_shape(*shape, rng);
  return shape.has_value();
}

void ShapePool::adapt_shape(const Case& shape, Rng& rng) {
  const RepairOptions repair_options =
      make_repair_options(list_content_fields(shape) + " steps rollback reorder");
  const Constraint arguments = make_argument_constraint(shape);
  shapes_.emplace_back();
  for (const Property* p : properties_) {
    if (p->derives_other_shapes && has_shape_for(*p)) continue;
    AdaptedShape adapted{shape, target_.get_search_space(p->name) + arguments};
    const CallLimits limits{target_.get_capabilities().supported,
                            target_.get_settings().allowed_calls.at(p->name)};
    if (repair_case(adapted.c, adapted.space, rng, repair_options) &&
        (!p->can_run || p->can_run(adapted.c, limits)))
      shapes_.back().emplace(p, std::move(adapted));
  }
}

void ShapePool::remove_excluded_shapes() {
  for (auto& adapted_shapes : shapes_) {
    std::erase_if(adapted_shapes, [&](const auto& entry) {
      return !target_.get_search_space(entry.first->name).is_satisfied_by(entry.second.c);
    });
  }
}

std::vector<size_t> ShapePool::list_shapes_for(const Property& property) const {
  std::vector<size_t> indices;
  for (size_t index = 0; index < shapes_.size(); ++index) {
    if (shapes_[index].contains(&property)) indices.push_back(index);
  }
  return indices;
}

Case ShapePool::generate_case_with_shape(const Property& property, size_t shape_index,
                                         int64_t ordinal) const {
  const auto& [shape, space] = shapes_[shape_index].at(&property);
  const std::string names =
      property.derives_other_shapes ? kValueFields : list_content_fields(shape);
  const RepairOptions repair_options = make_repair_options(names);
  uint64_t stream = compute_hash(target_.config.seed, ordinal);
  for (const char character : std::string_view(property.name))
    stream = compute_hash(stream, character);
  Rng rng(stream);
  Case c = shape;
  for (const std::string& name : split_string(names)) {
    const Field& f = get_field(name);
    const bool should_sample =
        f.role == Role::kSeed || rng.sample_bernoulli(std::max(f.probability, 0.2));
    set_field_and_repair(c, f, should_sample ? f.generate_value(c, rng) : f.get_default(c), space,
                         rng, repair_options);
  }
  return c;
}

}  // namespace attncheck
