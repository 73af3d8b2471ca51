"""auto: a target with no kind. Its interface is inferred, or is read from a contract."""

import inspect
import math
from collections.abc import Callable
from typing import Any

from attncheck import libraries
from attncheck.abi import COPIES_INPUTS, COPIES_OUTPUT, Call
from attncheck.adapter import Adapter, LoadError
from attncheck.arguments import Settings
from attncheck.arrays import NumpyArrays
from attncheck.binding.bound_kernel import BoundKernel, get_default_settings
from attncheck.binding.refusals import RefusalClassifier
from attncheck.binding.settings import get_role_overrides, validate_settings
from attncheck.binding.signature import KernelSignature, resolve_callable
from attncheck.contract import Contract
from attncheck.inference.infer import infer_contract
from attncheck.inference.libraries import list_libraries, make_arrays
from attncheck.inference.training import BACKWARD_CAPABILITIES
from attncheck.kinds import flash, py
from attncheck.load_context import LoadContext

PRESET_LOADERS = {
    "flash": flash.load_adapter,
    "py": py.load_adapter,
    "library": libraries.load_adapter,
}
# Keywords that only the spec's own interface has.
PY_KEYWORDS = {"bottom_right", "kv_begin", "q_begin", "q_end", "kv_hole", "q_document", "k_new"}
# Each identifies an entry point of FlashAttention under another name.
FLASH_KEYWORD_SETS = (
    {"k_cache", "k", "cache_seqlens", "rotary_cos", "cache_batch_idx"},
    {"qv", "q_descale", "attention_chunk"},
)
# Words of `takes` that a kernel can satisfy without a parameter for them.
IMPLICIT_CAPABILITIES = {
    *("groups", "v_dim", "top_left", "bottom_right", "strides", "inner_strides", "unaligned"),
    *("broadcast_mask", "mask_dtype", "mixed_dtypes", "threads", "num_splits", "tuning"),
    *(*BACKWARD_CAPABILITIES, "mixed_formats"),
}
# A word of `takes` that each role may also carry: `module.is_causal`, or self-attention's lengths.
SHARED_CAPABILITIES = {"module": "causal", "kv_lens": "q_lens"}


def select_preset(target: Any) -> str:
    """Returns the kind whose documented interface `target` has, or "" if there is none."""
    entry_names = [entry.name for entry in flash.ENTRY_POINTS]
    if libraries.find_preset(target):
        return "library"
    if inspect.ismodule(target):
        return "flash" if any(hasattr(target, name) for name in entry_names) else ""
    try:
        names = inspect.signature(target).parameters.keys()
    except (TypeError, ValueError):
        return ""
    # A hand-written kernel may reuse an entry point's name with another layout.
    is_entry_point = getattr(target, "__name__", "") in entry_names
    is_entry_point |= any(names >= keywords for keywords in FLASH_KEYWORD_SETS)
    if is_entry_point and names >= {"softmax_scale", "window_size"}:
        return "flash"
    return "py" if names & PY_KEYWORDS and "k_cache" not in names else ""


def load_preset(kind: str, target: Any, context: LoadContext) -> Adapter:
    adapter: Adapter = PRESET_LOADERS[kind](target, context)
    library = "numpy" if isinstance(context.arrays, NumpyArrays) else "torch"
    adapter.interface = {
        "kind": kind,
        "library": library,
        "device": context.device,
    }
    return adapter


def list_missing_capabilities(takes: str, offered: set[str]) -> list[str]:
    words = takes.replace(",", " ").split()
    required = {word for word in words if not word.startswith("-") and f"-{word}" not in words}
    return sorted(required - offered - IMPLICIT_CAPABILITIES)


def make_refusing_function(missing: list[str]) -> Callable[[Call], str]:
    def refuse_call(call: Call) -> str:
        raise NotImplementedError(
            f"the contract takes {', '.join(missing)}, for which the kernel has no parameter"
        )

    return refuse_call


def get_contract_settings(contract: Contract, signature: KernelSignature) -> Settings:
    takes = contract.takes.replace(",", " ").split()
    settings = get_default_settings(signature) | {"softcap_off": "0"}
    outputs = [name for name in ("lse", "weights") if name in takes]
    settings |= {name: f"tuple[{index + 1}]" for index, name in enumerate(outputs)}
    if "lse_buffer" in signature.names:
        settings["lse"] = "buffer"
    settings |= contract.interface
    other_alignment = {"top_left": "bottom_right", "bottom_right": "top_left"}.get(
        settings.get("align", "")
    )
    if other_alignment in takes and settings["align"] not in takes:
        raise LoadError(
            f"in [interface], align is {settings['align']}, but takes has {other_alignment}"
        )
    return settings


def load_adapter(target: Any, context: LoadContext) -> Adapter:
    contract = context.contract
    if contract:
        validate_settings(contract.interface)
    has_interface = bool(contract and contract.interface.keys() - {"library", "device"})
    kind = contract.interface.get("kind") if contract and has_interface else select_preset(target)
    if kind:
        return load_preset(kind, target, context)
    overrides = get_role_overrides(contract.interface) if contract else {}
    signature = KernelSignature(resolve_callable(target), overrides)
    limits: list[str] = []
    notes: list[str] = []
    if contract:
        library = contract.interface.get("library") or list_libraries(signature, context)[0]
        make_arrays(library, context)
    else:
        contract, limits, notes = infer_contract(signature, context)
    assert context.arrays
    bound = BoundKernel(signature, context.arrays, get_contract_settings(contract, signature))
    if bound.settings.get("lse_base") == "2" and "lse_base=2" not in contract.declares:
        bound.lse_factor = math.log(2)
    offered = bound.get_capabilities()
    offered |= {word for role, word in SHARED_CAPABILITIES.items() if role in bound.names}
    offered |= bound.get_probed_capabilities()
    missing = list_missing_capabilities(contract.takes, offered)
    copies = 0 if "out" in bound.names else COPIES_OUTPUT
    takes = [*contract.takes.split(), *context.declaration.takes.split()]
    return Adapter(
        make_refusing_function(missing) if missing else RefusalClassifier(bound.run_call),
        takes=contract.takes,
        supports=contract.supports,
        declares=contract.declares,
        unpassed_parameters=bound.list_unpassed_parameters(takes),
        interpretations=notes,
        get_note=bound.get_note,
        copies=copies | (COPIES_INPUTS if "qkv" in signature.input_roles else 0),
        interface=contract.interface | ({"limits": " ".join(limits)} if limits else {}),
        get_tuning_text=lambda: bound.kernel.tuning_text,
    )
