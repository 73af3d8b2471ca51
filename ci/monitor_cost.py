"""Measures attncheck.monitor on a real model, with a fault in one layer. It needs transformers.

    python ci/monitor_cost.py [MODEL]

It trains and then generates until the monitor finds the fault, and prints the share of the CPU time
that the monitor took. The share is timed directly, since it is below the noise between two runs.
"""

import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import transformers

import attncheck
from attncheck.monitoring.gradient_hooks import GradientObserver

FAULTY_LAYER = 3
MAX_STEPS = 200
seconds: dict[str, float] = Counter()  # type: ignore[assignment]


def time_function(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def run_timed(*args: Any, **kwargs: Any) -> Any:
        start = time.process_time()
        try:
            return function(*args, **kwargs)
        finally:
            seconds[name] += time.process_time() - start

    return run_timed


def measure_monitor(label: str, run_step: Callable[[], Any]) -> None:
    registry = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS
    sdpa = registry["sdpa"]

    def attend(module: Any, query: Any, key: Any, value: Any, mask: Any, **kwargs: Any) -> Any:
        if module.layer_idx == FAULTY_LAYER:
            kwargs["scaling"] = 1.0
        return sdpa(module, query, key, value, mask, **kwargs)

    with tempfile.TemporaryDirectory() as directory:
        monitor = attncheck.monitor(attend, every=100, path=f"{directory}/call.safetensors")
        registry["sdpa"] = time_function("wrapper", monitor)
        # The first call of the kernel is the model's own work; a repetition is the monitor's.
        monitor._function = time_function("kernel", attend)
        monitor._repeat_call = time_function("repetition", monitor._repeat_call)  # type: ignore[method-assign]
        seconds.clear()
        for _ in range(MAX_STEPS):
            if not monitor.failure:
                time_function("steps", run_step)()
        registry["sdpa"] = sdpa
    cost = seconds["wrapper"] - seconds["kernel"] + seconds["repetition"] + seconds["hooks"]
    print(f"{label}: {monitor}; it added at most {cost / (seconds['steps'] - cost):.2%}")


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for name in ("_record_output_gradient", "_record_input_gradient"):
        setattr(GradientObserver, name, time_function("hooks", getattr(GradientObserver, name)))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        [*sys.argv, "distilbert/distilgpt2"][1]
    )
    ids = torch.randint(1000, (1, 32))
    model.train()
    measure_monitor("training", lambda: model(ids, labels=ids).loss.backward())
    model.eval()
    measure_monitor(
        "generation",
        lambda: model.generate(ids, min_new_tokens=17, max_new_tokens=17, do_sample=False),
    )


if __name__ == "__main__":
    main()
