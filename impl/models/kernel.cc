#include "impl/models/kernel.h"

#include <dlfcn.h>

#include <filesystem>

#include "base/strings.h"
#include "harness/backend.h"
#include "spec/dtype.h"

namespace attncheck::models {
namespace {

const attncheck_backend& load_bundled_backend(const std::string& name) {
  Dl_info library_info{};
  dladdr(reinterpret_cast<void*>(&load_bundled_backend), &library_info);
  const auto path = std::filesystem::path(library_info.dli_fname).replace_filename(name + ".so");
  if (!std::filesystem::exists(path))
    throw InputError(format_string("there is no bundled backend '{}'; see 'attncheck list'", name));
  return load_plugin(path, "");
}

}  // namespace

AttentionKernel::AttentionKernel(const std::string& name) : backend(load_bundled_backend(name)) {
  if (backend.unavailable) throw InputError(backend.unavailable);
  const BackendCapabilities capabilities(read_description(backend));
  for (const auto& [candidate_dtype, candidate_mask_dtype] : {std::pair{Dtype::kF64, Dtype::kF64},
                                                              {Dtype::kF32, Dtype::kF32},
                                                              {Dtype::kF32, Dtype::kF16}}) {
    Case c{
        .heads = kHeads, .mask_dtype = candidate_mask_dtype, .spelling = MaskEncoding::kAdditive};
    get_field("head_dim").set_value(c, kHeadDim);
    c.dtype = c.k_dtype = c.v_dtype = c.out_dtype = candidate_dtype;
    if (!backend.run || !capabilities.supported.is_satisfied_by(c)) continue;
    dtype = get_dtype_info(candidate_dtype).code;
    mask_dtype = get_dtype_info(candidate_mask_dtype).code;
    c.weights = true;
    returns_weights = capabilities.supported.is_satisfied_by(c);
    return;
  }
  throw InputError(format_string("{} is not a kernel that takes an additive mask", name));
}

void AttentionKernel::run_attention(const attncheck_call& call) const {
  attncheck_reply reply{.size = sizeof reply};
  if (backend.run(backend.context, &call, &reply) != ATTNCHECK_OK)
    throw std::runtime_error(format_string("the attention kernel failed: {}", reply.message));
}

}  // namespace attncheck::models
