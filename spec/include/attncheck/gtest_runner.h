/* The API behind attncheck/gtest.h. It is C, so that a test program may use any compiler and any
 * GoogleTest. */
#ifndef ATTNCHECK_GTEST_RUNNER_H
#define ATTNCHECK_GTEST_RUNNER_H

#include "attncheck/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct attncheck_test_result {
  int32_t failed;
  int64_t passed_cases;
  const char*
      message; /* Why it did not pass, or the scope of the pass. Valid until the next call. */
} attncheck_test_result;

/* The name of a property, or NULL past the last. */
__attribute__((visibility("default"))) const char* attncheck_property_at(size_t index,
                                                                         int* on_request);

/* Checks one property in this process. */
__attribute__((visibility("default"))) attncheck_test_result
attncheck_run_test(const attncheck_backend* backend, const char* property, const char* where);

/* Replays a token in this process. `declarations` are as for --declare. It fails unless the case
 * is evaluated and passes. */
__attribute__((visibility("default"))) attncheck_test_result
attncheck_run_token(const attncheck_backend* backend, const char* token, const char* declarations);

#ifdef __cplusplus
}
#endif

#endif
