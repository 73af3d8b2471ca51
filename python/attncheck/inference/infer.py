"""Runs the probes in order, and collects their results as a contract."""

import re
import sys
from dataclasses import replace
from typing import Any

from attncheck.adapter import LoadError
from attncheck.arguments import Settings
from attncheck.arrays import JaxArrays
from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.refusals import is_stated_limit
from attncheck.binding.roles import PAGE_ROLES, TENSOR_ROLES
from attncheck.binding.signature import KernelSignature
from attncheck.contract import Contract
from attncheck.inference import features
from attncheck.inference.layout_search import LayoutMatch, LayoutSearch
from attncheck.inference.libraries import list_libraries, make_arrays
from attncheck.inference.limits import BackwardLimitFinder, LimitFinder
from attncheck.inference.probe_call import CallShape
from attncheck.inference.results import infer_lse, infer_weights
from attncheck.inference.serving import infer_serving
from attncheck.inference.training import infer_training
from attncheck.kernel import MASK_EXCLUDES_CAUSAL
from attncheck.load_context import LoadContext
from attncheck.loading import format_exception
from attncheck.parameter_matching import find_integer_attribute
from attncheck.probing import Probe, ProbeRequest

POSITIONAL_CAPABILITIES = {"causal", "window", "alibi", "chunk"}
LAYOUT_ADVICE = (
    'If it accepts only some sizes or dtypes, add @attncheck.backend(supports="dtype=f16 '
    'head_dim=96"). If it needs a GPU, add --device cuda. For another layout, check a wrapper that '
    "takes [batch, heads, length, size], or set `layout` in a contract's [interface] table."
)


def get_function_name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__)).lower()


def find_fixed_sizes(signature: KernelSignature) -> dict[str, int]:
    """Returns the sizes that a module instance stores as attributes, such as `num_heads`."""
    sizes = {}
    for role in {"heads", "head_dim"} - signature.names.keys():
        names = "|".join(name for name in TENSOR_ROLES[role].names.split() if len(name) > 1)
        if size := find_integer_attribute(signature.function, names, searches_file=False):
            sizes[role] = size
    return dict(sorted(sizes.items()))


def describe_failure(searches: list[LayoutSearch]) -> str:
    errors = searches[0].errors if searches else []
    if not errors:
        return f"no probe satisfies `supports`, or no array library is installed. {LAYOUT_ADVICE}"
    bound, shape, error = next((entry for entry in errors if is_stated_limit(entry[2])), errors[0])
    q_shape = bound.layout.compute_shape((shape.batch, shape.heads, shape.q_len, shape.head_dim))
    return (
        f"every probe call failed, in every layout. With a {shape.dtype} query of shape "
        f"{list(q_shape)}:\n{format_exception(error)}\n{LAYOUT_ADVICE}"
    )


def find_layout(
    signature: KernelSignature, context: LoadContext, fixed_sizes: dict[str, int]
) -> tuple[str, LayoutMatch]:
    """Returns the library and the layout. Sets the arrays and the device of `context`."""
    candidates = [(library, context.device) for library in list_libraries(signature, context)]
    if context.device == "cpu" and "torch" in sys.modules:
        candidates.append(("torch", "cuda"))
    searches: list[LayoutSearch] = []
    matches: list[tuple[tuple[bool, bool], str, LayoutMatch]] = []
    for library, device in candidates:
        if device != candidates[0][1] and (matches or not sys.modules["torch"].cuda.is_available()):
            continue
        context.device = device
        try:
            arrays = make_arrays(library, context)
        except ImportError:
            continue
        search = LayoutSearch(signature, arrays, context.declaration.supports, fixed_sizes)
        searches.append(search)
        if match := search.find_match():
            # NumPy's functions accept a tensor, but then return a NumPy array.
            rank = match.evidence.mixes_positions, not search.has_foreign_result
            matches.append((rank, library, match))
            if all(rank):
                break
    if not matches:
        raise LoadError(describe_failure(searches))
    _, library, match = max(matches, key=lambda entry: entry[0])
    if not (match.evidence.mixes_positions or match.evidence.isolates_values):
        raise LoadError(f"the output mixes no keys of V in any known layout. {LAYOUT_ADVICE}")
    context.arrays = match.bound.arrays
    signature.convert_argument = match.bound.arrays.convert_argument
    return library, match


def has_kv_cache(bound: BoundKernel) -> bool:
    names = " ".join(bound.signature.names.get(role, "") for role in ("k", "kv", "kv_lens"))
    has_cache_name = re.search("cache|context|ctx", names.lower())
    return bool(has_cache_name or bound.names.keys() & {*PAGE_ROLES, "q_offset"})


def has_sdpa_signature(bound: BoundKernel) -> bool:
    names = set(bound.kernel.list_bound_names())
    return names >= {"attn_mask", "dropout_p", "is_causal"} and "key_padding_mask" not in names


