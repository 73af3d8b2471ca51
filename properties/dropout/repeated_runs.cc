// The decisions are concatenated into one sequence. From each start, a run extends until its
// probability is below exp(-limit). A later run repeats it with at most that probability, even if
// the two overlap, so the union bound over all pairs of starts limits the false alarms.
#include "properties/dropout/repeated_runs.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <unordered_map>

#include "base/hash.h"
#include "base/strings.h"

namespace attncheck {
namespace {

constexpr double kMinSurprise = 30;
// Runs are selected by their hash, so either both of two equal runs are stored or neither is.
constexpr uint64_t kSamplingPeriod = 8;

// Calls visit(mask index, flat index) for each visible weight, in the order of the sequence.
template <class Visit>
void for_each_decision(std::span<const DropoutMask> masks, Visit visit) {
  for (size_t call = 0; call < masks.size(); ++call) {
    const std::vector<uint8_t>& visible = masks[call].visible.get_bytes();
    for (size_t n = 0; n < visible.size(); ++n) {
      if (visible[n]) visit(call, n);
    }
  }
}

std::string format_decision(std::span<const DropoutMask> masks, size_t position) {
  const auto [batch, head_count, q_len, kv_len] = masks[0].keep.get_shape();
  std::string text;
  size_t count = 0;
  for_each_decision(masks, [&](size_t call, size_t n) {
    if (count++ != position) return;
    text = format_string("[b={}, h={}, q={}, k={}] of call {}", n / kv_len / q_len / head_count,
                         n / kv_len / q_len % head_count, n / kv_len % q_len, n % kv_len, call + 1);
  });
  return text;
}

}  // namespace

void require_no_repeated_run(std::span<const DropoutMask> masks, double dropout) {
  std::vector<uint8_t> decisions;
  for_each_decision(
      masks, [&](size_t call, size_t n) { decisions.push_back(masks[call].keep.get_bytes()[n]); });
  // Minus the log of the largest permitted probability of a dropped weight, and of a kept one.
  const std::array surprises = {-std::log(std::min(1.0, dropout + kKeepRateStep)),
                                -std::log(std::min(1.0, 1 - dropout + kKeepRateStep))};
  const double limit = kMinSurprise + 2 * std::log1p(decisions.size());

  // The hash of a run is a polynomial in kGoldenGamma, modulo 2^64.
  std::vector<uint64_t> powers = {1};
  std::unordered_map<uint64_t, size_t> starts_by_hash;
  uint64_t hash = 0;
  std::array<double, 2> counts{};
  const auto get_surprise = [&] { return counts[0] * surprises[0] + counts[1] * surprises[1]; };
  for (size_t start = 0, end = 0; start < decisions.size(); ++start) {
    for (; get_surprise() < limit; ++end) {
      if (end == decisions.size()) return;
      hash = hash * kGoldenGamma + decisions[end] + 1;
      ++counts[decisions[end]];
      if (powers.size() <= end - start) powers.push_back(powers.back() * kGoldenGamma);
    }
    if (mix_bits(hash) % kSamplingPeriod == 0) {
      const size_t earlier = starts_by_hash.try_emplace(hash, start).first->second;
      if (earlier != start &&
          std::equal(&decisions[start], decisions.data() + end, &decisions[earlier])) {
        fail_property(FailureType::kDropout,
                      format_string("dropout reuses its random bits: the {} decisions from weight "
                                    "{} equal those from weight {}",
                                    end - start, format_decision(masks, start),
                                    format_decision(masks, earlier)));
      }
    }
    hash -= (decisions[start] + 1) * powers[end - start - 1];
    --counts[decisions[start]];
  }
}

}  // namespace attncheck
