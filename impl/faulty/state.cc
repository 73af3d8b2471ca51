// Faults in which state persists from one call, or one sequence, to the next.
#include <array>
#include <vector>

#include "impl/faulty/fault.h"
#include "impl/variants/declarable.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "state";

using Signature = std::array<int64_t, 8>;

// Returns the lookup key of a plan cache: the call's sizes and Q's dtype.
Signature make_signature(const attncheck_call& call, int64_t kv_len) {
  return {call.batch,      call.q.shape[1], call.q.shape[2], call.q.shape[3],
          call.k.shape[1], kv_len,          call.v.shape[3], call.q.dtype};
}

Signature make_signature(const attncheck_call& call) {
  return make_signature(call, call.k.shape[2]);
}

// Caches one plan, which is replaced whenever `key` differs from the previous call's.
template <class Plan>
class SingleEntryPlanCache {
 public:
  Plan& get_or_insert(const Signature& key, const Plan& new_plan) {
    if (key != key_) plan_ = new_plan;
    key_ = key;
    return plan_;
  }

 private:
  Signature key_{};
  Plan plan_{};
};

struct StridesCached : KeyAddressFault {
  void attend_batch() override {
    static SingleEntryPlanCache<attncheck_tensor> cache;
    cached_k = cache.get_or_insert(make_signature(call), call.k);
    Kernel::attend_batch();
  }
  Row get_faulty_row(const attncheck_tensor& tensor, int64_t j) override {
    attncheck_tensor view = tensor;
    if (&tensor == &call.k) std::copy_n(cached_k.stride, 4, view.stride);
    return get_correct_row(view, j);
  }
  attncheck_tensor cached_k{};
};
const RegisteredKernel<StridesCached> kStridesCached{
    kKind, "strides-cached", "K's strides are part of a plan that is cached by shape [from 1x1]"};

template <class T, T attncheck_call::* Field>
struct OptionCached : ArgumentFault {
  void corrupt_arguments() override {
    static SingleEntryPlanCache<T> cache;
    call.*Field = cache.get_or_insert(make_signature(call), call.*Field);
  }
};
using ScaleCached = OptionCached<double, &attncheck_call::scale>;
const RegisteredKernel<ScaleCached> kScaleCached{
    kKind, "scale-cached", "the scale is part of a plan that is cached by shape [from 1x1]"};
using CausalCached = OptionCached<int32_t, &attncheck_call::causal>;
const RegisteredKernel<CausalCached> kCausalCached{
    kKind, "causal-cached", "the causal flag is part of a plan that is cached by shape [from 1x2]"};

struct HiddenTilesCached : Kernel {
  void attend_batch() override {
    static SingleEntryPlanCache<std::vector<bool>> cache;
    hidden_tiles =
        &cache.get_or_insert(make_signature(call, call.mask.data ? call.k.shape[2] : -1), {});
    Kernel::attend_batch();
  }
  void apply_mask(TileRow tile_row) override {
    Kernel::apply_mask(tile_row);
    const int64_t count = std::min(tile_row.keys.end, extent.keys.end) - tile_row.keys.begin;
    const auto tile =
        static_cast<size_t>(((sequence * get_head_count() + head) * extent.q_len + tile_row.query) *
                                (extent.kv_len / 64 + 1) +
                            tile_row.keys.begin / 64);
    if (tile >= hidden_tiles->size()) hidden_tiles->resize(tile + 1);
    if ((*hidden_tiles)[tile]) std::fill(tile_row.begin(), tile_row.end(), kHidden);
    (*hidden_tiles)[tile] = std::count(tile_row.values, tile_row.values + count, kHidden) == count;
  }
  std::vector<bool>* hidden_tiles = nullptr;
};
const RegisteredKernel<HiddenTilesCached> kHiddenTilesCached{
    kKind, "hidden-tiles-cached",
    "tiles that one mask hides stay hidden for the next mask of that shape [from 1x1]"};

