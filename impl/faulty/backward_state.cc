// Backward passes with a race, or with state that outlives a call.
#include <array>
#include <utility>
#include <vector>

#include "impl/faulty/training_fault.h"

namespace attncheck::catalog {
namespace {

struct DeltaRace : TrainingKernel {
  void differentiate_batch() override {
    static uint32_t call_count = 0;
    is_early = call.q.shape[2] > 32 && ++call_count % 3 == 0;
    TrainingKernel::differentiate_batch();
  }
  float compute_delta(int64_t i) override {
    return is_early && i + 1 == extent.q_len ? 0 : TrainingKernel::compute_delta(i);
  }
  bool is_early = false;
};
const BackwardFault<DeltaRace> kDeltaRace{
    "backward-delta-race",
    "past 32 queries, every third call computes delta before dout's last row arrives"};

struct LseInSharedWorkspace : TrainingKernel {
  float& get_workspace_element(int64_t i) {
    static std::vector<float> workspace;
    const auto index =
        static_cast<size_t>(get_row_offset(call.saved_lse, get_query_row(call.saved_lse, i)));
    if (index >= workspace.size()) workspace.resize(index + 1);
    return workspace[index];
  }
  void save_lse(int64_t i, const PartialSoftmax& total) override {
    get_workspace_element(i) = total.sum == 0 ? INFINITY : total.max + std::log(total.sum);
  }
  float load_lse(int64_t i) override { return get_workspace_element(i); }
};
const BackwardFault<LseInSharedWorkspace> kLseInSharedWorkspace{
    "backward-lse-in-shared-workspace",
    "the log-sum-exp is saved in a workspace that the next forward pass overwrites [from 1x1]"};

template <class T, T attncheck_call::* Field>
struct OptionOfLatestForwardPass : TrainingKernel {
  void attend_batch() override {
    static T latest_value{};
    if (!call.is_backward) latest_value = call.*Field;
    call.*Field = latest_value;
    TrainingKernel::attend_batch();
  }
};
const BackwardFault<OptionOfLatestForwardPass<double, &attncheck_call::scale>> kLatestScale{
    "backward-latest-scale", "uses the scale of the latest forward pass [from 1x1]"};
const BackwardFault<OptionOfLatestForwardPass<int64_t, &attncheck_call::window_left>> kLatestWindow{
    "backward-latest-window", "uses the window of the latest forward pass [from 1x2]"};
const BackwardFault<OptionOfLatestForwardPass<double, &attncheck_call::softcap>> kLatestSoftcap{
    "backward-latest-softcap", "uses the softcap of the latest forward pass [from 1x1]"};

struct DqWorkspaceNotCleared : TrainingKernel {
  static inline std::vector<float> workspace;

  void differentiate_batch() override {
    static std::array<int64_t, 4> previous_shape{};
    const auto shape = std::to_array(call.q.shape);
    if (std::exchange(previous_shape, shape) != shape) workspace.assign(get_head_dim(), 0);
    TrainingKernel::differentiate_batch();
  }
  void write_query_gradient(int64_t i) override {
    float* dq = get_query_gradient(i).dq;
    for (int64_t d = 0; sequence + head == 0 && i == 16 && d < get_head_dim(); ++d)
      dq[d] = workspace[d] += dq[d];
    TrainingKernel::write_query_gradient(i);
  }
};
const BackwardFault<DqWorkspaceNotCleared> kDqWorkspaceNotCleared{
    "backward-dq-workspace-not-cleared",
    "a row of dQ's accumulator is cleared only when Q's shape changes [from 17x1]"};

const BackwardFault<VaryingTileOrder> kUndeclaredUnrepeatable{
    "backward-undeclared-unrepeatable",
    "dQ's tiles are summed in an order that changes from call to call [from 1x129]"};

struct VaryingHeadOrder : TrainingKernel {
  void differentiate_batch() override {
    static uint32_t call_count = 0;
    is_reversed = ++call_count % 2 == 0;
    TrainingKernel::differentiate_batch();
  }
  void differentiate_head() override {
    const int64_t loop_head = head;
    if (is_reversed) head = (2 * kv_head + 1) * get_group_size() - 1 - head;
    TrainingKernel::differentiate_head();
    head = loop_head;
  }
  bool is_reversed = false;
};
const BackwardFault<VaryingHeadOrder> kVaryingHeadOrder{
    "backward-unrepeatable-dk",
    "declares only dQ unrepeatable, but sums a group's dK and dV in a varying order [from 1x1]",
    {.declares = "unrepeatable=dq,dmask"}};

}  // namespace
}  // namespace attncheck::catalog
