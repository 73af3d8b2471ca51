#include "base/process.h"

#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstring>
#include <ctime>
#include <set>
#include <system_error>

#include "base/fork_server.h"
#include "base/process_tree.h"
#include "base/strings.h"

namespace attncheck {
namespace {

[[noreturn]] void exec_child(const Command& command, std::vector<int> descriptors, int output,
                             pid_t parent) {
  // With its own process group, SIGINT reaches only the supervisor, and one kill() terminates the
  // child and its descendants.
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  // A daemon that the backend starts remains a descendant until this process exits.
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  if (getppid() != parent) _exit(1);
  std::signal(SIGPIPE, SIG_DFL);
  const rlimit no_core_files{0, 0};
  setrlimit(RLIMIT_CORE, &no_core_files);
  descriptors.insert(descriptors.begin(),
                     {open("/dev/null", O_RDONLY | O_CLOEXEC), output, output});
  const int descriptor_count = static_cast<int>(descriptors.size());
  for (int& descriptor : descriptors)
    descriptor = fcntl(descriptor, F_DUPFD_CLOEXEC, descriptor_count);
  for (int i = 0; i < descriptor_count; ++i) dup2(descriptors[i], i);
  for (const std::string& variable : command.environment)
    putenv(const_cast<char*>(variable.c_str()));
  std::vector<char*> arguments(command.arguments.size() + 1);
  std::ranges::transform(command.arguments, arguments.begin(),
                         [](const std::string& s) { return const_cast<char*>(s.c_str()); });
  execvp(arguments[0], arguments.data());
  dprintf(STDERR_FILENO, "cannot run %s: %s\n", arguments[0], std::strerror(errno));
  _exit(127);
}

// The child PIDs owned by a Process object, and those inherited through exec.
std::set<pid_t>& get_owned_children() {
  static std::set<pid_t> owned = [] {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    const std::vector<pid_t> inherited = list_children(getpid());
    return std::set(inherited.begin(), inherited.end());
  }();
  return owned;
}

void kill_and_reap(pid_t pid) {
  kill(pid, SIGKILL);
  waitpid(pid, nullptr, 0);
  // LLVM's and Intel's OpenMP runtimes remove this file only at a normal exit.
  shm_unlink(format_string("/__KMP_REGISTERED_LIB_{}_{}", pid, getuid()).c_str());
}

// The descendants of a terminated child are reparented to this process, in any session.
void kill_orphans() {
  for (bool has_killed = true; has_killed;) {
    has_killed = false;
    for (const pid_t child : list_children(getpid())) {
      if (get_owned_children().contains(child) || kill(child, 0) != 0) continue;
      kill_and_reap(child);
      has_killed = true;
    }
  }
}

}  // namespace

std::string ExitStatus::to_string() const {
  return signal == 0 ? format_string("exit status {}", code)
                     : format_string("signal {} ({})", signal, strsignal(signal));
}

int get_processor_count() {
  cpu_set_t affinity;
  return sched_getaffinity(0, sizeof affinity, &affinity) == 0 ? CPU_COUNT(&affinity) : 1;
}

Process::Process(const Command& command, const std::vector<int>& descriptors) {
  std::set<pid_t>& owned_children = get_owned_children();
  const pid_t parent = getpid();
  if (command.fork_server)
    pid_ = command.fork_server->fork_process(command, output.get_write_descriptor(), descriptors);
  if (pid_ == 0) pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "cannot start a process");
  if (pid_ == 0) exec_child(command, descriptors, output.get_write_descriptor(), parent);
  owned_children.insert(pid_);
}

Process::~Process() {
  kill(-pid_, SIGKILL);
  kill_and_reap(pid_);
  get_owned_children().erase(pid_);
  kill_orphans();
}

std::optional<ExitStatus> Process::get_exit_status() const {
  siginfo_t info{};
  // WNOWAIT leaves a zombie until the destructor runs, so that the PID is not reused.
  if (waitid(P_PID, pid_, &info, WEXITED | WNOHANG | WNOWAIT) != 0 || info.si_pid == 0)
    return std::nullopt;
  return info.si_code == CLD_EXITED ? ExitStatus{.code = info.si_status}
                                    : ExitStatus{.signal = info.si_status};
}

double Process::get_cpu_seconds() const {
  clockid_t clock = 0;
  timespec time{};
  if (clock_getcpuclockid(pid_, &clock) == 0) clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

}  // namespace attncheck
