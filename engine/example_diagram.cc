#include "engine/example_diagram.h"

#include "spec/solver.h"

namespace attncheck {

std::string render_example_diagram(TestTarget& target) {
  if (target.get_type() == TargetType::kKernel) return "";
  const std::string name = get_base_property(target.get_type()).name;
  const Constraint& space = target.get_search_space(name);
  Case c{.q_len = 5, .kv_len = 5, .causal = true};
  Rng rng(0);
  if (!repair_case(c, space, rng, {.prefer_simplest = true})) return "";
  // Each preference is applied if it is satisfiable. Later ones take precedence.
  for (const char* preference : {"q_len=4 kv_len=5", "prefix=2", "window_left=1", "pad_right=1"}) {
    Case candidate = c;
    if (repair_case(candidate, Constraint(preference) + space, rng, {.prefer_simplest = true}))
      c = candidate;
  }
  std::unique_ptr<Worker> worker = target.acquire_worker();
  const std::string diagram = worker->diagnose_invocation({name, c}).picture;
  if (!worker->needs_restart()) target.reuse_worker(std::move(worker));
  return diagram;
}

}  // namespace attncheck
