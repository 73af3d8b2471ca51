"""sdpa: any callable with the signature of PyTorch's scaled_dot_product_attention."""

from dataclasses import replace
from typing import Any

from attncheck.abi import Call
from attncheck.adapter import Adapter, InvalidOutputError
from attncheck.arrays import TorchArrays
from attncheck.binding.preset import Preset
from attncheck.binding.preset_adapter import bind_preset, make_adapter, make_probe
from attncheck.binding.signature import require_function
from attncheck.kernel import MASK_EXCLUDES_CAUSAL
from attncheck.load_context import LoadContext
from attncheck.probing import ProbeRequest
from attncheck.tables import list_float_dtypes

USAGE = "(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None)"
DEFAULTS = {
    "attn_mask": None,
    "dropout_p": 0.0,
    "is_causal": False,
    "scale": None,
    "enable_gqa": False,
}
PRESET = Preset(
    usage=USAGE,
    documented=DEFAULTS,
    takes="strides inner_strides unaligned v_dim",
    # PyTorch documents a boolean mask or one of the query's dtype. takes="mask_dtype" adds float32.
    supports=f"{MASK_EXCLUDES_CAUSAL} mask_dtype=f32|mask_dtype=dtype",
    returns_requested_only=True,
)


class OutputAliasChecker:
    """Retains the previous output's storage, so that an equal address proves aliasing."""

    def __init__(self) -> None:
        self._storage: Any = None

    def record_output(self, output: Any, inputs: tuple[Any, ...]) -> None:
        if type(output) is not type(inputs[0]):
            return  # A Tensor subclass may have no storage.
        previous_storage, self._storage = self._storage, output.untyped_storage()
        address = self._storage.data_ptr()
        if previous_storage is None or previous_storage.data_ptr() != address:
            return
        # Input buffers are reused across calls, so a view of an input is valid.
        if all(tensor.untyped_storage().data_ptr() != address for tensor in inputs):
            raise InvalidOutputError(
                "the output aliases the previous call's output\n"
                "If this is intended, as with CUDA graphs, check a wrapper that clones the output."
            )


def probe_release_constraints(arrays: TorchArrays) -> list[str]:
    """Returns constraints that exclude what this PyTorch release rejects in a minimal call."""
    torch = arrays.torch

    def make_ones(dtype: Any) -> Any:
        return torch.ones(1, 1, 1, 8, dtype=dtype, device=arrays.device)

    probes: dict[str, tuple[Any, dict[str, Any]]] = {
        f"dtype!={info.name}": (getattr(torch, info.array_library_name), {})
        for info in list_float_dtypes()
        if info.bit_count < 32 and hasattr(torch, info.array_library_name)
    }
    probes |= {
        "group=1": (torch.float32, {"enable_gqa": True}),
        "mask_dtype=dtype": (torch.float64, {"attn_mask": make_ones(torch.float32)[..., :1]}),
    }
    constraints = []
    for constraint, (dtype, options) in probes.items():
        try:
            torch.nn.functional.scaled_dot_product_attention(*[make_ones(dtype)] * 3, **options)
        except (RuntimeError, TypeError):
            constraints.append(constraint)
    return constraints


def load_adapter(function: Any, context: LoadContext) -> Adapter:
    require_function(function, USAGE)
    arrays = context.make_torch_arrays()
    supports = " ".join([PRESET.supports, *probe_release_constraints(arrays)])
    bound = bind_preset(replace(PRESET, supports=supports), function, context)
    alias_checker = OutputAliasChecker()

    adapter = make_adapter({0: bound}, context)
    run_unchecked_call = adapter.run

    def run_call(call: Call) -> str | None:
        path = run_unchecked_call(call)
        if not call.is_backward:
            alias_checker.record_output(arrays.convert_result(bound.last_output), bound.last_inputs)
        return path

    adapter.run = run_call
    capabilities = bound.get_capabilities()
    if capabilities & {"causal", "window"}:
        adapter.takes += " top_left"
    # A function may ignore enable_gqa because it always supports grouped heads.
    may_discard_flag = bound.signature.accepts_any_keyword and "groups" not in capabilities
    request = ProbeRequest(is_grouped=True)
    if may_discard_flag and make_probe(bound, context).is_request_honored(request):
        adapter.takes += " groups"
    return adapter
