add_library(attncheck_abi INTERFACE)
add_library(attncheck::abi ALIAS attncheck_abi)
target_include_directories(attncheck_abi INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:include>)

add_library(attncheck_spec STATIC
  constraint.cc conventions.cc derived_fields.cc encoded_inputs.cc encoded_recipes.cc fields.cc
  gradient_recipes.cc mask.cc mask_recipes.cc noise.cc prover.cc quantization.cc select.cc solver.cc
  sparse_recipes.cc stored_fields.cc symmetry.cc token.cc traits.cc value_recipes.cc)
target_link_libraries(attncheck_spec PUBLIC attncheck::abi attncheck_base PRIVATE hwy::hwy)
attncheck_precompile(attncheck_spec <fmt/format.h>)
attncheck_dispatch_at_run_time(noise.cc)
# Tensors must have the same bits everywhere, with or without fused multiply-add.
target_compile_options(attncheck_spec PUBLIC -ffp-contract=off)

attncheck_unit_test(spec_test CORE
  SOURCES constraint_test.cc dtype_test.cc encoded_inputs_test.cc half_test.cc mask_test.cc
    prover_test.cc recipes_test.cc token_test.cc
  LIBRARIES attncheck_spec hwy::hwy)
