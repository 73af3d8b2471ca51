"""time the oracle and the command against their performance targets"""

import argparse
import json
import math
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from bench import production_shape
from bench.harness import (
    ATTNCHECK,
    PROGRAMS,
    BenchmarkError,
    CheckResult,
    ProcessResult,
    get_plugin_path,
    print_table,
    run_check,
    run_timed,
)

Row = tuple[str, str, str, str, str, bool]  # label, measurement, baseline, ratio, target, is_met
Shape = dict[str, int]

TINY = {"batch": 2, "heads": 2, "q_len": 8, "kv_len": 8, "head_dim": 16}
LONG = TINY | {"kv_len": 1024}
HEAD_SIZE = 64
# Mixed-sign values would average to less than the error bound, making every case vacuous.
LONG_ROWS = ",dtype=bf16,values=positive"
MAX_COST_GROWTH = 1.25  # Allowed growth in time per query-key pair, due to cache misses.


def format_duration(seconds: float) -> str:
    factor, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{seconds * factor:.{0 if seconds * factor >= 100 else 1}f} {unit}"


def make_speedup_row(
    label: str,
    attncheck_seconds: float,
    baseline_label: str,
    baseline_seconds: float,
    target: float,
) -> Row:
    ratio = baseline_seconds / attncheck_seconds
    other = f"{baseline_label}: {format_duration(baseline_seconds)}"
    return (
        label,
        format_duration(attncheck_seconds),
        other,
        f"{ratio:.2f}x",
        f"{target:g}x",
        ratio >= target,
    )


def time_oracle_shapes(pass_name: str, scale: float) -> dict[str, dict[str, float]]:
    """Prints a table, and returns the seconds of "oracle", "math" and "fused" for each shape."""
    flags = [f"--benchmark_min_time={0.4 * scale:f}s", f"--benchmark_filter=^{pass_name}/"]
    report = json.loads(
        run_timed(PROGRAMS / "bench_oracle", "--benchmark_format=json", *flags).output
    )
    times: dict[str, dict[str, float]] = {}
    cases: dict[str, str] = {}
    for result in report["benchmarks"]:
        if result.get("error_occurred"):
            raise BenchmarkError(f"{result['name']}: {result['error_message']}")
        _, name, settings, path = result["name"].split("/")
        cases[name] = settings
        times.setdefault(name, {})[path] = result["cpu_time"] * 1e-9
    oracle_name = "Gradient oracle" if pass_name == "backward" else "Oracle"
    print_table(
        ["Shape", "Case", oracle_name, "LibTorch math", "LibTorch fused", "Ratio to the faster"],
        (
            [name, f"`{cases[name]}`", *map(format_duration, t.values()), f"{get_speedup(t):.2f}x"]
            for name, t in times.items()
        ),
    )
    return times


def get_speedup(times: dict[str, float]) -> float:
    return min(times["math"], times["fused"]) / times["oracle"]


def measure_oracle(scale: float) -> Iterator[Row]:
    times = time_oracle_shapes("forward", scale)
    mean = statistics.geometric_mean(map(get_speedup, times.values()))
    label = "Oracle with its bounds, geometric mean"
    yield label, "", "LibTorch's faster float64 path", f"{mean:.2f}x", "2x", mean >= 2
    worst, name = min((t["math"] / t["oracle"], name) for name, t in times.items())
    label = f"Oracle on its worst shape ({name})"
    yield label, "", "LibTorch's float64 math path", f"{worst:.2f}x", "1x", worst >= 1


def measure_gradient_oracle(scale: float) -> Iterator[Row]:
    times = time_oracle_shapes("backward", scale)
    mean = statistics.geometric_mean(map(get_speedup, times.values()))
    label = "Gradient oracle with its bounds, geometric mean"
    baseline = "LibTorch's faster float64 forward and backward"
    yield label, "", baseline, f"{mean:.2f}x", "2x", mean >= 2


def require_pass(check_result: CheckResult) -> CheckResult:
    if check_result.failures:
        raise BenchmarkError(f"{check_result.backend} failed:\n{check_result.process.output}")
    return check_result


