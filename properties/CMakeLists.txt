attncheck_list_sources(sources *.cc diagnosis/*.cc dropout/*.cc gradient/*.cc kernel/*.cc
  mask_builder/*.cc model/*.cc production/*.cc user_calls/*.cc)
add_library(attncheck_properties STATIC ${sources})
target_link_libraries(attncheck_properties PUBLIC attncheck_harness)
attncheck_precompile(attncheck_properties <fmt/format.h>)

attncheck_unit_test(properties_test CORE
  SOURCES diagnosis/diagnosis_test.cc production/production_shapes_test.cc
  LIBRARIES attncheck_properties)
if(ATTNCHECK_TESTS)
  add_dependencies(properties_test attncheck_backend_faulty)
  target_compile_definitions(properties_test PRIVATE
    ATTNCHECK_FAULTY_PLUGIN="$<TARGET_FILE:attncheck_backend_faulty>")
endif()
