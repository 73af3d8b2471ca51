"""Compares samples of a function's calls with the oracle, and infers what its arguments mean."""

import random
import time
from typing import Any, NamedTuple

from attncheck.monitoring.call_reader import (
    Arguments,
    FunctionCall,
    Interpretation,
    UncheckableCallError,
)
from attncheck.monitoring.sampling import (
    Sample,
    estimate_scores,
    find_non_finite_row,
    select_sample,
)
from attncheck.oracle import NonFiniteInputError, make_oracle_call

SAMPLE_SCORES = 1 << 19
# dK and dV need every query of a key head. That sample is taken when it keeps the time spent on
# checks under this share of the wall time.
MAX_TIME_SHARE = 0.02
BACKWARD_SECONDS_PER_SCORE = 1e-7
MAX_USUAL_HEADS = 256


class Failure(NamedTuple):
    message: str
    arguments: Arguments  # of the whole call


class Trial(NamedTuple):
    arguments: Arguments
    sample: Sample


def has_non_finite_result(arguments: Arguments) -> bool:
    return find_non_finite_row(arguments) is not None


class CallChecker:
    def __init__(self, interpretations: list[Interpretation], declares: str) -> None:
        self.interpretations = interpretations  # those under which every checked call has passed
        self._declares = f"{declares} pad_rows=any"
        self._generator = random.Random(0)
        self._harmless_names: set[frozenset[str]] = {frozenset()}
        self._start_time = time.monotonic()
        self._spent_seconds = 0.0

    def _select_sample(self, arguments: Arguments, is_suspect: bool) -> Sample:
        row = find_non_finite_row(arguments) if is_suspect else None
        max_scores: float = SAMPLE_SCORES
        if "dout" in arguments:
            allowed_seconds = (
                MAX_TIME_SHARE * (time.monotonic() - self._start_time) - self._spent_seconds
            )
            key_head_scores = (
                estimate_scores(arguments) / len(arguments["q"]) / arguments["k"].shape[1]
            )
            can_afford_key_head = (
                row or key_head_scores * BACKWARD_SECONDS_PER_SCORE <= allowed_seconds
            )
            max_scores = max(SAMPLE_SCORES / 4, key_head_scores if can_afford_key_head else 0)
        return select_sample(arguments, max_scores, self._generator, row)

    def _describe_failure(self, trials: list[Trial]) -> Failure:
        """Prefers an interpretation under which the failure has a known cause."""
        failures = []
        for arguments, sample in sorted(
            trials, key=lambda t: t.arguments["q"].shape[1] > MAX_USUAL_HEADS
        ):
            mismatch = make_oracle_call(sample.arguments).find_mismatch(self._declares)
            message = mismatch.message if mismatch else ""
            if any(sample.origin):
                message += "\nthese indices count from sequence {}, head {}, query {}".format(
                    *sample.origin
                )
            failures.append(Failure(message, arguments))
        return next(
            (failure for failure in failures if "\ncause: " in failure.message), failures[0]
        )

    def _check_interpretations(
        self, call: FunctionCall, result: Any, gradients: Arguments, is_suspect: bool
    ) -> Failure | None:
        passed, failed, is_vacuous = set(), [], False
        errors: list[Exception] = []
        for interpretation in dict.fromkeys(
            map(call.simplify_interpretation, self.interpretations)
        ):
            try:
                arguments = call.make_arguments(interpretation, result, gradients)
                sample = self._select_sample(arguments, is_suspect)
                mismatch = make_oracle_call(sample.arguments).find_mismatch(
                    self._declares, diagnoses=False
                )
            except NonFiniteInputError:
                raise
            except (UncheckableCallError, TypeError, ValueError) as error:
                errors.append(error)
                continue
            if not mismatch:
                passed.add(interpretation)
            elif mismatch.is_failure:
                failed.append(Trial(arguments, sample))
            else:
                is_vacuous = True
        if passed:
            self.interpretations = [
                i for i in self.interpretations if call.simplify_interpretation(i) in passed
            ]
            self._harmless_names.add(call.unknown_names)
            return None
        if is_vacuous or not failed:
            raise UncheckableCallError(
                "the bound exceeds the values" if is_vacuous else str(errors[0])
            )
        if call.unknown_names not in self._harmless_names and not has_non_finite_result(
            failed[0].arguments
        ):
            names = ", ".join(sorted(call.unknown_names))
            raise UncheckableCallError(
                f"the result is unexpected, but may depend on the unknown argument {names}"
            )
        return self._describe_failure(failed)

    def check_call(
        self, call: FunctionCall, result: Any, gradients: Arguments, is_suspect: bool
    ) -> Failure | None:
        """Returns None for a pass. Raises UncheckableCallError or NonFiniteInputError.

        With `is_suspect`, the sample contains a result that is not finite, if there is one.
        """
        start_time = time.monotonic()
        try:
            return self._check_interpretations(call, result, gradients, is_suspect)
        finally:
            self._spent_seconds += time.monotonic() - start_time