def run_matches_oracle(backend: str, shape: Shape, cases: int) -> CheckResult:
    """Runs matches-oracle with the sizes in `shape`; dtypes, masks and layouts still vary."""
    sizes = " ".join(f"{name}={size}" for name, size in shape.items())
    where = f"{sizes} v_dim=head_dim weights=0"
    return require_pass(
        run_check(backend, "--property", "matches-oracle", "--where", where, "--cases", cases)
    )


def time_torch_loop(shape: Shape, cases: int, *, with_kernel: bool) -> float:
    script = Path(__file__).with_name("torch_loop.py")
    return float(run_timed(sys.executable, script, *shape.values(), int(with_kernel), cases).output)


def measure_tiny_case(scale: float) -> Iterator[Row]:
    check_result = run_matches_oracle("naive", TINY, math.ceil(40000 * scale))
    attncheck_seconds = check_result.process.cpu_seconds / check_result.cases
    loop = time_torch_loop(TINY, math.ceil(8000 * scale), with_kernel=True)
    yield make_speedup_row(
        "A case of `matches-oracle` on `naive`, 8 x 8", attncheck_seconds, "PyTorch loop", loop, 10
    )


def time_suite_share(run: Callable[[str], CheckResult]) -> tuple[float, CheckResult]:
    """Calls `run` on `tiled`, and returns the CPU seconds per case outside the kernel."""
    stopwatch = f"{PROGRAMS / 'libbench_stopwatch.so'}:{get_plugin_path('tiled')}"
    with tempfile.NamedTemporaryFile("r") as timings:
        os.environ["STOPWATCH_FILE"] = timings.name
        check_result = run(stopwatch)
        kernel = sum(map(float, timings))
    return (check_result.process.cpu_seconds - kernel) / check_result.cases, check_result


def measure_production_shape(_scale: float) -> Iterator[Row]:
    options = ["--property=production-shapes", "--cases=1", "--where", production_shape.CONSTRAINT]
    seconds, result = time_suite_share(lambda backend: require_pass(run_check(backend, *options)))
    torch_seconds = float(run_timed(sys.executable, production_shape.__file__).output)
    torch_seconds *= production_shape.HEAD_COUNT / production_shape.TORCH_HEAD_COUNT
    label = "The suite's own share of 8 x 32 x 4,096 x 4,096 x 128"
    baseline = f"PyTorch, extrapolated from {production_shape.TORCH_HEAD_COUNT} heads"
    yield make_speedup_row(label, seconds, baseline, torch_seconds, 10)
    peak_bytes, tensor_bytes = result.process.peak_bytes, production_shape.TENSOR_BYTES
    yield (
        f"{label}: peak memory",
        f"{peak_bytes / 1e6:.0f} MB",
        f"the tensors: {tensor_bytes / 1e6:.0f} MB",
        f"{peak_bytes / tensor_bytes:.2f}x",
        "2x",
        peak_bytes <= 2 * tensor_bytes,
    )


def measure_suite_overhead(scale: float) -> Iterator[Row]:
    attncheck_seconds, _ = time_suite_share(
        lambda backend: run_matches_oracle(backend, LONG, math.ceil(3000 * scale))
    )
    loop = time_torch_loop(LONG, math.ceil(1500 * scale), with_kernel=False)
    yield make_speedup_row(
        "The suite's own share of a case, 8 x 1,024", attncheck_seconds, "PyTorch loop", loop, 4
    )


def measure_job_speedup(scale: float) -> Iterator[Row]:
    size = ["--cases", math.ceil(1000 * scale)]
    one, two = (
        require_pass(run_check("naive", *size, jobs=count)).process.seconds for count in (1, 2)
    )
    yield make_speedup_row("`check naive --jobs 2`", two, "`--jobs 1`", one, 1.8)


