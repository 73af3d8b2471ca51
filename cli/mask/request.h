// The options of `attncheck mask`, and the mask that they describe.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "spec/case.h"
#include "spec/mask.h"

namespace attncheck {

// A batch of sequences, specified by either token ids or lengths.
struct SequenceOptions {
  std::vector<std::string> ids;  // a list for each sequence
  std::string lengths;
  int64_t length = 0;
};

struct MaskRequest {
  std::string preset_or_token;  // a preset, a token, or a token's fields
  SequenceOptions target;
  SequenceOptions source;
  int64_t pad_id = 0;
  int64_t past = 0;
  int64_t prefix = -1;
  std::string window;
  bool query_pads = false;

  std::string encoding = "numbers";
  std::string dtype = "f32";
  std::string corner;
  bool scores = false;
  int64_t seed = 0;
  std::string svg_path;
};

struct MaskInstance {
  std::string title;
  Case c;  // the sizes, and the seed of Q and K
  Mask mask;
};

// Throws InputError.
MaskInstance make_mask_instance(const MaskRequest& request);

// Parses "1 2 3", "1,2,3" or "[1, 2, 3]". Throws an InputError that names `option`.
std::vector<int64_t> parse_integers(const std::string& list, const std::string& option);

}  // namespace attncheck
