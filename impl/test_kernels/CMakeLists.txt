# Plugins for the command's tests and for fuzz/measure. They are not installed.
foreach(name misbehaving needles odd)
  add_library(${name} MODULE ${name}.cc)
  set_target_properties(${name} PROPERTIES PREFIX "")
endforeach()
target_link_libraries(misbehaving PRIVATE attncheck_catalog)
target_link_libraries(needles PRIVATE attncheck_catalog)
target_link_libraries(odd PRIVATE attncheck::abi)
attncheck_instrumented_copy(needles LIBRARIES attncheck_tiled_instrumented)
