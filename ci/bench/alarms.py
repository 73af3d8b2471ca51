"""measure false alarms, vacuous cases and error margins of correct kernels across seeds"""

import argparse
import itertools

from bench.harness import (
    CheckResult,
    list_kernels,
    map_across_cores,
    print_list,
    print_table,
    run_check,
)


def compute_vacuous_fraction(runs: list[CheckResult]) -> float:
    return sum(run.count_cases("vacuous") for run in runs) / sum(run.cases for run in runs)


def find_largest_margin(runs: list[CheckResult]) -> tuple[float, str, int, str]:
    """Returns the largest error over its bound, with its kernel, seed and property."""
    return max(
        (counts["margin"], run.backend, run.seed, counts["name"])
        for run in runs
        for counts in run.report["properties"]
    )


def print_kernel_table(by_kernel: dict[str, list[CheckResult]]) -> None:
    print_table(
        ["Kernel", "Cases", "Vacuous", "Largest error over its bound"],
        (
            [
                f"`{name}`",
                f"{sum(run.cases for run in runs):,}",
                f"{compute_vacuous_fraction(runs):.2%}",
                "{0:.3f} ({3})".format(*find_largest_margin(runs)),
            ]
            for name, runs in by_kernel.items()
        ),
    )


def run_benchmark(options: argparse.Namespace) -> None:
    names = list(list_kernels(options.only, faulty=False, correct=True))
    case_options = ["--cases", options.per_property] if options.per_property else []
    case_options += ["--where", options.where] if options.where else []
    runs: list[CheckResult] = []

    def count_total_cases() -> int:
        return sum(run.cases for run in runs)

    tasks = zip(itertools.cycle(names), itertools.count(options.seed))
    map_across_cores(
        lambda task: runs.append(run_check(task[0], *case_options, seed=task[1])),
        itertools.takewhile(lambda _: count_total_cases() < options.cases, tasks),
        options.cores,
    )

    by_kernel: dict[str, list[CheckResult]] = {}
    for check_result in runs:
        by_kernel.setdefault(check_result.backend, []).append(check_result)
    most_vacuous_kernel = max(by_kernel, key=lambda name: compute_vacuous_fraction(by_kernel[name]))
    worst_fraction = compute_vacuous_fraction(by_kernel[most_vacuous_kernel])
    rejected_count = sum(
        run.count_cases("skipped") + run.count_cases("unsupported") for run in runs
    )
    margin, kernel, seed, property_name = find_largest_margin(runs)
    print_table(
        ["Correct kernels", "Measured"],
        [
            ["Kernels run", f"{len(by_kernel)} of {len(names)}"],
            ["Runs, each with its own seed", len(runs)],
            ["Cases", f"{count_total_cases():,}"],
            ["Further cases skipped or declined", f"{rejected_count:,}"],
            ["Cases that raised a false alarm", sum(run.count_cases("failed") for run in runs)],
            ["Vacuous cases", f"{compute_vacuous_fraction(runs):.2%}"],
            ["Vacuous cases, worst kernel", f"{worst_fraction:.2%} (`{most_vacuous_kernel}`)"],
            [
                "Largest error over its bound",
                f"{margin:.3f} (`{kernel}`, {property_name}, seed {seed})",
            ],
        ],
    )
    print_kernel_table(by_kernel)
    print_list(
        "False alarms",
        [
            f"`{run.backend}`, seed {run.seed}: `{failure['token']}`"
            for run in runs
            for failure in run.failures
        ],
    )
