if(NOT TARGET DNNL::dnnl OR NOT TARGET OpenMP::OpenMP_CXX)
  return()
endif()

attncheck_bundle_backend(onednn SOURCES onednn.cc graph.cc LIBRARIES DNNL::dnnl OpenMP::OpenMP_CXX)

if(ATTNCHECK_TESTS)
  attncheck_unit_test(onednn_test SOURCES onednn_test.cc LIBRARIES attncheck::abi ${CMAKE_DL_LIBS})
  target_compile_definitions(onednn_test PRIVATE
    ONEDNN_PLUGIN="$<TARGET_FILE:attncheck_backend_onednn>")
  add_dependencies(onednn_test attncheck_backend_onednn)
endif()
attncheck_library_test(check_onednn onednn sdp_decomp_kernel_t)
attncheck_library_test(check_onednn_avx2 onednn sdp_decomp_kernel_t ONEDNN_MAX_CPU_ISA=AVX2)
