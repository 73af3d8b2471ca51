// Reads the state of a process and its descendants from /proc.
#pragma once

#include <sys/types.h>

#include <vector>

namespace attncheck {

std::vector<pid_t> list_children(pid_t pid);

// Whether a thread of `pid` or of a descendant is runnable, in disk wait or stopped by a debugger.
// Otherwise every thread is blocked, possibly indefinitely.
bool has_active_thread(pid_t pid);

}  // namespace attncheck
