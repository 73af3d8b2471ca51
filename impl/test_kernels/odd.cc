// Backends for the CLI tests, with faults in loading and replying rather than in arithmetic.
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>

#include "attncheck/kernel.h"

namespace {

int32_t return_malformed_error(void* /*context*/, const attncheck_call* /*call*/,
                               attncheck_reply* reply) {
  std::strcpy(reply->path, "<b>\xff");
  std::strcpy(reply->message,
              "<script>&\"]]> 100% \x1b[31m\x01 \xff\xc3 \xef\xbf\xbf caf\xc3\xa9 */ \\\r\n"
              " \n</pre>\n\n# second");
  return ATTNCHECK_ERROR;
}

int32_t return_unsupported(void* /*context*/, const attncheck_call* /*call*/,
                           attncheck_reply* /*reply*/) {
  return ATTNCHECK_UNSUPPORTED;
}

// Simulates a timeout on an overloaded machine. The directory "stalled" prevents later processes
// from blocking.
int32_t block_first_call(void* context, const attncheck_call* call, attncheck_reply* reply) {
  if (mkdir("stalled", S_IRWXU) == 0) pause();
  return return_unsupported(context, call, reply);
}

// With one key, the output is V.
int32_t copy_value(void* /*context*/, const attncheck_call* call, attncheck_reply* /*reply*/) {
  for (int64_t i = 0; i < call->q.shape[2]; ++i)
    attncheck::row(call->out, 0, 0, i).set(0, attncheck::row(call->v, 0, 0, 0)[0]);
  return ATTNCHECK_OK;
}

int32_t report_tf32_precision(void* context, const attncheck_call* call, attncheck_reply* reply) {
  reply->precision = ATTNCHECK_TF32;
  return copy_value(context, call, reply);
}

}  // namespace

const attncheck_backend* attncheck_get_backend(const char* name) {
  static attncheck_backend backend = {.size = sizeof(attncheck_backend),
                                      .abi_version = ATTNCHECK_ABI_VERSION,
                                      .version = "<i>\x02\xfe",
                                      .takes = "all",
                                      .run = return_malformed_error};
  const auto is_named = [name](const char* other) { return std::strcmp(name, other) == 0; };
  if (is_named("declines")) backend.run = return_unsupported;
  if (is_named("stalls-once")) backend.run = block_first_call;
  if (is_named("states-tf32") || is_named("copies-output")) {
    backend.version = nullptr;
    backend.takes = "strides";
    backend.supports = "batch=1 heads=1 kv_len=1 head_dim=1 scores=flat values=positive";
    backend.run = is_named("states-tf32") ? report_tf32_precision : copy_value;
    backend.copies = is_named("copies-output") ? ATTNCHECK_COPIES_OUTPUT : 0;
  }
  if (is_named("future")) backend.abi_version = ATTNCHECK_ABI_VERSION + 1;
  if (is_named("misspelt")) backend.takes = "casual";
  if (is_named("aborts")) __builtin_trap();
  return &backend;
}
