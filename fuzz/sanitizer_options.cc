// Defaults for the programs that link the sanitizer runtimes. ASAN_OPTIONS and UBSAN_OPTIONS
// override them.

// NOLINTBEGIN(bugprone-reserved-identifier)
extern "C" {

// Leak detection is off because libraries under test never free their caches. A large quarantine
// would cause page faults in every case. CUDA maps memory into the shadow gap.
__attribute__((visibility("default"))) const char* __asan_default_options() {
  return "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=6:protect_shadow_gap=0:"
         "detect_odr_violation=0:handle_abort=1:allow_addr2line=1:"
         "stack_trace_format='    #%n %f %S'";
}

__attribute__((visibility("default"))) const char* __ubsan_default_options() {
  return "print_stacktrace=1";
}
}
// NOLINTEND(bugprone-reserved-identifier)
