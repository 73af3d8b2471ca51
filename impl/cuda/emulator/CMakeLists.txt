# Without optimization, emulation takes minutes.
add_compile_options(-O2)

# Targets that link this library include these headers instead of CUDA's.
add_library(attncheck_cuda_emulator STATIC block.cc fiber.cc runtime.cc)
target_include_directories(attncheck_cuda_emulator PUBLIC .)
target_link_libraries(attncheck_cuda_emulator PUBLIC attncheck::abi)

set_source_files_properties(../plugin.cu ../faults/faults.cu PROPERTIES LANGUAGE CXX)
attncheck_bundle_backend(cuda-host SOURCES ../plugin.cu LIBRARIES attncheck_cuda_emulator)
# fiber.cc is instrumented because it must notify AddressSanitizer of each stack switch.
attncheck_bundle_instrumented(cuda-host SOURCES fiber.cc)
attncheck_faulty_cuda_plugin(cuda-host attncheck_cuda_emulator)

attncheck_unit_test(cuda_emulator_test SOURCES emulator_test.cc LIBRARIES attncheck_cuda_emulator)

if(ATTNCHECK_TESTS)
  add_test(NAME cuda_host_conforms COMMAND attncheck check cuda-host --cases 20
    --where "backward=0|kv_len<=300 backward=0|q_len<=300")
  add_test(NAME cuda_host_refuses_bad_arguments
    COMMAND attncheck check cuda-host --property refuses-bad-arguments --cases 20)

  function(expect_caught fault property report)
    add_test(NAME cuda_host_catches_${fault} COMMAND attncheck check
      $<TARGET_FILE:attncheck_faults_cuda-host>:${fault} --property ${property} --fail-fast ${ARGN})
    set_tests_properties(cuda_host_catches_${fault} PROPERTIES PASS_REGULAR_EXPRESSION "${report}")
  endfunction()
  expect_caught(wide-window matches-oracle "replay [^\n]*window_left=")
  expect_caught(page-row matches-oracle "replay [^\n]*page_size=")
  expect_caught(missing-barrier matches-oracle "found [^\n]*nan, but should be")
  expect_caught(illegal-address matches-oracle "found +the process")
  expect_caught(trap matches-oracle "found +running the kernel: a thread executed a trap")
  expect_caught(backward-missing-barrier gradients-match "found +dq[^\n]*nan, but should be")
  expect_caught(softcap-slope gradients-match "replay [^\n]*softcap=" --where "softcap>0 kv_len<=64 q_len<=64")
  expect_caught(atomic-dq gradients-repeatable "does not fail with --declare unrepeatable=dq"
    --where "dtype=f32 batch<=2 heads<=2 q_len<=16 kv_len<=40")
endif()
