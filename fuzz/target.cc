// attncheck-fuzzer: the libFuzzer target. An input is a token. It runs standalone, where a failure
// aborts the process, or under `attncheck fuzz`, to which it reports every verdict.
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "base/strings.h"
#include "fuzz/features.h"
#include "fuzz/mutator.h"
#include "fuzz/supervisor_protocol.h"
#include "generator/case_generator.h"
#include "generator/generate.h"
#include "harness/backend.h"

namespace attncheck::fuzz {
namespace {

// libFuzzer clears this section before each input, and reads it afterwards.
__attribute__((used, aligned(64), section("__libfuzzer_extra_counters"))) uint8_t counters[1 << 15];

std::string get_environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

std::unique_ptr<Backend> load_backend(bool is_supervised) {
  std::string plugin = get_environment_variable("ATTNCHECK_PLUGIN");
  if (plugin.empty() && is_supervised) return nullptr;
  // Fuzzing services set no environment variables, so the default plugin is EXECUTABLE.so.
  if (plugin.empty()) plugin = std::filesystem::read_symlink("/proc/self/exe").string() + ".so";
  if (!std::filesystem::exists(plugin))
    throw InputError(
        format_string("there is no {}; set ATTNCHECK_PLUGIN to a plugin's path", plugin));
  auto backend = std::make_unique<Backend>(
      load_plugin(std::filesystem::absolute(plugin), get_environment_variable("ATTNCHECK_KERNEL")),
      get_environment_variable("ATTNCHECK_DECLARE"));
  const BackendDescription& description = backend->capabilities.description;
  if (!description.unavailable.empty()) throw InputError(description.unavailable);
  if (!description.runnable)
    throw InputError("set ATTNCHECK_KERNEL to one of the plugin's kernels");
  return backend;
}

std::vector<PropertySearchSpace> read_planned_search_spaces(const WorkerChannel& channel) {
  const auto plan = read_message<SearchPlan>(channel);
  std::vector<PropertySearchSpace> search_spaces;
  search_spaces.reserve(plan.spaces.size());
  for (const auto& [name, space] : plan.spaces)
    search_spaces.push_back(
        {&get_property(name, plan.target_type), space, plan.allowed_calls.at(name)});
  return search_spaces;
}

std::vector<PropertySearchSpace> make_default_search_spaces(
    const BackendCapabilities& capabilities) {
  const Constraint where(get_environment_variable("ATTNCHECK_WHERE"));
  std::vector<PropertySearchSpace> search_spaces;
  for (const Property* p : get_properties(capabilities.description.target_type)) {
    if (p->tier != Tier::kOnRequest && check_applicability(*p, capabilities, where).reason.empty())
      search_spaces.push_back({p, make_search_space(*p, capabilities, where), where});
  }
  if (search_spaces.empty())
    throw InputError("no case that the backend supports satisfies ATTNCHECK_WHERE");
  return search_spaces;
}

class FuzzTarget {
 public:
  FuzzTarget()
      : channel_(get_environment_variable(kSupervisedVariable).empty() ? nullptr : open_channel()),
        backend_(load_backend(channel_ != nullptr)),
        mutator(channel_ ? read_planned_search_spaces(*channel_)
                         : make_default_search_spaces(backend_->capabilities)) {}

  // Returns whether `invocation` may be added to the corpus.
  bool run_invocation(const TestInvocation& invocation) {
    if (channel_) record_running_token(invocation);
    Verdict verdict;
    if (backend_) {
      const PropertySearchSpace& property_space = mutator.get_search_space(invocation);
      backend_->allowed = property_space.allowed;
      verdict = evaluate_property(*property_space.property, invocation.c, *backend_);
    }
    if (channel_) {
      verdict = report_invocation(invocation, verdict);
    } else if (verdict.is_failed()) {
      std::fprintf(stderr, "FAILED %s\n%s\n", make_token({invocation}).c_str(),
                   escape_workflow_commands(verdict.message).c_str());
      std::abort();
    }
    mutator.record_comparisons(invocation, rng_);
    mark_features(invocation, verdict, counters);
    return !verdict.is_failed();
  }

 private:
  // Uses a single write, padded with spaces that the parser ignores, so the file is always valid.
  void record_running_token(const TestInvocation& invocation) {
    std::string token = make_token({invocation});
    recorded_bytes_ = std::max(recorded_bytes_, token.size());
    token.resize(recorded_bytes_, ' ');
    if (pwrite(kRunningTokenFd, token.data(), token.size(), 0) < 0)
      std::perror("recording the case");
  }

  // Returns the verdict, which the supervisor computes if this process has no backend.
  Verdict report_invocation(const TestInvocation& invocation, const Verdict& verdict) const {
    const int32_t index = channel_->job_count++;
    channel_->jobs[index].set_invocation(invocation);
    if (backend_) {
      channel_->outcomes[index].set_verdict(verdict);
      channel_->finished_count = index + 1;
      if (!verdict.is_failed() && index + 1 < kBatchSize) return verdict;
    }
    if (!yield_to_supervisor()) _exit(1);
    return channel_->outcomes[index].get_verdict();
  }

  WorkerChannel* channel_;            // null without a supervisor
  std::unique_ptr<Backend> backend_;  // null if the supervisor evaluates the cases
  size_t recorded_bytes_ = 1024;
  Rng rng_{0};

 public:
  Mutator mutator;
};

FuzzTarget* fuzz_target = nullptr;

std::optional<TestInvocation> read_input(const uint8_t* data, size_t size) {
  return fuzz_target->mutator.parse_input({reinterpret_cast<const char*>(data), size});
}

// Returns the new size, or 0 if the token does not fit.
size_t write_input(const TestInvocation& invocation, uint8_t* data, size_t capacity) {
  const std::string token = make_token({invocation}) + "\n";
  if (token.size() > capacity) return 0;
  std::ranges::copy(token, data);
  return token.size();
}

}  // namespace

extern "C" int LLVMFuzzerInitialize(int*, char***) {
  try {
    fuzz_target = new FuzzTarget;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "attncheck-fuzzer: %s\n", error.what());
    std::exit(2);
  }
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  const std::optional<TestInvocation> invocation = read_input(data, size);
  return invocation && fuzz_target->run_invocation(*invocation) ? 0 : -1;
}

extern "C" size_t LLVMFuzzerCustomMutator(uint8_t* data, size_t size, size_t capacity,
                                          unsigned seed) {
  Rng rng(seed);
  const size_t written_size = write_input(
      fuzz_target->mutator.mutate_invocation(read_input(data, size), rng), data, capacity);
  return written_size > 0 ? written_size : std::min(size, capacity);
}

extern "C" size_t LLVMFuzzerCustomCrossOver(const uint8_t* first, size_t first_size,
                                            const uint8_t* second, size_t second_size, uint8_t* out,
                                            size_t capacity, unsigned seed) {
  Rng rng(seed);
  const std::optional<TestInvocation> invocation = read_input(first, first_size);
  const std::optional<TestInvocation> donor = read_input(second, second_size);
  // libFuzzer crosses every second time, and mutates if this returns 0.
  if (!invocation || !donor || !rng.sample_bernoulli(0.15)) return 0;
  return write_input(fuzz_target->mutator.cross_invocations(*invocation, *donor, rng), out,
                     capacity);
}

}  // namespace attncheck::fuzz
