"""Parses the command line of ci/benchmark, and runs the selected benchmark."""

import argparse
import math
import re
import shlex
import sys
from collections.abc import Callable

from bench import alarms, detection, faults, speed
from bench.harness import CORES, BenchmarkError, describe_hardware


def make_positive_parser(number_type: Callable[[str], float]) -> Callable[[str], float]:
    def parse_positive_number(text: str) -> float:
        if not 0 < number_type(text) < math.inf:
            raise ValueError(text)
        return number_type(text)

    return parse_positive_number


def parse_pattern(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"not a regular expression: {error}") from error


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("ci/benchmark", description="Prints tables in Markdown.")
    commands = parser.add_subparsers(required=True, metavar="BENCHMARK")

    def add_command(
        run: Callable[[argparse.Namespace], None], item_name: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            run.__module__.removeprefix("bench."),
            help=sys.modules[run.__module__].__doc__,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )
        command.set_defaults(run=run)
        command.add_argument(
            "--only",
            type=parse_pattern,
            default=".",
            metavar="REGEX",
            help=f"the {item_name} to measure",
        )
        if item_name == "kernels":
            command.add_argument(
                "--seed", type=make_positive_parser(int), default=1, help="the first seed"
            )
            command.add_argument(
                "--cores",
                type=make_positive_parser(int),
                default=len(CORES),
                help="number of concurrent runs",
            )
        return command

    command = add_command(detection.run_benchmark, "kernels")
    command.add_argument(
        "--time",
        type=make_positive_parser(float),
        default=1,
        help="seconds for each kernel and suite",
    )
    command.add_argument(
        "--backward",
        action="store_true",
        help="measure the faults of backward passes and dropout, instead of the others",
    )
    command.add_argument(
        "--no-default-run", action="store_true", help="skip attncheck's full default run"
    )
    command.add_argument(
        "--no-reach", action="store_true", help="skip computing which faults a protocol triggers"
    )

    where_help = "a constraint on the cases, as for `attncheck check`"
    command = add_command(faults.run_benchmark, "kernels")
    command.add_argument("--where", default="", help=where_help)
    command.add_argument(
        "--seeds", type=make_positive_parser(int), default=20, help="seeds for each kernel"
    )
    command.add_argument(
        "--latest",
        type=make_positive_parser(int),
        default=10,
        help="number of latest-detected faults to list",
    )

    command = add_command(alarms.run_benchmark, "kernels")
    command.add_argument("--where", default="", help=where_help)
    command.add_argument(
        "--cases", type=make_positive_parser(int), default=1000000, help="total case count"
    )
    command.add_argument(
        "--per-property",
        type=make_positive_parser(int),
        help="cases for each property in a run, for short runs",
    )

    command = add_command(speed.run_benchmark, f"rows ({', '.join(speed.MEASUREMENTS)})")
    command.add_argument(
        "--scale",
        type=make_positive_parser(float),
        default=1,
        help="multiplies the number of repetitions",
    )
    return parser.parse_args()


def main() -> int:
    options = parse_options()
    hardware = describe_hardware()
    try:
        options.run(options)
    except BenchmarkError as error:
        print(f"ci/benchmark: {error}", file=sys.stderr)
        return 2
    print(f"Measured with `ci/benchmark {shlex.join(sys.argv[1:])}` on {hardware}.")
    return 0


sys.exit(main())
