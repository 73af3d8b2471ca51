// models:NAME runs its attention on `naive`, and models:NAME@BACKEND on another bundled backend.
#include <algorithm>
#include <cstdio>
#include <list>

#include "base/strings.h"
#include "impl/library_backend.h"
#include "impl/models/transformer.h"

namespace attncheck::models {
namespace {

const std::vector<ModelSpec>& get_model_specs() {
  static const std::vector<ModelSpec> specs = [] {
    using enum Architecture;
    const auto correct_policy = std::make_shared<ModelPolicy>();
    std::vector<ModelSpec> list = {
        {"attention", "multi-head attention with projections, alone", kAttention, correct_policy},
        {"encoder", "in the style of BERT", kEncoder, correct_policy},
        {"decoder", "in the style of GPT, with a cache", kDecoder, correct_policy},
        {"encoder-decoder", "in the style of T5, with a cache", kEncoderDecoder, correct_policy}};
    for (const ModelSpec& faulty : list_faulty_specs()) list.push_back(faulty);
    return list;
  }();
  return specs;
}

std::string get_takes_string(Architecture architecture) {
  if (architecture < Architecture::kDecoder) return "encoder pad_mask left_pads";
  return format_string("decoder pad_mask left_pads cache chunks reorder{}",
                       architecture == Architecture::kEncoderDecoder ? " source encoded" : "");
}

class LoadedModel {
 public:
  LoadedModel(const ModelSpec& spec, const std::string& kernel_name) {
    try {
      const AttentionKernel& kernel = kernel_.emplace(kernel_name);
      forward_ = make_transformer(spec, kernel);
      version_ = "attention on " + kernel_name;
      takes_ = get_takes_string(spec.architecture) + (kernel.returns_weights ? " weights" : "");
      backend.version = version_.c_str();
      backend.takes = takes_.c_str();
      backend.supports = kernel.dtype == ATTNCHECK_F64 ? "dtype=f64" : "dtype=f32";
      backend.effort = kernel.backend.effort;
    } catch (const InputError& error) {
      unavailable_ = error.what();
      backend.unavailable = unavailable_.c_str();
      backend.takes = "encoder";
    }
  }

  attncheck_backend backend{.size = sizeof backend,
                            .abi_version = ATTNCHECK_ABI_VERSION,
                            .context = this,
                            .model = &kModel};

 private:
  static int32_t run_forward(void* self, const attncheck_model_call* call,
                             attncheck_model_output* output, attncheck_reply* reply) {
    try {
      static_cast<LoadedModel*>(self)->forward_(*call, *output);
      return ATTNCHECK_OK;
    } catch (const std::exception& error) {
      std::snprintf(reply->message, sizeof reply->message, "%s", error.what());
      return ATTNCHECK_ERROR;
    }
  }

  static constexpr attncheck_model kModel{sizeof(attncheck_model), kVocabularySize, 0, run_forward};
  std::optional<AttentionKernel> kernel_;
  ForwardFunction forward_;
  std::string version_, takes_, unavailable_;
};

const attncheck_backend* get_catalog_backend() {
  static const std::string catalog = [] {
    std::string lines;
    for (const ModelSpec& spec : get_model_specs())
      lines += format_string("{}\t{}\n", spec.name, spec.description);
    return lines;
  }();
  static const attncheck_backend backend{
      .size = sizeof backend, .abi_version = ATTNCHECK_ABI_VERSION, .catalog = catalog.c_str()};
  return &backend;
}

const attncheck_backend* find_backend(const std::string& name) {
  static std::list<LoadedModel> loaded_models;
  if (name.empty()) return get_catalog_backend();
  const size_t separator_index = name.find('@');
  const auto spec = std::ranges::find_if(get_model_specs(), [&](const ModelSpec& d) {
    return name.substr(0, separator_index) == d.name;
  });
  if (spec == get_model_specs().end()) return nullptr;
  disable_openmp_spin_wait();
  return &loaded_models
              .emplace_back(*spec, separator_index == std::string::npos
                                       ? "naive"
                                       : name.substr(separator_index + 1))
              .backend;
}

}  // namespace
}  // namespace attncheck::models

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  return attncheck::models::find_backend(name);
}
