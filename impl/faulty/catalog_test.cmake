# Checks every kernel that PLUGIN lists, and fails unless each check exits with STATUS. A kernel
# of the kind `backward` or `dropout` gets only such cases, and TRAINING_OPTIONS in place of OPTION.
#
#   cmake -DATTNCHECK=PROGRAM -DPLUGIN=faulty -DSTATUS=1 -DOPTION=--fail-fast -P catalog_test.cmake
execute_process(COMMAND ${ATTNCHECK} list --json ${PLUGIN}.json
                OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
file(READ ${PLUGIN}.json listing)
string(JSON kernels GET "${listing}" ${PLUGIN})
string(JSON count LENGTH "${kernels}")
math(EXPR last "${count} - 1")
foreach(index RANGE ${last})
  string(JSON name GET "${kernels}" ${index} name)
  string(JSON note GET "${kernels}" ${index} note)
  set(options ${OPTION})
  if(note MATCHES "^(backward|dropout):")
    separate_arguments(options UNIX_COMMAND "${TRAINING_OPTIONS}")
    if(note MATCHES "^dropout:")
      list(APPEND options --where "dropout>0")
    else()
      list(APPEND options --where "backward=1")
    endif()
  elseif(note MATCHES "^production:")
    # Only these properties reach such a fault, and its smallest case is slow to find.
    set(options --property production-shapes,production-gradients --fail-fast --no-shrink)
  endif()
  if(note MATCHES "^(quantized|latent|sparse|rotary):" AND STATUS EQUAL 1)
    list(APPEND options --no-shrink)
  endif()
  execute_process(COMMAND ${ATTNCHECK} check ${PLUGIN}:${name} ${options}
                  RESULT_VARIABLE status OUTPUT_VARIABLE report ERROR_VARIABLE report)
  if(NOT status STREQUAL STATUS)
    message(SEND_ERROR "${PLUGIN}:${name} exited with ${status}, not ${STATUS}\n${report}")
  endif()
endforeach()
