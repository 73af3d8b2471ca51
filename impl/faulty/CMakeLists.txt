attncheck_bundle_backend(faulty
  SOURCES empty.cc hidden.cc tails.cc one_key.cc strides.cc geometry.cc options.cc width.cc range.cc
          precision.cc state.cc arguments.cc packed.cc paged.cc append.cc modifiers.cc outputs.cc
          backward_strides.cc backward_memory.cc backward_tails.cc backward_precision.cc
          backward_options.cc backward_state.cc dropout.cc production.cc
          quantized.cc latent.cc sparse.cc rotary.cc
  LIBRARIES attncheck_catalog)
attncheck_precompile(attncheck_backend_faulty)

function(attncheck_catalog_test name plugin status option training_options)
  add_test(NAME ${name}
    COMMAND ${CMAKE_COMMAND} -DATTNCHECK=$<TARGET_FILE:attncheck> -DPLUGIN=${plugin}
            -DSTATUS=${status} -DOPTION=${option} -DTRAINING_OPTIONS=${training_options}
            -P ${CMAKE_CURRENT_SOURCE_DIR}/catalog_test.cmake)
endfunction()

# Disabled under a sanitizer, which would report the memory faults itself and take many minutes.
if(ATTNCHECK_TESTS AND NOT CMAKE_CXX_FLAGS_RELEASE MATCHES "-fsanitize")
  attncheck_catalog_test(faults_are_caught faulty 1 --fail-fast "--fail-fast --no-shrink")
  attncheck_catalog_test(variants_pass variant 0 --cases=50 --cases=6)
endif()
attncheck_bundle_instrumented(faulty LIBRARIES attncheck_tiled_instrumented)
if(ATTNCHECK_CAN_FUZZ)
  attncheck_precompile(attncheck_backend_faulty_instrumented)
endif()
