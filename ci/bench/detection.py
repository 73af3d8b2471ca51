"""compare detection and false alarm rates with other suites' protocols"""

import argparse
import itertools
import signal
import statistics
from dataclasses import dataclass

from bench.harness import (
    PROGRAMS,
    BenchmarkError,
    get_plugin_path,
    list_kernels,
    map_across_cores,
    print_list,
    print_table,
    run_check,
    run_timed,
)

PEER_SUITES = ["FlashAttention", "PyTorch", "cuDNN", "ggml"]
BACKWARD_PEER_SUITES = ["FlashAttention backward", "PyTorch backward"]
TRAINING_CASES = "backward=1|dropout>0"
TIME_LIMITED_RUN = "attncheck"
DEFAULT_RUN = "attncheck, default run"
CRASH_OR_HANG = {
    -number
    for number in (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGALRM)
}


@dataclass(frozen=True)
class Outcome:
    failed: bool
    cases: int = 0
    differed: bool = False  # True if any case's output differed from the unfaulted kernel's.
    declares: bool = False
    is_incomplete: bool = False


def is_faulty_kernel(kernel: str) -> bool:
    return kernel.startswith("faulty:")


def takes_backward(kernel: str) -> bool:
    report = run_check(kernel, "--property", "gradients-match", "--cases", 1, max_status=2).report
    return "backward" not in report["not_taken"]


def select_kernels(options: argparse.Namespace) -> dict[str, str]:
    """Maps each kernel to its note. A fault belongs to only one of the two measurements."""

    def is_selected(kernel: str) -> bool:
        if is_faulty_kernel(kernel):
            return kernel.startswith(("faulty:backward-", "faulty:dropout-")) == bool(
                options.backward
            )
        return not options.backward or takes_backward(kernel)

    notes = list_kernels(options.only, faulty=True, correct=True)
    selected = {kernel: note for kernel, note in notes.items() if is_selected(kernel)}
    if not selected:
        advice = "without" if options.backward else "with"
        raise BenchmarkError(f"these kernels are measured only {advice} --backward")
    return selected


def run_attncheck(suite: str, kernel: str, options: argparse.Namespace) -> Outcome:
    limit = ["--time", options.time] if suite == TIME_LIMITED_RUN else []
    where = ["--where", TRAINING_CASES] if options.backward and limit else []
    check_result = run_check(
        kernel, "--fail-fast", *limit, *where, seed=options.seed, max_status=2 if limit else 1
    )
    if check_result.report["has_run_error"]:
        raise BenchmarkError(f"{kernel}: {check_result.report['error']}")
    return Outcome(
        bool(check_result.failures),
        check_result.cases,
        declares=bool(check_result.report["declared"]),
        is_incomplete=check_result.process.status == 2,
    )


def run_peer(suite: str, kernel: str, options: argparse.Namespace) -> Outcome:
    catalog, _, name = kernel.partition(":")
    unfaulted = (
        [get_plugin_path("tiled")] if is_faulty_kernel(kernel) and not options.no_reach else []
    )
    arguments = [suite, options.time, options.seed, get_plugin_path(catalog), name, *unfaulted]
    process_result = run_timed(
        PROGRAMS / "bench_peer", *arguments, is_status_allowed=lambda s: s in {0, *CRASH_OR_HANG}
    )
    if process_result.status != 0:
        return Outcome(failed=True)
    verdict, cases, differed = process_result.output.split()
    return Outcome(verdict == "fail", int(cases), differed == "1")


def format_failure_count(outcomes: dict[str, Outcome], names: list[str]) -> str:
    return f"{sum(outcomes[name].failed for name in names)} of {len(names)}"


