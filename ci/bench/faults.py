"""measure misses, detection time and shrunk lengths for each faulty kernel and seed"""

import argparse
import itertools
import re
import statistics

from bench.harness import (
    CheckResult,
    list_kernels,
    map_across_cores,
    print_list,
    print_table,
    run_check,
)

Lengths = tuple[int, int]


def parse_smallest_lengths(note: str) -> Lengths | None:
    found = re.search(r"\[from (\d+)x(\d+)\]", note)
    return (int(found[1]), int(found[2])) if found else None


def get_shrunk_lengths(check_result: CheckResult) -> Lengths:
    case = check_result.failures[0]["case"]
    return case["q_len"], case["kv_len"]


def compute_length_ratio(lengths: Lengths, known: Lengths) -> float:
    return max(lengths[0] / known[0], lengths[1] / known[1])


def get_first_failing_trial(check_result: CheckResult) -> int:
    return int(check_result.failures[0]["first_trial"]) + 1


def get_elapsed_seconds(check_result: CheckResult) -> float:
    return check_result.process.seconds


def format_run_label(check_result: CheckResult) -> str:
    return f"`{check_result.backend}`, seed {check_result.seed}"


def print_shrinking_tables(notes: dict[str, str], caught: dict[str, list[CheckResult]]) -> None:
    ratios: dict[str, list[float]] = {}
    larger = []
    for name, runs in caught.items():
        if not (known := parse_smallest_lengths(notes[name])):
            continue
        found = sorted(
            (compute_length_ratio(get_shrunk_lengths(run), known), get_shrunk_lengths(run))
            for run in runs
        )
        ratios[name] = [ratio for ratio, _ in found]
        if oversized_count := sum(ratio > 2 for ratio in ratios[name]):
            shown = ["{}x{}".format(*lengths) for lengths in (known, found[0][1], found[-1][1])]
            larger.append([f"`{name}`", *shown, f"{oversized_count} of {len(runs)}"])
    all_ratios = list(itertools.chain(*ratios.values()))
    print_table(
        ["Shrunk to within 2x of the smallest known lengths", "Count"],
        [
            [label, f"{sum(ratio <= 2 for ratio in values)} of {len(values)}"]
            for label, values in [
                ("Runs", all_ratios),
                ("Kernels, on their best seed", [min(values) for values in ratios.values()]),
                ("Kernels, on every seed", [max(values) for values in ratios.values()]),
            ]
        ],
    )
    if larger:
        print_table(["Kernel", "Smallest known", "Best", "Worst", "Seeds over 2x"], larger)


def run_benchmark(options: argparse.Namespace) -> None:
    notes = list_kernels(options.only, faulty=True, correct=False)
    seeds = range(options.seed, options.seed + options.seeds)
    where_options = ["--where", options.where] if options.where else []
    runs = map_across_cores(
        lambda task: run_check(task[0], "--fail-fast", *where_options, seed=task[1]),
        itertools.product(notes, seeds),
        options.cores,
    )
    failing_runs = [run for run in runs if run.failures]
    rows = [
        ["Faulty kernels, and seeds for each", f"{len(notes)} x {len(seeds)}"],
        ["Runs that caught the fault", f"{len(failing_runs):,} of {len(runs):,}"],
    ]
    if failing_runs:
        slowest, latest = (
            max(failing_runs, key=get_elapsed_seconds),
            max(failing_runs, key=get_first_failing_trial),
        )
        rows += [
            [
                "Median time to the report",
                f"{statistics.median(map(get_elapsed_seconds, failing_runs)):.2f} s",
            ],
            ["Worst time", f"{get_elapsed_seconds(slowest):.2f} s ({format_run_label(slowest)})"],
            [
                "Median first failing case",
                f"{statistics.median(map(get_first_failing_trial, failing_runs)):,.0f}",
            ],
            [
                "Latest first failing case",
                f"{get_first_failing_trial(latest):,} ({format_run_label(latest)})",
            ],
        ]
    print_table(["Default run with `--fail-fast`, on one core", "Measured"], rows)
    print_list("Missed", [format_run_label(run) for run in runs if not run.failures])

    caught = {
        name: list(group)
        for name, group in itertools.groupby(failing_runs, lambda run: run.backend)
    }
    last = sorted(
        (max(group, key=get_first_failing_trial) for group in caught.values()),
        key=get_first_failing_trial,
        reverse=True,
    )
    print_table(
        ["Caught latest", "Latest first failing case", "Seed", "Worst time"],
        (
            [
                f"`{run.backend}`",
                f"{get_first_failing_trial(run):,}",
                run.seed,
                f"{max(map(get_elapsed_seconds, caught[run.backend])):.2f} s",
            ]
            for run in last[: options.latest]
        ),
    )
    print_shrinking_tables(notes, caught)
