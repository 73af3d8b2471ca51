attncheck_list_sources(sources *.cc)
add_library(attncheck_generator STATIC ${sources})
# Debian's static RapidCheck library cannot be linked into a shared library, so shared libraries set
# ATTNCHECK_OMITS_RAPIDCHECK.
target_link_libraries(attncheck_generator PUBLIC attncheck_properties
  "$<$<NOT:$<BOOL:$<TARGET_PROPERTY:ATTNCHECK_OMITS_RAPIDCHECK>>>:rapidcheck>")
attncheck_precompile(attncheck_generator <fmt/format.h>)

attncheck_unit_test(generator_test CORE SOURCES generate_test.cc production_design_test.cc
  LIBRARIES attncheck_generator)
if(TARGET attncheck_oracle_torch)
  attncheck_unit_test(oracle_agreement_test SOURCES oracle_agreement_test.cc
    LIBRARIES attncheck_oracle_torch attncheck_generator)
endif()
