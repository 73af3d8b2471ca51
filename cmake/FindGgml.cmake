# Defines Ggml::Ggml, the CPU part of ggml. ggml's own package file is not used: it links every
# device backend that was built, Vulkan among them.
find_path(Ggml_INCLUDE_DIR ggml-cpu.h)
find_library(Ggml_CPU_LIBRARY ggml-cpu)
find_library(Ggml_BASE_LIBRARY ggml-base)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(Ggml
  REQUIRED_VARS Ggml_CPU_LIBRARY Ggml_BASE_LIBRARY Ggml_INCLUDE_DIR)

if(Ggml_FOUND AND NOT TARGET Ggml::Ggml)
  add_library(Ggml::Ggml INTERFACE IMPORTED)
  target_include_directories(Ggml::Ggml INTERFACE ${Ggml_INCLUDE_DIR})
  target_link_libraries(Ggml::Ggml INTERFACE ${Ggml_CPU_LIBRARY} ${Ggml_BASE_LIBRARY})
endif()
