#include "engine/workers/serve.h"

#include <fcntl.h>
#include <malloc.h>

#include <cstdio>
#include <memory>

#include "base/strings.h"
#include "engine/workers/channel.h"
#include "engine/workers/evaluator.h"

namespace attncheck {
namespace {

int report_missing_supervisor() {
  std::fputs("This is a part of the attncheck command, which starts it.\n", stderr);
  return 2;
}

void handle_request(WorkerChannel& channel, InvocationEvaluator& evaluator,
                    CaseGenerator generate_case) {
  switch (channel.request) {
    case WorkerChannel::Request::kConfigure:
      return evaluator.apply_settings(read_message<WorkerSettings>(channel));
    case WorkerChannel::Request::kDiagnose:
      return write_message(channel,
                           evaluator.diagnose_invocation(channel.jobs[0].get_invocation()));
    case WorkerChannel::Request::kEvaluate:
      for (int i = 0; i < channel.job_count; ++i) {
        const Verdict verdict = evaluator.evaluate_invocation(channel.jobs[i].get_invocation());
        channel.outcomes[i].set_verdict(verdict);
        channel.finished_count = i + 1;
        if (verdict.fatal) return;
      }
      for (CaseRequest& request : std::span(channel.case_requests, channel.case_request_count)) {
        ++channel.call_count;  // The time is not the last kernel call's.
        request.generated = generate_case ? generate_case(request, evaluator) : std::nullopt;
      }
  }
}

}  // namespace
}  // namespace attncheck

int attncheck_worker_serve(const attncheck_backend* backend) {
  return attncheck::serve_backend(backend, nullptr);
}

int attncheck::serve_backend(const attncheck_backend* backend, CaseGenerator generate_case) {
  attncheck::WorkerChannel* channel = attncheck::open_channel();
  if (!channel) return attncheck::report_missing_supervisor();
  // A program that the kernel starts must not keep the socket open after a crash.
  fcntl(attncheck::kSocketFd, F_SETFD, FD_CLOEXEC);
  // Releasing large arrays to the OS after each case costs more than evaluating the case.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 256 << 20);
  std::unique_ptr<attncheck::InvocationEvaluator> evaluator;
  try {
    evaluator = std::make_unique<attncheck::InvocationEvaluator>(*backend);
  } catch (const attncheck::InputError& error) {
    return attncheck_worker_refuse(error.what());
  }
  evaluator->backend.on_call = [channel](const attncheck::Problem&) { ++channel->call_count; };
  attncheck::write_message(*channel, evaluator->backend.capabilities.description);
  while (attncheck::yield_to_supervisor())
    attncheck::handle_request(*channel, *evaluator, generate_case);
  return 0;
}

int attncheck_worker_refuse(const char* reason) {
  attncheck::WorkerChannel* channel = attncheck::open_channel();
  if (!channel) return attncheck::report_missing_supervisor();
  channel->has_load_error = true;
  channel->payload.set_string(reason);
  attncheck::yield_to_supervisor();
  return 2;
}
