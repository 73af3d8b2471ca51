// Faults of kernels that take index lists, a mask of blocks or a mask among draft tokens.
#include "impl/faulty/fault.h"
#include "impl/variants/serving_catalog.h"

namespace attncheck::catalog {
namespace {

constexpr const char* kKind = "sparse";

// A kernel that reads the key that map_index() returns for each entry. It ignores -1.
struct IndexFault : ServingKernel {
  virtual int64_t map_index(int64_t entry) = 0;

  void select_listed_keys(int64_t i, Selection selection) override {
    const Row list = get_index_list(i);
    for (int64_t n = 0; n < list.size; ++n) {
      const int64_t j = map_index(static_cast<int64_t>(list[n]));
      if (j >= 0 && j < extent.kv_len) selection[j] = 1;
    }
  }
};

struct InvalidIndexReadsFirstKey : IndexFault {
  int64_t map_index(int64_t entry) override { return std::max<int64_t>(entry, 0); }
};
const RegisteredServingKernel<InvalidIndexReadsFirstKey> kInvalidIndexReadsFirstKey{
    kKind, "invalid-index-reads-first-key", "clamps an index of -1 to 0"};

struct InvalidIndexWraps : IndexFault {
  int64_t map_index(int64_t entry) override { return entry < 0 ? extent.kv_len - 1 : entry; }
};
const RegisteredServingKernel<InvalidIndexWraps> kInvalidIndexWraps{
    kKind, "invalid-index-wraps", "reads the last slot for an index of -1"};

struct LargeIndexClamped : IndexFault {
  int64_t map_index(int64_t entry) override { return std::min(entry, extent.kv_len - 1); }
};
const RegisteredServingKernel<LargeIndexClamped> kLargeIndexClamped{
    kKind, "large-index-clamped", "clamps an index past the last slot"};

struct IndexZeroInvalid : IndexFault {
  int64_t map_index(int64_t entry) override { return entry == 0 ? -1 : entry; }
};
const RegisteredServingKernel<IndexZeroInvalid> kIndexZeroInvalid{kKind, "index-zero-invalid",
                                                                  "ignores the index 0"};

struct IndicesIn16Bits : IndexFault {
  int64_t map_index(int64_t entry) override {
    return entry < extent.kv_len ? static_cast<int16_t>(entry) : -1;
  }
};
const RegisteredServingKernel<IndicesIn16Bits> kIndicesIn16Bits{
    kKind, "indices-in-16-bits", "stores each index in 16 signed bits"};

struct ListEndsAtInvalidIndex : ServingKernel {
  Row get_index_list(int64_t i) override {
    Row list = ServingKernel::get_index_list(i);
    int64_t count = 0;
    while (count < list.size && list[count] >= 0) ++count;
    list.size = count;
    return list;
  }
};
const RegisteredServingKernel<ListEndsAtInvalidIndex> kListEndsAtInvalidIndex{
    kKind, "list-ends-at-invalid-index", "stops at the first invalid entry of a list"};

struct ListTailDropped : ServingKernel {
  Row get_index_list(int64_t i) override {
    Row list = ServingKernel::get_index_list(i);
    if (list.size > 64) list.size = round_down(list.size, 64);
    return list;
  }
};
const RegisteredServingKernel<ListTailDropped> kListTailDropped{
    kKind, "list-tail-dropped", "reads a long list only in whole tiles of 64 entries"};

struct ListOfFirstQuery : ServingKernel {
  Row get_index_list(int64_t i) override {
    return ServingKernel::get_index_list(round_down(i, tiling.queries));
  }
};
const RegisteredServingKernel<ListOfFirstQuery> kListOfFirstQuery{
    kKind, "list-of-first-query", "gives a block of queries the list of its first one"};

struct ListAssumedSorted : ServingKernel {
  void select_listed_keys(int64_t i, Selection selection) override {
    const Row list = get_index_list(i);
    for (int64_t n = 0, previous = -1; n < list.size; ++n) {
      const auto j = static_cast<int64_t>(list[n]);
      if (j > previous && j < extent.kv_len) selection[previous = j] = 1;
    }
  }
};
const RegisteredServingKernel<ListAssumedSorted> kListAssumedSorted{
    kKind, "list-assumed-sorted", "ignores an index that is below an earlier one"};

struct InvalidFirstTileGivesNan : ServingKernel {
  void write_output(int64_t i, const PartialSoftmax& total) override {
    bool is_tile_invalid = call.indices.shape[3] > 16 && total.sum != 0;
    for (int64_t n = 0; is_tile_invalid && n < 16; ++n) is_tile_invalid = get_index_list(i)[n] < 0;
    ServingKernel::write_output(i, {total.max, is_tile_invalid ? NAN : total.sum, total.out});
  }
};
const RegisteredServingKernel<InvalidFirstTileGivesNan> kInvalidFirstTileGivesNan{
    kKind, "invalid-first-tile-gives-nan",
    "gives NaN where a list starts with 16 invalid entries and has a valid one"};

struct EmptyListIsDense : ServingKernel {
  void select_listed_keys(int64_t i, Selection selection) override {
    ServingKernel::select_listed_keys(i, selection);
    if (std::ranges::count(selection, 1) == 0) std::ranges::fill(selection, 1);
  }
};
const RegisteredServingKernel<EmptyListIsDense> kEmptyListIsDense{
    kKind, "empty-list-is-dense", "attends to every key where a list has no valid entry"};

struct ListsIgnoreCausal : ServingKernel {
  void attend_batch() override {
    if (call.indices.data) call.causal = 0;
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<ListsIgnoreCausal> kListsIgnoreCausal{
    kKind, "lists-ignore-causal", "does not apply the causal rule to listed keys"};

struct PartialBlockDropped : ServingKernel {
  void select_blocks(int64_t i, Selection selection) override {
    ServingKernel::select_blocks(i, selection);
    if (extent.kv_len > call.kv_block)
      std::ranges::fill(selection.last(extent.kv_len % call.kv_block), 0);
  }
};
const RegisteredServingKernel<PartialBlockDropped> kPartialBlockDropped{
    kKind, "partial-block-dropped", "rounds the number of key blocks down"};

struct BlockRowOfTile : ServingKernel {
  void select_blocks(int64_t, Selection selection) override {
    ServingKernel::select_blocks(block.begin, selection);
  }
};
const RegisteredServingKernel<BlockRowOfTile> kBlockRowOfTile{
    kKind, "block-row-of-tile", "reads one row of the block mask for each tile of queries"};

struct BlockMaskByKvHead : ServingKernel {
  void select_blocks(int64_t i, Selection selection) override {
    const int64_t own_head = std::exchange(head, kv_head);
    ServingKernel::select_blocks(i, selection);
    head = own_head;
  }
};
const RegisteredServingKernel<BlockMaskByKvHead> kBlockMaskByKvHead{
    kKind, "block-mask-by-kv-head", "indexes the block mask by the key head"};

struct TreeReadAsChain : ServingKernel {
  void select_ancestors(int64_t i, Selection selection) override {
    std::fill_n(selection.begin(),
                extent.keys.end - extent.queries.end + std::min(i + 1, extent.queries.end), 1);
  }
};
const RegisteredServingKernel<TreeReadAsChain> kTreeReadAsChain{
    kKind, "tree-read-as-chain", "lets a draft token see all earlier draft tokens"};

struct TreeIn32Bits : ServingKernel {
  void select_ancestors(int64_t i, Selection selection) override {
    ServingKernel::select_ancestors(i, selection);
    for (int64_t node = 32; node < extent.queries.end; ++node)
      selection[extent.keys.end - extent.queries.end + node] = 0;
  }
};
const RegisteredServingKernel<TreeIn32Bits> kTreeIn32Bits{
    kKind, "tree-in-32-bits", "stores a draft token's ancestors in 32 bits"};

struct TreeOfFirstSequence : ServingKernel {
  void attend_batch() override {
    call.tree_mask.stride[0] = 0;
    ServingKernel::attend_batch();
  }
};
const RegisteredServingKernel<TreeOfFirstSequence> kTreeOfFirstSequence{
    kKind, "tree-of-first-sequence", "gives every sequence the first one's tree"};

}  // namespace
}  // namespace attncheck::catalog
