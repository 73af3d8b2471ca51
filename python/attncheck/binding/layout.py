"""Converts between the suite's [batch, heads, length, size] axes and a kernel's layout."""

import math
import re
from collections.abc import Sequence
from typing import Any

from attncheck.adapter import InvalidOutputError
from attncheck.arrays import Arrays

SUITE_AXES = "bhld"
AXIS_FIELDS = {"b": "batch", "h": "heads", "l": "q_len"}
# A larger tensor is a sparse pool of pages in the `far` layout, which a copy would make dense.
MAX_COPIED_ELEMENTS = 2**28


class Layout:
    """Axes in order, such as "blhd". Parentheses merge axes, and a digit joins that many inputs.

    An axis that the text omits must have size 1.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._groups = [group.strip("()") for group in re.findall(r"\(\w+\)|\w", text)]
        self.axes = "".join(self._groups)
        self.joined_count = next((int(axis) for axis in self.axes if axis.isdigit()), 1)
        self.has_merged_axes = len(self._groups) < len(self.axes)

    def remove_joined_axis(self) -> "Layout":
        return Layout(re.sub(r"\((\w)\)", r"\1", re.sub(r"\d", "", self.text)))

    def list_joined_layouts(self, count: int) -> list[str]:
        """Returns this layout with an axis of size `count` at each position."""
        groups = [group if len(group) == 1 else f"({group})" for group in self._groups]
        texts = ["".join([*groups[:i], str(count), *groups[i:]]) for i in range(len(groups))]
        return [*texts, "".join([*groups[:-1], f"({count}{self._groups[-1]})"])]

    def compute_shape(self, sizes: Sequence[int]) -> tuple[int, ...]:
        """`sizes` is the shape in the suite's axes."""
        size_by_axis = dict(zip(SUITE_AXES, sizes, strict=True)) | {"2": 2, "3": 3}
        return tuple(math.prod(size_by_axis[axis] for axis in group) for group in self._groups)

    def covers_sizes(self, sizes: Sequence[int]) -> bool:
        return all(n == 1 or axis in self.axes for axis, n in zip(SUITE_AXES, sizes, strict=True))

    def _permute_view(self, arrays: Arrays, view: Any, source_axes: str = SUITE_AXES) -> Any:
        if not self.covers_sizes(view.shape[-4:]):
            raise NotImplementedError(f"the layout {self.text} cannot hold this shape")
        if self.axes == source_axes:
            return view
        view = view[tuple(slice(None) if axis in self.axes else 0 for axis in source_axes)]
        kept_axes = [axis for axis in source_axes if axis in self.axes]
        return arrays.permute_axes(view, [kept_axes.index(axis) for axis in self.axes])

    def convert_views(self, arrays: Arrays, *views: Any, keeps_strides: bool = False) -> Any:
        """Returns `views` as one array in this layout, sharing memory where that is possible.

        Unless `keeps_strides` is set, a contiguous view gives a contiguous array, so that only
        strided cases test strides.
        """
        if len(views) > 1:
            stacked = arrays.stack_arrays(views)
            array = self._permute_view(arrays, stacked, f"{len(views)}{SUITE_AXES}")
        else:
            array = self._permute_view(arrays, views[0])
        may_copy = not keeps_strides and math.prod(array.shape) <= MAX_COPIED_ELEMENTS
        if len(views) > 1 or (may_copy and arrays.is_contiguous(views[0])):
            array = arrays.make_contiguous(array)
        return array.reshape(self.compute_shape(views[0].shape)) if self.has_merged_axes else array

    def store_array(self, arrays: Arrays, array: Any, destination: Any, name: str) -> None:
        """Copies `array`, which has this layout, to a view with the suite's axes."""
        expected = self.compute_shape(destination.shape)
        if tuple(array.shape) != expected:
            raise InvalidOutputError(
                f"{name} has the wrong shape\ngot {tuple(array.shape)}, expected {expected}"
            )
        destination = self._permute_view(arrays, destination)
        arrays.store_result(array.reshape(destination.shape), destination, name)
