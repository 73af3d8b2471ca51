#include "impl/variants/catalog.h"

#include <string>
#include <vector>

#include "attncheck/kernel.h"

namespace attncheck::catalog {
namespace {

struct CatalogEntry {
  std::string name;
  attncheck_backend backend;
};

struct Catalog {
  std::vector<CatalogEntry> entries;
  std::string listing;
};

// Constructed on first use, since kernels in other files register during static initialization.
Catalog& get_catalog() {
  static Catalog catalog;
  return catalog;
}

int32_t run_kernel(void* attention_function, const attncheck_call* call, attncheck_reply* reply) {
  return run_catching(reinterpret_cast<AttentionFunction>(attention_function), *call, *reply);
}

const attncheck_backend* find_backend(const std::string& name) {
  static const attncheck_backend catalog_backend{.size = sizeof(attncheck_backend),
                                                 .abi_version = ATTNCHECK_ABI_VERSION,
                                                 .catalog = get_catalog().listing.c_str()};
  for (const CatalogEntry& entry : get_catalog().entries) {
    if (entry.name == name) return &entry.backend;
  }
  return name.empty() ? &catalog_backend : nullptr;
}

}  // namespace

void register_kernel(const char* kind, const char* name, const char* description,
                     const KernelOptions& options, AttentionFunction attention_function) {
  get_catalog().entries.push_back({name,
                                   {.size = sizeof(attncheck_backend),
                                    .abi_version = ATTNCHECK_ABI_VERSION,
                                    .takes = options.takes,
                                    .supports = options.supports,
                                    .declares = options.declares,
                                    .effort = options.effort,
                                    .timeout = options.timeout,
                                    .context = reinterpret_cast<void*>(attention_function),
                                    .run = run_kernel}});
  get_catalog().listing += std::string(name) + '\t' + kind + ": " + description + '\n';
}

}  // namespace attncheck::catalog

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  return attncheck::catalog::find_backend(name);
}
