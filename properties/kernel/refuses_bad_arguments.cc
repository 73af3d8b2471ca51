#include "base/strings.h"
#include "harness/backend.h"
#include "properties/property.h"

namespace attncheck {
namespace {

void resize_axis(Array& array, int axis, int64_t size) {
  Shape shape = array.get_shape();
  shape[axis] = size;
  array = Array(array.get_dtype(), shape);
}

struct InvalidMutation {
  const char* description;
  bool (*is_applicable)(const Case&);
  void (*mutate_problem)(Problem&);
};

constexpr auto is_always_applicable = [](const Case&) { return true; };

// No mutation sets a size to 1, which a library may interpret as broadcasting.
constexpr InvalidMutation kInvalidMutations[] = {
    {"V has one more slot than K", is_always_applicable,
     [](Problem& p) { resize_axis(p.v, 2, p.c.kv_len + 1); }},
    {"K has one more slot than V", is_always_applicable,
     [](Problem& p) { resize_axis(p.k, 2, p.c.kv_len + 1); }},
    {"K's head size is larger than Q's", is_always_applicable,
     [](Problem& p) { resize_axis(p.k, 3, p.c.head_dim + 1); }},
    {"K and V have one more sequence than Q", [](const Case& c) { return c.batch > 1; },
     [](Problem& p) {
       resize_axis(p.k, 0, p.c.batch + 1);
       resize_axis(p.v, 0, p.c.batch + 1);
     }},
    {"the key heads do not divide the query heads", [](const Case& c) { return c.heads > 2; },
     [](Problem& p) {
       resize_axis(p.k, 1, p.c.heads - 1);
       resize_axis(p.v, 1, p.c.heads - 1);
     }},
    {"a key length is past the end of K",
     [](const Case& c) { return c.pad_right > 0 && c.spelling == MaskEncoding::kFlags; },
     [](Problem& p) { p.mask.sequences.back().keys.end = p.c.kv_len + 1; }},
    {"the mask has one slot fewer than K",
     [](const Case& c) {
       return c.spelling != MaskEncoding::kFlags && c.kv_len > 1 && !(c.mask_shape & kMaskKeys);
     },
     [](Problem& p) {
       resize_axis(p.k, 2, p.c.kv_len + 1);
       resize_axis(p.v, 2, p.c.kv_len + 1);
     }},
};

Verdict check_refuses_bad_arguments(const Case& c, Backend& backend) {
  const Problem valid_problem = backend.build_problem(c);
  backend.run_problem(valid_problem);  // A backend that rejects every call must not pass.
  for (const InvalidMutation& mutation : kInvalidMutations) {
    if (!mutation.is_applicable(c)) continue;
    Problem invalid_problem = valid_problem;
    mutation.mutate_problem(invalid_problem);
    if (!backend.is_rejected(invalid_problem))
      fail_property(FailureType::kAcceptedBadCall,
                    format_string("the backend accepted a call in which {}", mutation.description));
  }
  return {};
}

}  // namespace

extern const Property kRefusesBadArguments = {
    .name = "refuses-bad-arguments",
    .claim = "a call whose shapes contradict each other gets an error, not an answer or a crash",
    .domain =
        "packed=0 page_size=0 append=0 shared=none quantized=0 latent=none sparse=none "
        "cache_batch_idx=0",
    .check_case = check_refuses_bad_arguments,
    .tier = Tier::kOnRequest,
    .case_count = 200,
    .calls_per_case = 4,
    .derives_other_shapes = true};

}  // namespace attncheck
