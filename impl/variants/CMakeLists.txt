# An object library, so that its entry point is linked into each plugin that uses it.
add_library(attncheck_catalog OBJECT catalog.cc)
target_link_libraries(attncheck_catalog PUBLIC attncheck_tiled)

attncheck_bundle_backend(variant SOURCES variants.cc tensor_core.cc training_variants.cc
  serving_variants.cc
  LIBRARIES attncheck_catalog)

attncheck_unit_test(tensor_core_test SOURCES tensor_core_test.cc LIBRARIES attncheck_oracle)