def bind_options(bound: BoundKernel, shape: CallShape, takes: list[str]) -> None:
    for mask in bound.kernel.list_masks():
        mask.prefer_axes(bound.layout.axes.replace("l", "q") + "k")
    probe = Probe(bound.run_call, bound.arrays, "", bottom_right=shape.q_len == 1, shape=shape)
    bound.kernel.bind_parameters(probe, takes)
    if has_sdpa_signature(bound):
        # PyTorch's polarity outranks the probes, unless the kernel rejects a boolean mask.
        inferred = bound.kernel.get_settings()
        bound.kernel.apply_settings(inferred | {"mask_polarity": "true_visible"})
        request = ProbeRequest(mask=False, mask_axes=inferred["mask_axes"])
        if isinstance(probe.run_request(request), BaseException):
            bound.kernel.apply_settings(inferred)


def is_always_causal(bound: BoundKernel, shape: CallShape) -> bool:
    if "causal" in bound.get_capabilities():
        return False
    # The function's name outranks the probe, unless a mask argument could supply the rule.
    name = get_function_name(bound.signature.function)
    is_named_causal = "causal" in name and not re.search("(non|not|no|a)_?causal", name)
    if is_named_causal and shape.q_len > 1 and not bound.kernel.list_masks():
        return True
    return features.hides_later_keys(bound, replace(shape, causal=False))


def infer_contract(
    signature: KernelSignature, context: LoadContext
) -> tuple[Contract, list[str], list[str]]:
    """Returns the contract, the kernel's own limits among its clauses, and notes for the report."""
    declaration = context.declaration
    fixed_sizes = find_fixed_sizes(signature)
    library, match = find_layout(signature, context, fixed_sizes)
    bound, shape = match.bound, match.shape
    settings: Settings = bound.settings

    always_causal = is_always_causal(bound, shape)
    bind_options(
        bound, replace(shape, causal=shape.causal or always_causal), declaration.takes.split()
    )
    if always_causal and "causal" not in bound.get_capabilities():
        settings["always_causal"] = "yes"
    capabilities = bound.get_capabilities()
    constraints = [*bound.list_constraints(), *bound.kernel.list_constraints()]
    if "module" in bound.names and not always_causal:
        if features.hides_later_keys(bound, replace(shape, causal=True)):
            capabilities.add("causal")  # through module.is_causal
        if "causal" in capabilities:
            # transformers applies the flag only without a mask, and with several queries.
            constraints += [MASK_EXCLUDES_CAUSAL, "with_causal=0|q_len>1"]

    name = get_function_name(signature.function)
    is_decoder = has_kv_cache(bound) or (shape.q_len == 1 and "decod" in name)
    has_q_lengths = "q_lens" in bound.names
    pads_queries = not (is_decoder or has_q_lengths) and features.do_lengths_pad_queries(
        bound, shape
    )
    shared_lengths = ["q_len=kv_len", "q_pad_right=pad_right"] * pads_queries
    constraints += shared_lengths
    capabilities |= {"q_lens"} if pads_queries else set()
    finder = LimitFinder(
        bound, shape, " ".join([declaration.supports, *shared_lengths]), is_decoder
    )
    finder.limits += [f"{field}={size}" for field, size in fixed_sizes.items()]
    limits = finder.find_limits()

    if capabilities & POSITIONAL_CAPABILITIES:
        is_bottom_right = is_decoder or shape.q_len == 1
        if not (is_bottom_right or bound.has_one_length() or pads_queries) and capabilities & {
            "causal",
            "window",
        }:
            is_bottom_right = features.is_bottom_right(bound, shape, "causal" in capabilities)
        settings["align"] = "bottom_right" if is_bottom_right else "top_left"
        capabilities.add(settings["align"])
    if not features.offers_grouped_heads(bound, shape):
        limits += ["group=1"] * ("groups" in capabilities)
    else:
        capabilities.add("groups")
    if features.offers_value_size(bound, shape):
        capabilities.add("v_dim")
    if len(signature.input_roles) > 1 and not isinstance(bound.arrays, JaxArrays):
        capabilities |= {"strides", "inner_strides", "unaligned"}
    settings |= infer_lse(bound, shape) | infer_weights(bound, shape)
    capabilities |= {"lse", "weights"} & settings.keys()

    if not finder.has_wider_result:
        del settings["result_dtype"]
    # The options' keys from the layout search are replaced by those that bind_options() found.
    settings = {
        k: v for k, v in settings.items() if not re.match("mask|key_padding|bias|window", k)
    }
    bound = BoundKernel(signature, bound.arrays, settings | bound.kernel.get_settings())
    supports = " ".join([*constraints, *limits, declaration.supports])
    bound.probe_page_size = match.bound.probe_page_size
    serving = infer_serving(bound, supports, [shape], "v_dim" in capabilities)
    constraints += serving.constraints
    supports += " group=1" * ("groups" not in capabilities)
    supports += " v_dim=head_dim" * ("v_dim" not in capabilities)
    training = infer_training(bound, context, supports, [shape])
    capabilities |= training.capabilities | serving.capabilities
    if training.step_shape:
        limits += BackwardLimitFinder(bound, training.step_shape, supports, False).find_limits()

    interface = {"library": library, "device": context.device} | bound.settings
    interface |= bound.kernel.get_settings() | bound.get_role_settings()
    if "out" in bound.names:
        constraints += bound.arrays.output_supports.split()
    contract = Contract(
        takes=" ".join(sorted(capabilities)),
        supports=" ".join(dict.fromkeys([*constraints, *limits])),
        declares="lse_base=2" if settings.get("lse_base") == "2" else "",
        interface=interface,
    )
    return contract, limits, training.notes