def time_replay(
    backend: str, shape: Shape, repeat_count: int, token_suffix: str = ""
) -> ProcessResult:
    """Replays a case `repeat_count` times, and returns the run with the median time."""
    token = (
        "ac1:matches-oracle:" + ",".join(f"{name}={n}" for name, n in shape.items()) + token_suffix
    )
    runs = [run_timed(ATTNCHECK, "replay", backend, token) for _ in range(repeat_count)]
    return sorted(runs, key=lambda run: run.seconds)[repeat_count // 2]


def measure_replay(scale: float) -> Iterator[Row]:
    seconds = time_replay("naive", TINY, math.ceil(21 * scale)).seconds
    yield (
        "`replay` of a small case on `naive`",
        format_duration(seconds),
        "",
        "",
        "50 ms",
        seconds <= 0.05,
    )


def measure_adapter(_scale: float) -> Iterator[Row]:
    os.environ["PYTHONPATH"] = str(ATTNCHECK.parents[1] / "lib/attncheck/python")
    seconds = float(run_timed(sys.executable, Path(__file__).with_name("adapter_cost.py")).output)
    yield (
        "The `sdpa:` adapter's share of a call",
        format_duration(seconds),
        "",
        "",
        "50 µs",
        seconds < 50e-6,
    )


def measure_scaling(label: str, key_count: int, causal: bool, scale: float) -> Iterator[Row]:
    def measure_length(length: int, repeat_count: int) -> tuple[ProcessResult, float]:
        shape = {"q_len": length if causal else 1, "kv_len": length, "head_dim": HEAD_SIZE}
        process_result = time_replay(
            "naive", shape | {"causal": int(causal)}, repeat_count, LONG_ROWS
        )
        pairs = length * (length + 1) / 2 if causal else length
        return process_result, process_result.cpu_seconds / pairs

    large, cost = measure_length(key_count, 1)
    small, small_cost = measure_length(key_count // 10, math.ceil(3 * scale))
    yield (
        f"{label}: time",
        format_duration(large.cpu_seconds),
        f"ten times fewer keys: {format_duration(small.cpu_seconds)}",
        f"{cost / small_cost:.2f}x the time for a visible pair",
        f"at most {MAX_COST_GROWTH}x",
        cost / small_cost <= MAX_COST_GROWTH,
    )
    tensor_bytes = (
        2 * (key_count + (key_count if causal else 1)) * HEAD_SIZE * 2
    )  # K, V, Q and out, 2 bytes per element
    limit = 2 * tensor_bytes + 100e6
    yield (
        f"{label}: peak memory",
        f"{large.peak_bytes / 1e6:.0f} MB",
        f"the tensors: {tensor_bytes / 1e6:.0f} MB",
        f"{large.peak_bytes / tensor_bytes:.2f}x",
        f"{limit / 1e6:.0f} MB",
        large.peak_bytes <= limit,
    )


MEASUREMENTS: dict[str, Callable[[float], Iterator[Row]]] = {
    "oracle": measure_oracle,
    "gradient": measure_gradient_oracle,
    "tiny": measure_tiny_case,
    "share": measure_suite_overhead,
    "production": measure_production_shape,
    "jobs": measure_job_speedup,
    "replay": measure_replay,
    "adapter": measure_adapter,
    "decode": lambda scale: measure_scaling("One query over 1,048,576 keys", 1 << 20, False, scale),
    "causal": lambda scale: measure_scaling("16,384 x 16,384 causal", 1 << 14, True, scale),
}


def run_benchmark(options: argparse.Namespace) -> None:
    selected = [measure for name, measure in MEASUREMENTS.items() if options.only.search(name)]
    if not selected:
        raise BenchmarkError(f"'{options.only.pattern}' matches none of {', '.join(MEASUREMENTS)}")
    rows = [row for measure in selected for row in measure(options.scale)]
    print_table(
        ["What", "Measured", "Beside", "Ratio", "Target", "Met"],
        ([*row[:-1], "yes" if row[-1] else "no"] for row in rows),
    )
    print(
        "Times for `--jobs` and `replay` are by the clock. The others are processor time, summed"
        " over the command and its worker, with one thread for LibTorch. The PyTorch loop draws"
        " inputs, computes a float64 reference and calls `assert_close`. It also runs PyTorch's"
        " float32 kernel, except beside the suite's own share, where neither side has one. Both"
        " comparisons with it have batch 2, 2 heads and head size 16; attncheck's cases also vary"
        " in dtype, mask and layout. The long cases run on `naive`, in bfloat16 with head size"
        f" {HEAD_SIZE}.\n"
    )