struct WorkspaceNotGrown : DroppedKeysFault {
  Span get_retained_keys() override {
    static SingleEntryPlanCache<int64_t> cache;
    if (extent.q_len != 1) return extent.keys;
    if (workspace_capacity == 0)
      workspace_capacity =
          cache.get_or_insert(make_signature(call, 0), round_up(extent.kv_len + 1, 64));
    return {0, call.kv_offsets ? extent.kv_len : workspace_capacity};
  }
  int64_t workspace_capacity = 0;
};
const RegisteredKernel<WorkspaceNotGrown> kWorkspaceNotGrown{
    kKind, "workspace-not-grown",
    "decoding keeps the workspace of its first step while the keys grow [from 1x65]"};

struct DirtyScratch : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    static std::array<float, 4096> scratch{};
    const int64_t first =
        ((sequence * get_head_count() + head) * call.q.shape[2] + i) * get_v_dim();
    if (first + get_v_dim() > std::ssize(scratch)) return Kernel::write_output(i, total);
    for (int64_t d = 0; total.sum != 0 && d < get_v_dim(); ++d) {
      scratch[first + d] = total.out[d] / total.sum;
    }
    Kernel::write_output(i, {total.max, 1, &scratch[first]});
  }
};
const RegisteredKernel<DirtyScratch> kDirtyScratch{
    kKind, "dirty-scratch",
    "an empty row returns what an earlier call left in the workspace [from 1x1]"};

struct OutputTimesZero : Kernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    const Row out = get_query_row(call.out, i);
    for (int64_t d = 0; d < get_v_dim(); ++d) total.out[d] += static_cast<float>(0 * out[d]);
    Kernel::write_output(i, total);
  }
};
const RegisteredKernel<OutputTimesZero> kOutputTimesZero{
    kKind, "output-times-zero", "clears the output by multiplying what it held by 0 [from 1x1]"};

struct ScalesQueryInPlace : Kernel {
  void attend_batch() override {
    Kernel::attend_batch();
    if (call.q.dtype != ATTNCHECK_F32 || call.q.shape[2] < 32) return;
    for (int64_t i = 0; i < call.q.shape[2]; ++i) {
      const Row q = row(call.q, 0, 0, i);
      for (int64_t d = 0; d < q.size; ++d) q.set(d, q[d] * call.scale);
    }
  }
};
const RegisteredKernel<ScalesQueryInPlace> kScalesQueryInPlace{
    kKind, "scales-query-in-place",
    "from 32 float32 queries, leaves Q scaled in the caller's memory [from 32x1]"};

struct MaxCarriedOver : Kernel {
  void attend_sequence() override {
    previous_sequence_max = last_max;
    Kernel::attend_sequence();
  }
  void update_softmax(TileRow tile_row, PartialSoftmax& partial) override {
    update_max(partial, previous_sequence_max);
    Kernel::update_softmax(tile_row, partial);
    last_max = partial.max;
  }
  float previous_sequence_max = kHidden;
  float last_max = kHidden;
};
const RegisteredKernel<MaxCarriedOver> kMaxCarriedOver{
    kKind, "max-carried-over", "the running maximum is not reset between sequences [from 1x1]"};

struct TilesOfFirstSequence : DroppedKeysFault {
  Span get_retained_keys() override {
    if (sequence == 0) key_limit = round_up(extent.keys.end + 1, 128);
    return {0, key_limit};
  }
  int64_t key_limit = 0;
};
const RegisteredKernel<TilesOfFirstSequence> kTilesOfFirstSequence{
    kKind, "tiles-of-first-sequence",
    "the first sequence's length sets how many 128-key tiles all get [from 1x129]"};

const RegisteredKernel<Unrepeatable> kUndeclaredUnrepeatable{
    kKind, "undeclared-unrepeatable", "the order of tiles changes from call to call [from 1x65]"};

}  // namespace
}  // namespace attncheck::catalog
