"""Probes for a backward pass, for the arguments in which it differentiates, and for dropout."""

import sys
from collections.abc import Iterable
from dataclasses import replace

from attncheck.arguments.scalars import Dropout
from attncheck.arrays import JaxArrays, TorchArrays
from attncheck.binding.autodiff import NoDerivativeError
from attncheck.binding.bound_kernel import BoundKernel
from attncheck.binding.refusals import is_stated_limit
from attncheck.inference.optional_features import FeatureSupport, generate_shapes, is_parameter_read
from attncheck.inference.probe_call import CallShape, ProbeCall, count_nonzero
from attncheck.load_context import LoadContext

BACKWARD_CAPABILITIES = ("backward", "grad_subsets", "dout_strides", "dmask", "dsinks", "dlse")
PROBE_DROPOUT = 0.5


def make_step_probe(bound: BoundKernel, shape: CallShape) -> ProbeCall:
    """The values give a nonzero gradient in every input."""
    probe = ProbeCall(bound, shape)
    probe.q[..., 0] = 1
    probe.k[:, :, 1::3, 0] = 1
    probe.v[:, :, ::2] = 1
    probe.request_gradients()[...] = 1
    return probe


def is_output_random(probe: ProbeCall) -> bool:
    """Compares two forward passes of `probe`, between which the generators advance."""
    if probe.run_forward():
        return False
    first = probe.out * 1
    probe.call.dropout_call = 1
    return not probe.run_forward() and count_nonzero(abs(probe.out - first) > 0.01) > 0


def is_differentiable(bound: BoundKernel, shape: CallShape, name: str) -> bool:
    """`name` is "mask" or "sinks". An accident counts as True, so that the checks report it."""
    probe = make_step_probe(bound, shape)
    probe.request_argument_gradient(name)
    if error := probe.run_step():
        return not is_stated_limit(error) and not probe.run_inference()
    return name not in bound.steps.missing_gradients


def uses_lse_gradient(bound: BoundKernel, shape: CallShape) -> bool:
    probe = make_step_probe(bound, shape)
    probe.request_gradients()[...] = 0
    probe.request_output("lse")
    probe.request_output("dlse")[...] = 1
    if probe.run_step():
        return False
    return any(
        count_nonzero(bound.arrays.make_output_view(g)) for g in (probe.call.dq, probe.call.dk)
    )


def can_differentiate(bound: BoundKernel) -> bool:
    """Requires a preceding call, whose output shows whether JAX computed it."""
    if bound.is_paged or "required_format" in bound.settings:
        return False
    jax = sys.modules.get("jax")
    is_jax_output = jax is not None and isinstance(bound.last_output, jax.Array)
    return is_jax_output or isinstance(bound.arrays, TorchArrays)


def infer_backward(bound: BoundKernel, shapes: Iterable[CallShape]) -> FeatureSupport:
    support = FeatureSupport()
    for shape in shapes:
        if not can_differentiate(bound):
            return support
        error = make_step_probe(bound, shape).run_step()
        if error is None and len(bound.steps.missing_gradients) == 3:
            if "causal" in bound.get_capabilities() and not shape.causal:
                # A kernel that detaches only in some calls has a backward pass, with a fault.
                shape = replace(shape, causal=True)
                error = make_step_probe(bound, shape).run_step()
            if error or len(bound.steps.missing_gradients) == 3:
                return support
        if error is None or not is_stated_limit(error):
            break
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        support.notes = support.notes or [f"no backward pass ({reason})"]
        if isinstance(error, NoDerivativeError):
            return support
    else:
        return support
    support = FeatureSupport({"backward", "grad_subsets", "dout_strides"})
    if error:
        return support
    support.step_shape = shape
    if bound.has_training_flag() and is_output_random(make_step_probe(bound, shape)):
        bound.settings["training"] = "no"
        support.notes.append("differentiated in evaluation mode, since training mode is random")
    offered = bound.get_capabilities()
    if "additive_mask" in offered and is_differentiable(bound, shape, "mask"):
        support.capabilities.add("dmask")
    if "sinks" in offered and is_differentiable(bound, shape, "sinks"):
        support.capabilities.add("dsinks")
    if "lse" in offered and uses_lse_gradient(bound, shape):
        support.capabilities.add("dlse")
    return support


def offers_dropout(
    bound: BoundKernel, shape: CallShape, dropout: Dropout, support: FeatureSupport
) -> bool:
    if isinstance(bound.arrays, JaxArrays) and not bound.names.keys() & {"seed", "generator"}:
        return False
    probe = ProbeCall(bound, shape)
    probe.v[:, :, 0] = 1  # The output is the first key's weight, which is dropped or doubled.
    probe.run_kernel()
    weights = probe.out * 1
    probe.call.dropout = PROBE_DROPOUT
    error = probe.run_kernel()
    if isinstance(error, TypeError) and "not callable" in str(error):
        dropout.is_callable = isinstance(bound.arrays, TorchArrays)
        return dropout.is_callable
    if error:
        return not is_stated_limit(error)
    if count_nonzero(abs(probe.out - weights) > weights / 2):
        return True
    # An inference kernel, or one that never reads the rate, has it only to match a signature.
    declared_name = bound.signature.declared_names.get(dropout.name, dropout.name)
    if support.capabilities and is_parameter_read(bound.signature.function, declared_name):
        return True
    support.notes.append(f"`{declared_name}` has no effect")
    return False


def infer_training(
    bound: BoundKernel, context: LoadContext, supports: str, preferred: Iterable[CallShape] = ()
) -> FeatureSupport:
    """`supports` limits the probes, which try the `preferred` shapes first."""
    support = FeatureSupport()
    if context.is_forward_only or context.contract:
        return support
    declaration = context.declaration
    excluded = {*declaration.takes.split(), *supports.split()}
    supports = f"{bound.arrays.supports} {supports} {declaration.supports}"
    excluded |= set(declaration.supports.split())
    if not excluded & {"-backward", "backward=0"} and bound.arrays.is_traceable():
        step_supports = supports.replace("backward=0|", "")
        support = infer_backward(bound, generate_shapes(bound, step_supports, preferred))
    dropout = bound.kernel.find_dropout()
    if dropout and not excluded & {"-dropout", "dropout=0"}:
        shape = next(generate_shapes(bound, supports, preferred), None)
        if shape and offers_dropout(bound, shape, dropout, support):
            support.capabilities.add("dropout")
    return support
