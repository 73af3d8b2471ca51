"""Converts a .npz or .pt file to safetensors, for `attncheck replay`."""

import ctypes
import os
import pickle
import sys
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from attncheck import abi
from attncheck.adapter import InvalidOutputError
from attncheck.library import load_worker_library
from attncheck.oracle import is_tensor
from attncheck.target_callbacks import make_tensor_view

# The names of the elements of a saved tuple, as for scaled_dot_product_attention.
POSITIONAL_NAMES = ("q", "k", "v", "attn_mask", "dropout_p", "is_causal")


def load_contents(path: str) -> Any:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            is_numpy = all(name.endswith(".npy") for name in archive.namelist())
        if is_numpy:
            import numpy

            return dict(numpy.load(path, allow_pickle=False))
    import torch

    # In earlier releases, a file can run code despite weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise ValueError("PyTorch 2.6 or later is needed to read a .pt file safely")
    try:
        # A stream keeps PyTorch from choosing the format by the file's suffix.
        with open(path, "rb") as stream:
            return torch.load(stream, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise ValueError(
            "it holds objects other than tensors and numbers, and those are never loaded"
        ) from None


def is_array(value: Any) -> bool:
    return hasattr(value, "shape") and hasattr(value, "dtype")


def flatten_contents(contents: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(contents, tuple | list) and any(map(is_array, contents)):
        names = getattr(
            contents, "_fields", [*POSITIONAL_NAMES, *range(len(POSITIONAL_NAMES), len(contents))]
        )
        contents = dict(zip(names, contents, strict=False))
    if not isinstance(contents, Mapping):
        yield prefix.removesuffix(".") or "an unnamed value", contents
        return
    for name, value in contents.items():
        yield from flatten_contents(value, f"{prefix}{name}.")


def convert_file(source_path: str, destination_path: str) -> None:
    tensors: dict[str, abi.Tensor] = {}
    metadata: dict[str, Any] = {}
    live_arrays: list[Any] = []
    for name, value in flatten_contents(load_contents(source_path)):
        if value is None:
            continue
        if not is_array(value) or len(value.shape) == 0:
            metadata[name] = value.item() if is_array(value) else value
            continue
        if is_tensor(value):
            metadata[f"{name}_strides"] = list(value.stride())
        try:
            tensors[name] = make_tensor_view(
                value.contiguous() if is_tensor(value) else value.copy("C"), live_arrays
            )
        except InvalidOutputError:
            metadata[
                f"{name} (unsupported: {len(value.shape)} axes of {value.dtype})".replace(
                    "torch.", ""
                )
            ] = ""

    def make_strings(values: list[Any]) -> Any:
        return (ctypes.c_char_p * len(values))(*(str(v).encode(errors="replace") for v in values))

    reply = abi.Reply()
    if load_worker_library().attncheck_write_tensors(
        os.fsencode(destination_path),
        len(tensors),
        make_strings(list(tensors)),
        (abi.Tensor * len(tensors))(*tensors.values()),
        2 * len(metadata),
        make_strings([text for entry in metadata.items() for text in entry]),
        ctypes.byref(reply),
    ):
        raise OSError(reply.message.decode(errors="replace"))


def main() -> None:
    """Exits with the reason as the last line of standard error."""
    try:
        convert_file(*sys.argv[1:])
    except ImportError as error:
        sys.exit(f"reading it needs {error.name}, which {sys.executable} lacks; see --python")
    except Exception as error:
        sys.exit(" ".join(f"it cannot be read: {error}".split())[:300])
