#include "engine/workers/channel.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

#include <cerrno>
#include <nlohmann/json.hpp>

#include "base/strings.h"

namespace attncheck {

static void to_json(nlohmann::json& value, const Constraint& constraint) {
  value = constraint.to_string();
}
static void from_json(const nlohmann::json& value, Constraint& constraint) {
  constraint = Constraint(value.get<std::string>(), kMaxPayloadBytes);
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(BackendDescription, version, takes, supports, declares, variants,
                                   unavailable, catalog, effort, timeout, runnable, target_type,
                                   unpassed_parameters, copies, interface, local_span)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WeightMap, sequence, head, first_query, first_key, queries, keys,
                                   call, expected, observed, differs, compares_passes)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Diagnosis, weights, cause, declaration, picture,
                                   is_cause_generic)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Contract, takes, supports, declares, interface)

static void to_json(nlohmann::json& value, const std::optional<Contract>& contract) {
  if (contract) value = *contract;
}
static void from_json(const nlohmann::json& value, std::optional<Contract>& contract) {
  if (!value.is_null()) contract = value.get<Contract>();
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(WorkerSettings, declarations, allowed_calls, record_directory,
                                   contract, saved_call_path)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(SearchPlan, target_type, spaces, allowed_calls)

void WorkerChannel::Job::set_invocation(const TestInvocation& invocation) {
  property.set_string(invocation.property);
  c = invocation.c;
}

void WorkerChannel::Outcome::set_verdict(const Verdict& verdict) {
  status = verdict.status;
  fatal = verdict.fatal;
  margin = verdict.margin;
  last_call = verdict.last_call;
  is_zero_output = verdict.is_zero_output;
  stated_precision = verdict.stated_precision;
  compile_seconds = verdict.compile_seconds;
  seconds = verdict.seconds;
  is_inapplicable = verdict.is_inapplicable;
  failure_type = verdict.kind.type;
  error_signature.set_string(verdict.kind.error_signature);
  path.set_string(verdict.path);
  message.set_string(verdict.message);
}

Verdict WorkerChannel::Outcome::get_verdict() const {
  Verdict verdict{
      status,    failure_type,   message.get_string(), margin,          path.get_string(), fatal,
      last_call, is_zero_output, stated_precision,     compile_seconds, is_inapplicable};
  verdict.seconds = seconds;
  verdict.kind.error_signature = error_signature.get_string();
  return verdict;
}

// CBOR preserves NaN, and any bytes in a string.
template <class Message>
void write_message(WorkerChannel& channel, const Message& message) {
  std::string bytes;
  nlohmann::json::to_cbor(nlohmann::json(message), bytes);
  if (bytes.size() > kMaxPayloadBytes) {
    throw InputError(format_string("the constraints and the ledger expand to over {} MiB",
                                   kMaxPayloadBytes >> 20));
  }
  channel.payload.set_string(bytes);
}

template <class Message>
Message read_message(const WorkerChannel& channel) {
  return nlohmann::json::from_cbor(channel.payload.get_string()).get<Message>();
}

template void write_message(WorkerChannel&, const BackendDescription&);
template BackendDescription read_message(const WorkerChannel&);
template void write_message(WorkerChannel&, const Diagnosis&);
template Diagnosis read_message(const WorkerChannel&);
template void write_message(WorkerChannel&, const WorkerSettings&);
template WorkerSettings read_message(const WorkerChannel&);
template void write_message(WorkerChannel&, const SearchPlan&);
template SearchPlan read_message(const WorkerChannel&);

WorkerChannel* open_channel() {
  void* shared =
      mmap(nullptr, sizeof(WorkerChannel), PROT_READ | PROT_WRITE, MAP_SHARED, kChannelFd, 0);
  return shared == MAP_FAILED ? nullptr : static_cast<WorkerChannel*>(shared);
}

bool yield_to_supervisor() {
  char byte = 0;
  if (send(kSocketFd, &byte, 1, MSG_NOSIGNAL) != 1) return false;
  ssize_t received = 0;
  while ((received = read(kSocketFd, &byte, 1)) < 0 && errno == EINTR) {
  }
  return received == 1;
}

}  // namespace attncheck
