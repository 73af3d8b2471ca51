"""Converts a mask or bias to the dtype, polarity and axes that the kernel expects."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from attncheck.abi import BOOL, DMASK, Call
from attncheck.arguments import Argument, Options, Settings, find_key, format_flag
from attncheck.arrays import Arrays
from attncheck.binding.signature import KernelParameter
from attncheck.parameter_names import HIDDEN_MASK_NAMES, VISIBLE_MASK_NAMES, Role, get_role
from attncheck.probing import Probe, ProbeRequest, ProbeResult
from attncheck.tables import (
    get_kv_len,
)

ALL_AXES = "bhqk"
AXIS_NAMES = {"b": "batch", "h": "heads", "q": "q_len", "k": "kv_len"}
COMMON_AXES = (ALL_AXES, "bqk", "bk", "qk", "hqk")
MASKING_BIAS = -1e4


@dataclass(frozen=True)
class BooleanEncoding:
    description: str
    is_inverted: bool = False
    is_numeric: bool = False  # True for 0/1 values in the query's dtype


BOOLEAN_ENCODINGS = (
    BooleanEncoding("boolean with True visible"),
    BooleanEncoding("boolean with True hidden", is_inverted=True),
    BooleanEncoding("numeric with 1 visible", is_numeric=True),
    BooleanEncoding("numeric with 1 hidden", is_inverted=True, is_numeric=True),
)
MASK_POLARITIES = dict(
    zip(
        ("true_visible", "true_hidden", "one_visible", "one_hidden", "none"),
        (*BOOLEAN_ENCODINGS, None),
        strict=True,
    )
)


class Mask(Argument):
    def __init__(
        self, parameter: KernelParameter, documented: Mapping[str, Any], arrays: Arrays
    ) -> None:
        super().__init__(parameter, documented)
        self._arrays = arrays
        role = get_role(self.name)
        self._key_prefix = role.name.lower() if role else ""
        self._encodings: Sequence[BooleanEncoding] = () if role is Role.BIAS else BOOLEAN_ENCODINGS
        self._common_axes: Sequence[str] = COMMON_AXES
        if role is Role.KEY_PADDING_MASK:
            # torch.nn.MultiheadAttention marks pads with True.
            self._encodings = sorted(
                self._encodings, key=lambda e: (e.is_numeric, not e.is_inverted)
            )
            self._common_axes = ("bk", ALL_AXES)
        elif self.name.lower() in (*VISIBLE_MASK_NAMES, *HIDDEN_MASK_NAMES):
            is_inverted = self.name.lower() in HIDDEN_MASK_NAMES
            self._encodings = [e for e in self._encodings if e.is_inverted == is_inverted]
        self._select_default_encoding()
        if self.is_documented:
            self._takes_additive = self.name != "mask"
        self._broadcasts = False
        self._needs_tensor = False  # True if required even when no key is masked
        self.is_selected = True  # False while another parameter receives the mask
        if parameter.is_required:
            self.absent = None

    def _select_default_encoding(self) -> None:
        self._axes = self._common_axes[0]
        self._encoding = self._encodings[0] if self._encodings else None
        self._takes_additive = get_role(self.name) is not Role.KEY_PADDING_MASK

    @property
    def capabilities(self) -> str:  # type: ignore[override]
        types = ["bool_mask"] * bool(self._encoding) + ["additive_mask"] * self._takes_additive
        return " ".join([*types, "broadcast_mask"])

    def get_settings(self) -> Settings:
        settings = {
            "polarity": str(find_key(MASK_POLARITIES, self._encoding)),
            "additive": format_flag(self._takes_additive),
            "axes": self._axes,
        }
        flags = {"broadcasts": self._broadcasts, "required": self._needs_tensor}
        settings |= {key: "yes" for key, is_set in flags.items() if is_set}
        return {f"{self._key_prefix}_{key}": value for key, value in settings.items()}

    def apply_settings(self, settings: Settings) -> None:
        prefix = self._key_prefix
        settings = self.get_settings() | settings
        self._encoding = MASK_POLARITIES[settings[f"{prefix}_polarity"]]
        self._takes_additive = settings[f"{prefix}_additive"] == "yes"
        self._axes = settings[f"{prefix}_axes"]
        self._broadcasts = settings.get(f"{prefix}_broadcasts") == "yes"
        self._needs_tensor = settings.get(f"{prefix}_required") == "yes"

    def prefer_axes(self, axes: str) -> None:
        """Probes subsets of `axes` first, since an extra axis of size 1 may broadcast unnoticed."""
        self._common_axes = sorted(self._common_axes, key=lambda a: not set(a) <= set(axes))

    def list_shapes(self, is_boolean: bool) -> set[str]:
        """Returns the accepted values of `mask_shape` for a boolean or an additive mask."""
        if not (self._encoding if is_boolean else self._takes_additive):
            return set()
        choices = [(axis, "1") if axis in self._axes else ("1",) for axis in ALL_AXES]
        return {"".join(shape) for shape in itertools.product(*choices)}

    def accepts_mask(self, call: Call) -> bool:
        has_type = self._encoding if call.mask.dtype == BOOL else self._takes_additive
        sizes = zip(ALL_AXES, call.mask.shape, strict=True)
        return bool(has_type) and all(axis in self._axes or size == 1 for axis, size in sizes)

    def add_option(self, call: Call, options: Options) -> None:
        if call.mask.data and self.is_selected:
            mask = self._arrays.make_view(call.mask)
            if not self.is_documented:
                mask = self._convert_mask(mask, call.mask.dtype == BOOL, call)
            options[self.name] = mask
        elif self._needs_tensor:
            is_boolean = self._encoding is not None
            neutral = self._arrays.make_filled_array(
                (1,), is_boolean, BOOL if is_boolean else call.q.dtype
            )
            options[self.name] = self._convert_mask(neutral, is_boolean, call)
        else:
            self.add_absent_value(options)

    def _convert_mask(self, mask: Any, is_boolean: bool, call: Call) -> Any:
        mask = mask[(None,) * (4 - mask.ndim)]
        mask = mask[tuple(slice(None) if axis in self._axes else 0 for axis in ALL_AXES)]
        axis_sizes = {
            "b": call.batch,
            "h": call.q.shape[1],
            "q": call.q.shape[2],
            "k": get_kv_len(call),
        }
        shape = tuple(axis_sizes[axis] for axis in self._axes)
        if self._broadcasts:
            shape = (*mask.shape[:-1], axis_sizes["k"])
        if tuple(mask.shape) != shape:
            mask = self._arrays.copy_with_broadcast(mask, shape)
        if is_boolean and self._encoding:
            mask = ~mask if self._encoding.is_inverted else mask
            mask = (
                self._arrays.convert_dtype(mask, call.q.dtype)
                if self._encoding.is_numeric
                else mask
            )
        return mask

    def infer_interpretation(self, probe: Probe) -> None:
        if self.is_documented:
            return
        is_matched = None
        for axes in self._common_axes:
            self._axes = axes
            if (is_matched := self._infer_types(probe)) is not None:
                break
        else:
            self._select_default_encoding()
        if is_matched and self._axes == ALL_AXES:
            self._broadcasts = True
            request = ProbeRequest(mask=False if self._encoding else MASKING_BIAS, mask_axes="k")
            self._broadcasts = probe.matches_either_causality(probe.run_request(request), request)
        if is_matched and self.parameter.is_required:
            self._needs_tensor = False
            self._needs_tensor = isinstance(probe.run_request(ProbeRequest()), BaseException)
        types = [self._encoding.description] if self._encoding else []
        types += ["additive"] * self._takes_additive
        axes = ",".join(AXIS_NAMES[axis] for axis in self._axes)
        layout = f"{'broadcast to' if self._broadcasts else 'as'} [{axes}]"
        self.interpretation = (
            f"is {' or '.join(types)}, {layout}{'' if is_matched else ' (assumed)'}"
        )

    def _infer_types(self, probe: Probe) -> bool | None:
        """Returns whether a type matches with the current axes, or None if every probe raised."""
        masking_request = ProbeRequest(mask=False, mask_axes=self._axes)

        def is_masking_applied(result: ProbeResult) -> bool:
            return probe.matches_either_causality(result, masking_request)

        def is_mask_ignored(result: ProbeResult) -> bool:
            return probe.matches_either_causality(result, ProbeRequest())

        results = {}
        for encoding in self._encodings:
            self._encoding = encoding
            results[encoding] = probe.run_request(masking_request)
            if is_masking_applied(results[encoding]):
                break
        self._takes_additive = True
        additive = probe.run_request(replace(masking_request, mask=MASKING_BIAS))
        positive = probe.run_request(replace(masking_request, mask=1.0))
        matched = [encoding for encoding, result in results.items() if is_masking_applied(result)]
        # A kernel that casts its mask to boolean hides keys at any nonzero value.
        is_additive = is_masking_applied(additive) and not is_masking_applied(positive)
        if matched or is_additive:
            # Keep a type that is accepted but ignored, so that the checks detect the bug.
            ignored = [e for e, result in results.items() if is_mask_ignored(result)]
            self._encoding = next(iter(matched or ignored), None)
            self._takes_additive = is_additive or (
                is_mask_ignored(additive) and is_mask_ignored(positive)
            )
            return True
        accepted = [e for e, result in results.items() if not isinstance(result, BaseException)]
        self._encoding = next(iter(accepted), None)
        self._takes_additive = not isinstance(additive, BaseException)
        return False if accepted or self._takes_additive else None


def select_mask_parameter(masks: Sequence[Mask], call: Call) -> None:
    """Selects among the parameters that accept the mask by length, so that each is tested."""
    candidates = [mask for mask in masks if mask.accepts_mask(call)] or masks
    selected = candidates[(call.q.shape[2] + call.k.shape[2]) % len(candidates)]
    if call.gradients & DMASK:  # Only one parameter was probed for a gradient.
        selected = max(candidates, key=lambda mask: get_role(mask.name) is Role.BIAS)
    for mask in masks:
        mask.is_selected = mask is selected


def list_mask_constraints(masks: Sequence[Mask]) -> list[str]:
    constraints = []
    for is_boolean, other_types in ((True, "spelling!=bool"), (False, "spelling<=bool")):
        shapes = set().union(*(mask.list_shapes(is_boolean) for mask in masks))
        if shapes and ALL_AXES not in shapes:
            constraints.append(f"{other_types}|mask_shape={','.join(sorted(shapes))}")
    return constraints
