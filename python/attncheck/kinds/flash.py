"""flash: FlashAttention's three entry points, each a variant of one backend."""

import inspect
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from attncheck.abi import Call
from attncheck.adapter import Adapter, LoadError
from attncheck.binding.preset import Preset
from attncheck.binding.preset_adapter import bind_preset, make_adapter
from attncheck.binding.refusals import RefusalClassifier
from attncheck.binding.signature import KernelSignature
from attncheck.declaration import Declaration, get_declaration
from attncheck.libraries.flash_attention import (
    DOCUMENTED,
    ENTRY_POINTS,
    VARIANT_NAMES,
    find_release,
    list_generic_variants,
)
from attncheck.load_context import LoadContext
from attncheck.refusal import is_deliberate_refusal

__all__ = ["DOCUMENTED", "ENTRY_POINTS", "load_adapter"]


def find_functions(target: Any, context: LoadContext) -> dict[str, Any]:
    """Maps entry point names to functions. flash_attn_func also selects its module's other two."""
    names = [entry.name for entry in ENTRY_POINTS]
    if inspect.ismodule(target):
        module = target
    elif target is getattr(context.module, names[0], None):
        module = context.module
    else:
        parameters = KernelSignature(target, {}, ENTRY_POINTS[0].usage).parameters
        index = 2 if "cache_seqlens" in parameters else 1 if "cu_seqlens_q" in parameters else 0
        return {names[index]: target}
    found = {name: getattr(module, name) for name in names if hasattr(module, name)}
    if not found:
        raise LoadError(f"the module defines none of {', '.join(names)}")
    return found


def remove_overridden_limits(preset: Preset, supports: str) -> Preset:
    """Removes each limit on a single field that the user's `supports` mentions."""
    declared = set(re.findall(r"\w+", supports))
    clauses = preset.supports.split()
    kept = [c for c in clauses if "|" in c or re.split(r"\W", c)[0] not in declared]
    return replace(preset, supports=" ".join(kept))


def allow_page_size_refusal(run_call: Callable[[Call], Any]) -> Callable[[Call], Any]:
    """FlashAttention 2 documents that the page size must be a multiple of 256."""

    def run_paged_call(call: Call) -> Any:
        try:
            return run_call(call)
        except (AssertionError, ValueError, RuntimeError) as error:
            is_undocumented = call.page_table and call.k.shape[2] % 256 and "256" in str(error)
            if is_undocumented and is_deliberate_refusal(error, ["block size"]):
                raise NotImplementedError(str(error)) from None
            raise

    return run_paged_call


def load_adapter(target: Any, context: LoadContext) -> Adapter:
    functions = find_functions(target, context)
    if not context.contract:
        declarations = map(get_declaration, [target, *functions.values()])
        context.declaration = next((d for d in declarations if d != Declaration()), Declaration())
    release = find_release(functions)
    if release:
        context.prefer_cuda()
    presets = {
        variant: remove_overridden_limits(preset, context.declaration.supports)
        for variant, preset in (release or list_generic_variants(functions)).items()
        if preset.name.partition(" ")[0] in functions
    }
    variants = {
        variant: bind_preset(preset, functions[preset.name.partition(" ")[0]], context)
        for variant, preset in presets.items()
    }
    adapter = make_adapter(variants, context, " ".join(VARIANT_NAMES[: max(2, *variants) + 1]))
    adapter.version = str(getattr(context.module, "__version__", ""))
    adapter.run = (RefusalClassifier if release else allow_page_size_refusal)(adapter.run)
    return adapter
