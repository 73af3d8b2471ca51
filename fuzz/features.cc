#include "fuzz/features.h"

#include <bit>
#include <cmath>
#include <vector>

#include "spec/fields.h"

namespace attncheck::fuzz {
namespace {

enum FeatureType : uint8_t { kValue, kPropertyOption, kOptionPair, kMargin, kPath };

uint64_t hash_text(const std::string& content) { return std::hash<std::string>{}(content); }

// Returns an enum's value, or a hash of a number's bit width, divisibility by 16 and sign.
uint64_t classify_value(const Field& f, double value) {
  if (!f.value_names.empty()) return static_cast<uint64_t>(value);
  const auto magnitude = static_cast<uint64_t>(std::abs(value));
  return compute_hash(std::bit_width(magnitude), magnitude % 16 == 0, value < 0);
}

// Buckets are narrower near the error bound, which guides the search toward larger errors.
int64_t classify_margin(double margin) {
  if (margin >= 0.5) return std::llround(32 * std::min(margin, 1.0));
  return margin > 1.0 / 64 ? std::llround(std::log2(margin)) : 0;
}

}  // namespace

void mark_features(const TestInvocation& invocation, const Verdict& verdict,
                   std::span<uint8_t> counters) {
  if (verdict.status != Status::kPassed) return;
  const auto mark_feature = [&](auto... parts) {
    counters[compute_hash(parts...) % counters.size()] = 1;
  };
  const uint64_t property_hash = hash_text(invocation.property);
  std::vector<size_t> options;
  for (const Field& f : get_fields()) {
    if (!f.is_stored() || f.role == Role::kSeed || f.is_default(invocation.c)) continue;
    mark_feature(kValue, f.index, classify_value(f, f.get_value(invocation.c)));
    if (f.role != Role::kOption) continue;
    mark_feature(kPropertyOption, property_hash, f.index);
    for (const size_t earlier_option : options) mark_feature(kOptionPair, earlier_option, f.index);
    options.push_back(f.index);
  }
  mark_feature(kMargin, property_hash, invocation.c.dtype, classify_margin(verdict.margin));
  mark_feature(kPath, property_hash, invocation.c.dtype, hash_text(verdict.path));
}

}  // namespace attncheck::fuzz
