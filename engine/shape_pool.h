// A few shapes with many values and masks, for kernels that compile for each shape.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/test_target.h"

namespace attncheck {

// A shape fixes the sizes, dtypes, layouts and arguments of a call, so it needs one compilation.
class ShapePool {
 public:
  // The pool starts empty. Its shapes are adapted to each of the `selected` properties.
  ShapePool(const TestTarget& target, const std::vector<const Property*>& selected);

  // Adds `shape_count` shapes, for as many properties as possible.
  void add_shapes(int64_t shape_count);
  // Adds the next boundary shape in the space of `primary`, or returns false if none is found.
  bool add_shape(const Property& primary);
  // Removes the shapes that the target's search spaces now exclude. No index changes.
  void remove_excluded_shapes();

  // Returns the indices of the shapes that have cases of `property`.
  std::vector<size_t> list_shapes_for(const Property& property) const;
  bool has_shape_for(const Property& property) const { return !list_shapes_for(property).empty(); }
  // Returns case number `ordinal` of `property`, with one of the shapes of list_shapes_for().
  Case generate_case_with_shape(const Property& property, size_t shape_index,
                                int64_t ordinal) const;

 private:
  // A case of the property's space, and that space with the case's arguments held fixed.
  struct AdaptedShape {
    Case c;
    Constraint space;
  };

  Constraint choose_shape_space(const Property& primary);
  void adapt_shape(const Case& shape, Rng& rng);

  const TestTarget& target_;
  std::vector<const Property*> properties_;  // the selected ones that have a case
  std::vector<Constraint> arguments_;        // one for each optional argument of the backend
  std::vector<std::map<const Property*, AdaptedShape>> shapes_;
  size_t next_argument_index_ = 0;
};

}  // namespace attncheck