def run_benchmark(options: argparse.Namespace) -> None:
    notes = select_kernels(options)
    peers = BACKWARD_PEER_SUITES if options.backward else PEER_SUITES
    suites = [TIME_LIMITED_RUN, *([] if options.no_default_run else [DEFAULT_RUN]), *peers]

    def measure_outcome(task: tuple[str, str]) -> Outcome:
        kernel, suite = task
        return (run_peer if suite in peers else run_attncheck)(suite, kernel, options)

    tasks = list(itertools.product(notes, suites))
    outcomes: dict[str, dict[str, Outcome]] = {suite: {} for suite in suites}
    measured = map_across_cores(measure_outcome, tasks, options.cores)
    for (kernel, suite), outcome in zip(tasks, measured, strict=True):
        outcomes[suite][kernel] = outcome

    faulty = [name for name in notes if is_faulty_kernel(name)]
    declaring = [
        name for name in notes if name not in faulty and outcomes[TIME_LIMITED_RUN][name].declares
    ]
    correct = [name for name in notes if name not in faulty + declaring]

    def make_summary_row(suite: str) -> list[str]:
        suite_outcomes = outcomes[suite]
        reached = [
            name for name in faulty if suite_outcomes[name].failed or suite_outcomes[name].differed
        ]
        cases = [outcome.cases for outcome in suite_outcomes.values() if not outcome.failed]
        return [
            suite,
            format_failure_count(suite_outcomes, faulty),
            format_failure_count(suite_outcomes, reached)
            if suite in peers and not options.no_reach
            else "",
            format_failure_count(suite_outcomes, correct),
            format_failure_count(suite_outcomes, declaring),
            f"{statistics.median(cases):,.0f}" if cases else "",
        ]

    headings = ["Suite", "Faults caught", "Of those it reaches", "False alarms"]
    print_table(
        [*headings, "Declared variants rejected", "Cases a kernel"], map(make_summary_row, suites)
    )

    kinds: dict[str, list[str]] = {}
    for name in faulty:
        kinds.setdefault(notes[name].partition(":")[0], []).append(name)
    print_table(
        ["Kind of fault", "Faults", *suites],
        (
            [kind, len(names), *(sum(outcomes[s][name].failed for name in names) for s in suites)]
            for kind, names in kinds.items()
        ),
    )

    def format_kernel_lists(suite_names: list[str], names: list[str], failed: bool) -> list[str]:
        found = {
            s: [f"`{n}`" for n in names if outcomes[s][n].failed == failed] for s in suite_names
        }
        return [f"{suite}: {', '.join(matches)}" for suite, matches in found.items() if matches]

    print_list(
        "Missed",
        format_kernel_lists([s for s in suites if s not in peers], faulty, failed=False),
    )
    print_list(
        "Incomplete in attncheck's timed run, and counted as not failing",
        [f"`{name}`" for name in notes if outcomes[TIME_LIMITED_RUN][name].is_incomplete],
    )
    print_list("False alarms", format_kernel_lists(suites, correct, failed=True))
    print_list("Declared variants rejected", format_kernel_lists(suites, declaring, failed=True))
    print(
        f"Each suite has {options.time:g} s of one core for each kernel, except in the default run."
        " The other suites are protocols that we rebuilt, and the faults are our own. A crash or a"
        " hang counts as caught. A protocol reaches a fault if it catches it, or if on one of its"
        " cases the result differs in any bit from the unfaulted kernel's. A declared variant is"
        " correct under a convention or precision class that only attncheck is told of. Cases are"
        " the median over the kernels that passed. The protocols have fewer heads than the real"
        " suites, so under FlashAttention's and PyTorch's rules a small case that fails counts only"
        " if it also fails with up to 32 heads.\n"
    )
    if options.backward:
        print(
            f"attncheck's timed run has `--where '{TRAINING_CASES}'`. The protocols are given the"
            " forward pass's dropout mask at no cost in time, since the real suites get it from a"
            " private output. FlashAttention's rule allows each gradient 3 times the largest error"
            " of unfused autograd in the input dtype, plus 1e-5, or 3e-4 with a softcap."
            " PyTorch's allows 150 to 180 times"
            " that of its math kernel for dQ, 16 to 25 times for dK, 4 to 8.5 times for dV and 45"
            " times for the mask, and at least 1e-5.\n"
        )
