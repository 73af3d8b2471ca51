# Copies the kernel's source into patched_dir and injects faults into the copy, so that the example
# kernel needs no hooks. faults.cu names the faults, and enables one for each call.
set(patched_dir ${CMAKE_CURRENT_BINARY_DIR}/patched)
set(patched_files sequence kernels backward launch)
foreach(file IN LISTS patched_files)
  file(READ ${file}.cuh source_of_${file})
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${file}.cuh)
endforeach()

function(inject_fault file original replacement)
  string(FIND "${source_of_${file}}" "${original}" first)
  string(FIND "${source_of_${file}}" "${original}" last REVERSE)
  if(first EQUAL -1 OR NOT first EQUAL last)
    message(FATAL_ERROR "faults/patches.cmake needs one match in ${file}.cuh for: ${original}")
  endif()
  string(REPLACE "${original}" "${replacement}" patched "${source_of_${file}}")
  set(source_of_${file} "${patched}" PARENT_SCOPE)
endfunction()

inject_fault(sequence
  "span.clamp_begin(pos - call.window_left)"
  "span.clamp_begin(pos - call.window_left - has_fault(call, kWideWindow))")
inject_fault(sequence
  "kv_head, j % page_size};"
  "kv_head, has_fault(call, kPageRow) ? j & (page_size - 1) : j % page_size};")
inject_fault(kernels
  "__syncthreads();  // The new contents are complete."
  "if (!has_fault(call_, kMissingBarrier)) __syncthreads();")
inject_fault(sequence
  "call.kv_begin ? call.kv_begin[b] : 0"
  "(has_fault(call, kIllegalAddress) ? call.kv_end : call.kv_begin) ? call.kv_begin[b] : 0")
inject_fault(kernels
  "initialize_rows();"
  "if (has_fault(call_, kTrap) && plan_.v_dim > plan_.head_dim) __trap(); initialize_rows();")
inject_fault(backward
  "__syncthreads();  // The factors of dq are complete."
  "if (!has_fault(call, kBackwardMissingBarrier)) __syncthreads();")
inject_fault(backward
  "slope *= 1 - ratio * ratio;"
  "if (!has_fault(call, kSoftcapSlope)) slope *= 1 - ratio * ratio;")
inject_fault(backward
  "for (int tile = keys.begin; tile < keys.end; tile += kTilePairs)"
  "for (int tile = keys.begin; tile < keys.end && !has_atomic_dq(call); tile += kTilePairs)")
inject_fault(backward
  "dv.set_thread_factor(pair.weight);"
  "dv.set_thread_factor(pair.weight);
    if (has_atomic_dq(call) && pair.weight != 0) {
      add_to_dq(call, sequence.b, get_head(r), r / group, pair.dot_gradient,
                sequence.get_key_row(call.k, kv_head, j));
    }")

foreach(file IN LISTS patched_files)
  file(CONFIGURE OUTPUT ${patched_dir}/${file}.cuh CONTENT "${source_of_${file}}" @ONLY)
endforeach()
