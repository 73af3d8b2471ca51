include(faults/patches.cmake)

# Builds the kernel with injected faults, outside backends/ so that `check` omits it by default.
function(attncheck_faulty_cuda_plugin name)
  set(target attncheck_faults_${name})
  add_library(${target} MODULE ${PROJECT_SOURCE_DIR}/impl/cuda/faults/faults.cu)
  target_include_directories(${target} PRIVATE ${patched_dir})
  target_link_libraries(${target} PRIVATE attncheck::abi ${ARGN})
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${ATTNCHECK_LIB_DIR}/cuda-faults)
endfunction()

add_subdirectory(emulator)

if(ATTNCHECK_LIBRARY_BACKENDS)
  # Later GPUs compile the PTX of sm_90.
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT ATTNCHECK_LIBRARY_BACKENDS OR NOT CMAKE_CUDA_COMPILER)
  attncheck_bundle_backend(cuda SOURCES unavailable.cc)
  return()
endif()

enable_language(CUDA)
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
# Lets compute-sanitizer report source line numbers.
add_compile_options(-lineinfo)
attncheck_bundle_backend(cuda SOURCES plugin.cu)
attncheck_faulty_cuda_plugin(cuda)
