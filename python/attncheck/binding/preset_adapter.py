"""Binds functions to presets, and combines them as the variants of one backend."""

from collections.abc import Mapping
from typing import Any

from attncheck.abi import COPIES_OUTPUT, Call
from attncheck.adapter import Adapter
from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.preset import Preset
from attncheck.binding.refusals import RefusalClassifier
from attncheck.binding.serving_values import has_serving_arguments
from attncheck.binding.signature import KernelSignature
from attncheck.inference.optional_features import FeatureSupport
from attncheck.inference.serving import infer_serving
from attncheck.inference.training import infer_training
from attncheck.load_context import LoadContext
from attncheck.probing import Probe


def make_probe(bound: BoundKernel, context: LoadContext) -> Probe:
    assert bound.preset
    declaration = context.declaration
    return Probe(
        bound.run_call,
        bound.arrays,
        f"{bound.arrays.supports} {bound.preset.supports} {declaration.supports}",
        bottom_right=bound.settings.get("align") == "bottom_right"
        or "-top_left" in declaration.takes.split(),
        is_packed=bound.is_packed,
        has_kv_lengths="kv_lens" in bound.names and not bound.is_packed,
    )


def bind_preset(preset: Preset, function: Any, context: LoadContext) -> BoundKernel:
    """Uses the arrays of `context`, or creates PyTorch's."""
    signature = KernelSignature(function, {}, preset.usage)
    arrays = context.arrays or context.make_torch_arrays()
    bound = BoundKernel(signature, arrays, dict(preset.settings), preset)
    if preset.is_probed:
        bound.kernel.bind_parameters(make_probe(bound, context), context.declaration.takes.split())
    return bound


def infer_preset_support(bound: BoundKernel, context: LoadContext) -> FeatureSupport:
    """Probes for the features that a function with the preset's signature may lack."""
    preset = bound.preset
    assert preset
    support = infer_training(bound, context, preset.supports)
    if context.contract:
        return support
    if preset.infer_support:
        support.merge_support(preset.infer_support(bound))
    else:
        supports = f"{bound.arrays.supports} {preset.supports} {context.declaration.supports}"
        has_v_dim = "v_dim" in f"{preset.takes} {context.declaration.takes}".split()
        support.merge_support(infer_serving(bound, supports, [], has_v_dim))
    return support


def make_adapter(
    variants: Mapping[int, BoundKernel], context: LoadContext, variant_names: str = ""
) -> Adapter:
    """`variants` is keyed by index into `variant_names`. Without names, it has the one key 0."""
    probed = {v: infer_preset_support(bound, context) for v, bound in variants.items()}
    offered = {v: b.get_capabilities() | probed[v].capabilities for v, b in variants.items()}
    capabilities = set.union(*offered.values())
    writes_out = all("out" in bound.names for bound in variants.values())
    clauses, declares = {}, []
    for variant, bound in variants.items():
        assert bound.preset
        declares += [*bound.preset.declares.split(), *probed[variant].declares]
        clauses[variant] = [
            *bound.preset.supports.split(),
            *probed[variant].constraints,
            *bound.list_constraints(),
            *bound.kernel.list_constraints(),
            *(f"with_{word}=0" for word in sorted(capabilities - offered[variant])),
            *(bound.arrays.output_supports.split() if writes_out else ()),
        ]
    constraints = [f"variant={','.join(map(str, variants))}"] if variant_names else []
    for variant, variant_clauses in clauses.items():
        constraints += [
            clause if all(clause in c for c in clauses.values()) else f"variant!={variant}|{clause}"
            for clause in variant_clauses
        ]
    last_bound = next(iter(variants.values()))

    def run_call(call: Call) -> str:
        nonlocal last_bound
        last_bound = variants[call.variant if variant_names else 0]
        assert last_bound.preset
        return last_bound.run_call(call) or last_bound.preset.name

    run_refusable_call = RefusalClassifier(run_call)

    def dispatch_call(call: Call) -> str | None:
        # A limit of a probed feature is no fault, even in a kind whose other limits are fixed.
        is_probed = call.gradients or call.dropout or has_serving_arguments(call)
        return run_refusable_call(call) if is_probed else run_call(call)

    takes, kernels = context.declaration.takes.split(), variants.values()
    unpassed = [b.list_unpassed_parameters([*offered[v], *takes]) for v, b in variants.items()]
    # Several variants may call one function, each with a part of its parameters.
    unpassed_names = [
        name
        for bound, names in zip(kernels, unpassed, strict=True)
        for name in names
        if all(
            name in other_names or other.signature.function is not bound.signature.function
            for other, other_names in zip(kernels, unpassed, strict=True)
        )
    ]
    interpretations = [text for bound in kernels for text in bound.kernel.list_interpretations()]
    interpretations += [note for support in probed.values() for note in support.notes]
    return Adapter(
        dispatch_call,
        takes=" ".join(sorted(capabilities)),
        supports=" ".join(dict.fromkeys(constraints)),
        declares=" ".join(dict.fromkeys(declares)),
        variants=variant_names,
        unpassed_parameters=list(dict.fromkeys(unpassed_names)),
        copies=0 if writes_out else COPIES_OUTPUT,
        interpretations=list(dict.fromkeys(interpretations)),
        get_tuning_text=lambda: last_bound.kernel.tuning_text,
        get_note=lambda call: last_bound.get_note(call),
    )
