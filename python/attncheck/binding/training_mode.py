"""The state that a training script sets around a call: the seeds, and a module's mode."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

from attncheck.abi import Call


def seed_global_generators(seed: int) -> None:
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        # torch.manual_seed() formats a stack trace for each device type that is not initialized.
        torch.default_generator.manual_seed(seed)
        if torch.cuda.is_initialized():
            torch.cuda.manual_seed_all(seed)


def derive_call_seed(call: Call) -> int:
    """Returns a 31-bit seed that is unrelated to those of other seeds and other calls."""
    return random.Random(f"{call.dropout_seed} {call.dropout_call}").getrandbits(31)


def _list_dropout_rates(module: Any) -> list[tuple[Any, str, float]]:
    """Returns the owner, the name and the value of each attribute that holds a dropout rate."""
    return [
        (owner, name, value)
        for owner in module.modules()
        for name, value in vars(owner).items()
        if type(value) is float
        and ("drop" in name.lower() or (name == "p" and "Dropout" in type(owner).__name__))
        and "keep" not in name.lower()
    ]


@contextlib.contextmanager
def enter_training_mode(function: Any) -> Iterator[None]:
    """If `function` is a torch.nn.Module or its method, trains it without its own dropout."""
    module = getattr(function, "__self__", function)
    if isinstance(module, type) or not hasattr(module, "named_parameters"):
        yield
        return
    was_training, rates = module.training, _list_dropout_rates(module)
    module.train()
    for owner, name, _ in rates:
        setattr(owner, name, 0.0)
    try:
        yield
    finally:
        for owner, name, value in rates:
            setattr(owner, name, value)
        module.train(was_training)
