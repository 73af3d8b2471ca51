"""Arguments that must not affect the result: the split count, tile sizes and flags."""

import random
from typing import Any

from attncheck.abi import Call
from attncheck.arguments import Options
from attncheck.binding.signature import KernelParameter
from attncheck.parameter_names import Role, get_role

# Single-parameter settings come first; random combinations extend the list to this size.
SETTING_COUNT = 24
MAX_SETTING_COUNT = 256
MIN_TILE_SIZE = 16  # the minimum for a tensor-core matrix product
# The value passed for a required parameter of each role.
BASE_VALUES = {
    Role.NUM_SPLITS: 1,
    Role.TILE_SIZE: 64,
    Role.TUNING_FLAG: False,
    Role.SM_MARGIN: 0,
    Role.NUM_WARPS: 4,
    Role.NUM_STAGES: 2,
}
_INTEGER_VALUES = {Role.SM_MARGIN: (8,), Role.NUM_WARPS: (2, 4, 8), Role.NUM_STAGES: (1, 2, 3)}


def list_alternatives(role: Role, default: Any) -> list[Any]:
    """Returns the values to try besides `default`."""
    values: tuple[Any, ...]
    if role is Role.TUNING_FLAG or (role is Role.NUM_SPLITS and isinstance(default, bool)):
        values = (True, False) if default is None or isinstance(default, bool) else ()
    elif default is not None and type(default) is not int:
        values = ()
    elif role is not Role.TILE_SIZE:
        values = _INTEGER_VALUES.get(role, ())
    elif default is None or default <= 0:
        values = ()  # The kernel autotunes the size, so its magnitude is unknown.
    else:
        smallest = max(1, min(MIN_TILE_SIZE, default // 2))
        values = tuple(n for n in (default // 2, default * 2, default // 4) if n >= smallest)
    return [value for value in values if value != default]


class Tuning:
    """Decodes `num_splits` and `tuning` of a call into the values of parameters."""

    def __init__(self) -> None:
        self.required_options: Options = {}
        self._splits_name = ""
        self._alternatives: dict[str, list[Any]] = {}
        self._settings: list[Options] = [{}]

    def add_parameter(self, parameter: KernelParameter) -> bool:
        """Returns whether `parameter` will be varied."""
        name, default, role = parameter.name, parameter.default, get_role(parameter.name)
        assert role in BASE_VALUES
        if parameter.is_required:
            default = self.required_options[name] = BASE_VALUES[role]
        elif parameter.is_forwarded and role is Role.TILE_SIZE:
            default = BASE_VALUES[role]
        is_count = default is None or type(default) is int
        if role is Role.NUM_SPLITS and is_count and not self._splits_name:
            self._splits_name = name
            return True
        if values := list_alternatives(role, default):
            self._alternatives[name] = values
            self._settings = self._list_settings()
        return bool(values)

    def _list_settings(self) -> list[Options]:
        alternatives = self._alternatives.items()
        settings = [{}, *({name: value} for name, values in alternatives for value in values)]
        # Tokens store indices into this list, and random() is stable across Python releases.
        generator = random.Random(0)
        for _ in range(20 * SETTING_COUNT):
            indices = {n: int(generator.random() * (len(v) + 1)) for n, v in alternatives}
            setting = {n: v[indices[n] - 1] for n, v in alternatives if indices[n]}
            if len(settings) < SETTING_COUNT and setting not in settings:
                settings.append(setting)
        return settings[:MAX_SETTING_COUNT]

    def list_capabilities(self) -> list[str]:
        return ["num_splits"] * bool(self._splits_name) + ["tuning"] * bool(self._alternatives)

    def list_constraints(self) -> list[str]:
        return [f"tuning<{len(self._settings)}"] if self._alternatives else []

    def get_capability(self, name: str) -> str:
        return "num_splits" if name == self._splits_name else "tuning"

    def decode_setting(self, call: Call) -> Options:
        return self._settings[call.tuning % len(self._settings)] if self._alternatives else {}

    def decode_splits(self, call: Call) -> Options:
        return {self._splits_name: call.num_splits} if self._splits_name and call.num_splits else {}
