"""Calls a kernel through the interface that Settings describe."""

import contextlib
import math
from typing import Any

from attncheck.abi import F32, F64, Call, Tensor
from attncheck.adapter import InvalidOutputError, LoadError
from attncheck.arguments import Options, Settings
from attncheck.arrays import Arrays, JaxArrays
from attncheck.binding.layout import AXIS_FIELDS, Layout
from attncheck.binding.preset import Preset
from attncheck.binding.role_values import RoleContext
from attncheck.binding.roles import (
    OFFSET_ROLES,
    PAGE_ROLES,
    TENSOR_ROLES,
    find_role,
)
from attncheck.binding.serving_values import CODE_DTYPES, FORMATS
from attncheck.binding.settings import PARAMETER_SUFFIX, get_result_elements
from attncheck.binding.signature import USAGE, KernelSignature
from attncheck.binding.training_mode import enter_training_mode, seed_global_generators
from attncheck.binding.training_steps import TrainingSteps
from attncheck.kernel import Interface, Kernel
from attncheck.reproducer import record_interface
from attncheck.tables import get_dtype_info

DEFAULT_PAGE_SIZE = 16
OUTPUT_NAMES = {"out": "the output", "lse": "lse", "weights": "weights"}
REQUEST_ROLES = ("return_lse", "return_weights")


def get_default_settings(signature: KernelSignature) -> Settings:
    """Returns the values of the keys that a contract may omit and that depend on the signature."""
    is_packed = any(map(signature.is_required, OFFSET_ROLES))
    settings = {"packed": "yes"} if is_packed else {}
    if any(map(signature.is_required, PAGE_ROLES)):
        settings["paged"] = "yes"
    return settings


def has_token_pages(signature: KernelSignature) -> bool:
    """Returns whether a CSR page table is the only source of lengths, so that a page is one key."""
    roles = signature.names.keys()
    return "page_indices" in roles and not roles & {"last_page_len", "kv_lens"}


class BoundKernel:
    def __init__(
        self,
        signature: KernelSignature,
        arrays: Arrays,
        settings: Settings,
        preset: Preset | None = None,
    ) -> None:
        self.signature = signature
        self.arrays = arrays
        self.settings = settings
        self.preset = preset
        self.is_packed = settings.get("packed") == "yes"
        self.is_paged = settings.get("paged") == "yes"
        self.layout = Layout(settings.get("layout", "lhd" if self.is_packed else "bhld"))
        plain_layout = self.layout.remove_joined_axis().text
        default_kv_layout = "blhd" if self.is_packed and self.is_paged else plain_layout
        self.kv_layout = Layout(settings.get("kv_layout", default_kv_layout))
        self.k_layout = Layout(settings.get("k_layout", self.kv_layout.text))
        self.out_layout = Layout(settings.get("out_layout", plain_layout))
        self.lse_layout = Layout(settings.get("lse_layout", "hl" if self.is_packed else "bhl"))
        self._check_joined_axes()
        self.probe_page_size = DEFAULT_PAGE_SIZE  # splits a probe's K and V, which are not paged
        self.lse_factor = 1.0  # multiplies the returned log-sum-exp
        self.last_inputs: tuple[Any, ...] = ()
        self.last_output: Any = None  # as the kernel returned it
        self._last_buffers: dict[str, Any] = {}  # the output buffers that it got, by output
        self.steps = TrainingSteps(self)
        self._roles = TENSOR_ROLES | dict(preset.roles if preset else {})
        self._role_by_name = (
            preset.keywords
            if preset
            else {name: r for r, name in signature.names.items() if self._is_role_passed(r)}
        )
        own_keywords = {name: self._roles[r].capabilities for name, r in self._role_by_name.items()}
        interface = Interface(USAGE, {}, own_keywords)
        if preset:
            interface = Interface(
                preset.usage,
                preset.documented,
                own_keywords,
                preset.always_passes_scale,
                preset.ignored,
            )
        signature.convert_argument = arrays.convert_argument
        self.kernel = Kernel(signature, interface, arrays)
        self.kernel.apply_settings(settings)

    def with_settings(self, settings: Settings) -> "BoundKernel":
        """Returns a copy in which `settings` replace the current values of their keys."""
        merged = self.settings | self.kernel.get_settings() | settings
        bound = BoundKernel(self.signature, self.arrays, merged)
        bound.probe_page_size = self.probe_page_size
        return bound

    @property
    def names(self) -> dict[str, str]:
        """Maps each tensor role that is passed to its parameter. Probing **kwargs adds to it."""
        parameters = self.kernel.own_parameters
        defaults = self.preset.default_keywords if self.preset else ()
        bound = [name for name in self._role_by_name if name in parameters]
        bound.sort(key=lambda name: parameters[name].is_forwarded and name not in defaults)
        return {self._role_by_name[name]: name for name in reversed(bound)}

    def _check_joined_axes(self) -> None:
        roles = self.signature.input_roles
        for key, layout, role in (
            ("layout", self.layout, "qkv"),
            ("kv_layout", self.kv_layout, "kv"),
        ):
            if layout.joined_count != (len(role) if role in roles else 1):
                raise LoadError(
                    f"{key} is {layout.text}, which does not fit the inputs ({', '.join(roles)}); "
                    f"it needs an axis {len(role)} if and only if the kernel takes {role}"
                )

    def _is_role_passed(self, role: str) -> bool:
        if role in self.signature.input_roles:
            return False
        if self.signature.is_required(role):
            return True
        if role in OFFSET_ROLES:
            return self.is_packed and not (self.is_paged and role == "kv_offsets")
        if role in ("page_table", "page_size"):
            return self.is_paged or self._has_optional_pages()
        if TENSOR_ROLES[role].capabilities == "paged":
            return self.is_paged
        if role == "kv_lens":
            return self.is_paged or not self.is_packed
        return not self.is_packed if role == "q_lens" else role != "length"

    def _has_optional_pages(self) -> bool:
        has_roles = self.signature.names.keys() >= {"page_table", "kv_lens"}
        return has_roles and set(self.kv_layout.axes) >= set("bl") and not self.is_packed

    def get_capabilities(self) -> set[str]:
        """Returns the words of `takes` for which the kernel has a parameter or a result."""
        capabilities = {w for role in self.names for w in self._roles[role].capabilities.split()}
        if self.preset:
            capabilities |= set(self.preset.takes.split())
        else:
            capabilities -= {"lse", "weights"}
            capabilities |= {"lse", "weights"} & self.settings.keys()
        if self.settings.get("always_causal") == "yes":
            capabilities.add("causal")
        return capabilities | self.kernel.get_capabilities()

    def list_probed_roles(self) -> set[str]:
        return {role for role in self.names if self._roles[role].probed_capabilities}

    def get_probed_capabilities(self) -> set[str]:
        """Returns the further words of `takes` that the parameters could provide."""
        words = {w for role in self.names for w in self._roles[role].probed_capabilities.split()}
        return words | ({"dropout"} if self.kernel.find_dropout() else set())

    def list_constraints(self) -> list[str]:
        """Returns the clauses of `supports` that follow from the signature and the layouts."""
        names = self.names
        missing = [axis for axis in AXIS_FIELDS if axis not in self.layout.axes]
        constraints = [f"{AXIS_FIELDS[a]}=1" for a in missing if not (a == "b" and self.is_packed)]
        if "h" not in self.kv_layout.axes and "h" in self.layout.axes:
            constraints.append("kv_heads=1")
        constraints += ["packed=1"] * self.is_packed + ["page_size>0"] * self.is_paged
        constraints += ["page_size=1"] * (self.is_paged and has_token_pages(self.signature))
        constraints += ["real_keys>0"] * ("last_page_len" in names)
        copies_pool = "kv" in self.signature.input_roles or isinstance(self.arrays, JaxArrays)
        if copies_pool and names.keys() & PAGE_ROLES:
            constraints += ["k_layout!=far", "v_layout!=far"]
        if "out" in names:  # Autograd copies all the memory that a modified view spans.
            constraints.append("backward=0|out_layout!=far")
        if self.has_one_length():
            constraints.append("q_len=kv_len")
        if "offsets" in names:
            constraints.append("q_pad_right=pad_right")
        constraints += ["quantized=1"] * ("required_format" in self.settings)
        constraints += ["sparse=indices"] * self.signature.is_required("topk_indices")
        if "q_offset" in names:
            constraints.append("q_len<=kv_len")
        if self.settings.get("always_causal") == "yes":
            constraints.append("with_causal=1")
        return constraints

    def has_one_length(self) -> bool:
        """Returns whether the signature cannot express different query and key lengths."""
        has_length = "length" in self.names and "l" in self.layout.axes
        return has_length or "offsets" in self.names or "qkv" in self.signature.input_roles

    def has_training_flag(self) -> bool:
        """Returns whether the kernel can tell training mode from evaluation mode."""
        function = self.signature.function
        is_module = hasattr(getattr(function, "__self__", function), "training")
        return is_module or bool(self.names.keys() & {"training", "module"})

    def get_role_settings(self) -> Settings:
        """Returns a ROLE_parameter key for each role that is passed."""
        roles = {self.signature.names[role]: role for role in self.signature.input_roles}
        for name in self.kernel.list_bound_names():
            declared_name = self.signature.declared_names.get(name, name)
            roles[declared_name] = self._role_by_name.get(name) or str(find_role(name))
        return {
            role + PARAMETER_SUFFIX: ",".join(name for name in roles if roles[name] == role)
            for role in roles.values()
        }

    def list_unpassed_parameters(self, takes: list[str]) -> list[str]:
        passed = {
            name
            for role, name in self.names.items()
            if not (words := self._roles[role].probed_capabilities) or {*words.split()} & {*takes}
        }
        if "weights" not in self.get_capabilities():
            passed.discard(self.names.get("return_weights", ""))
        names = self.kernel.list_unpassed_parameters(takes)
        names += [name for name in self.kernel.own_parameters if name not in passed]
        return [self.signature.declared_names.get(name, name) for name in dict.fromkeys(names)]

    def _split_into_pages(self, view: Any) -> Any:
        batch, heads, length, size = view.shape
        page_size = math.gcd(length, self.probe_page_size)
        view = view.reshape(batch, heads, length // page_size, page_size, size)
        pages = self.arrays.permute_axes(view, (0, 2, 1, 3, 4))
        return self.arrays.make_contiguous(pages).reshape(-1, heads, page_size, size)

    def _convert_views(self, layout: Layout, *views: Any) -> Any:
        return layout.convert_views(self.arrays, *views, keeps_strides=self.preset is not None)

    def _encode_probe_inputs(self, call: Call, q: Any, k: Any, v: Any) -> tuple[Any, ...]:
        """A probe holds its codes in floats. It has no format if the kernel requires one."""
        required = self.settings.get("required_format", "")
        k_format = call.k_format or (required and FORMATS[required.replace("fp8_q", "e4m3")][0])
        if not k_format or not get_dtype_info(call.k.dtype).is_float:
            return q, k, v
        dtype, convert = CODE_DTYPES[k_format], self.arrays.convert_dtype
        has_fp8_q = call.q_format if call.k_format else required == "fp8_q"
        return convert(q, dtype) if has_fp8_q else q, convert(k, dtype), convert(v, dtype)

    def _convert_cache(self, call: Call, view: Any) -> Any:
        if self.is_paged and not call.page_table:
            view = self._split_into_pages(view)
        is_optional_pool = call.page_table and self.is_packed and not self.is_paged
        layout = Layout("blhd") if is_optional_pool else self.kv_layout.remove_joined_axis()
        return self._convert_views(layout, view)

    def _make_inputs(self, call: Call, q: Any, k: Any, v: Any) -> tuple[Any, ...]:
        roles, k_layout, v_layout = self.signature.input_roles, self.k_layout, self.kv_layout
        if "qkv" in roles:
            return (self._convert_views(self.layout, q, k, v),)
        q = self._convert_views(self.layout, q)
        if "kv" in roles:
            return q, self._convert_views(v_layout, k, v)
        if call.page_table and self.is_packed and not self.is_paged:
            k_layout = v_layout = Layout("blhd")
        return q, self._convert_views(k_layout, k), self._convert_views(v_layout, v)

    def _list_buffers(self, call: Call, names: dict[str, str]) -> list[tuple[str, Layout, Any]]:
        """Returns the role, the layout and a view of each output that the kernel writes."""
        arrays = self.arrays
        buffers = [("out", self.out_layout, arrays.make_view(call.out))] if "out" in names else []
        if "lse_buffer" in names and call.lse.data:
            buffers.append(("lse_buffer", self.lse_layout, arrays.make_view(call.lse)))
        elif "lse_buffer" in names and self.signature.is_required("lse_buffer"):
            dtype = F64 if call.q.dtype == F64 else F32
            scratch = arrays.make_filled_array((*call.q.shape[:3], 1), 0, dtype)
            buffers.append(("lse_buffer", self.lse_layout, scratch))
        return buffers

    def _make_options(self, values: dict[str, Any], names: dict[str, str]) -> Options:
        options: Options = {}
        for name, parameter in self.kernel.own_parameters.items():
            role = self._role_by_name[name]
            value = values.get(role) if names[role] == name else None
            if role in REQUEST_ROLES and not value:
                if parameter.is_required or parameter.default:
                    options[name] = False
            elif value is not None or parameter.is_required:
                options[name] = value
        return options

    def invoke_kernel(self, call: Call) -> Any:
        """Returns the kernel's result. Also stores the outputs for which it takes a buffer."""
        if self.preset and self.preset.rewrite_call:
            call = self.preset.rewrite_call(call)
        arrays, names = self.arrays, self.names
        record_interface(self)
        q, k, v = map(arrays.make_view, (call.q, call.k, call.v))
        q, k, v = self._encode_probe_inputs(call, q, k, v)
        required_roles = [r for r in names if self.kernel.own_parameters[names[r]].is_required]
        is_training = bool(
            call.dropout or (call.gradients and self.settings.get("training") != "no")
        )
        context = RoleContext(
            call,
            arrays,
            names,
            required_roles,
            lambda view: self._convert_views(self.kv_layout, view),
            lambda view: self._convert_cache(call, view),
            lambda view: self._convert_views(self.layout, view),
            self.settings,
            needs_kv_lengths=self.is_paged or "kv_lens" in required_roles,
            is_training=is_training,
        )
        if call.page_table:
            context.page_table = arrays.make_array_view(call, "page_table")
            context.page_size = k.shape[2]
        elif self.is_paged:
            k, v = self._split_into_pages(k), self._split_into_pages(v)
            context.page_table = arrays.make_int32_array(range(k.shape[0])).reshape(call.batch, -1)
            context.page_size = k.shape[2]
        values = {role: get(context) for role in names if (get := self._roles[role].get_value)}
        buffers = self._list_buffers(call, names)
        values |= {role: self._convert_views(layout, view) for role, layout, view in buffers}
        self.last_inputs = self._make_inputs(call, q, k, v)
        options = self._make_options(values, names)
        self._last_buffers = {role.removesuffix("_buffer"): values[role] for role, _, _ in buffers}
        if call.dropout and not call.dropout_call:
            seed_global_generators(call.dropout_seed)
        function = self.signature.function
        with enter_training_mode(function) if is_training else contextlib.nullcontext():
            result = self.kernel.invoke_function(call, self.last_inputs, options)
        for role, layout, view in buffers:
            if not arrays.shares_address(values[role], view):
                layout.store_array(arrays, values[role], view, role)
            if role == "lse_buffer" and self.lse_factor != 1:
                view *= self.lse_factor
        return result

    def _select_elements(self, result: Any, outputs: list[str]) -> list[Any]:
        """Returns the element of `result` that holds each of `outputs`."""
        if self.preset and self.preset.returns_requested_only:
            selected = result if len(outputs) > 1 else [result][: len(outputs)]
            if not isinstance(selected, tuple | list) or len(selected) != len(outputs):
                names = ", ".join(OUTPUT_NAMES[output] for output in outputs)
                raise InvalidOutputError(f"expected a tuple of {names}")
            return list(selected)
        elements, selected = get_result_elements(result), []
        # A kernel may return a tuple only when another output is requested.
        first = elements.get("array", elements.get("tuple[0]"))
        if first is not None:
            elements |= {"array": first, "tuple[0]": first}
        for output in outputs:
            key = self.settings.get("result", "array")
            key = key if output == "out" else self.settings.get(output, "tuple[1]")
            if key not in elements:
                raise InvalidOutputError(f"expected {OUTPUT_NAMES[output]} in {key} of the result")
            # PyTorch returns its auxiliary outputs in a named tuple.
            selected.append(getattr(elements[key], output, elements[key]))
        return selected

    def find_output(self, result: Any) -> Any:
        """Returns the output among `result`, or None if there is none."""
        try:
            elements = self._select_elements(result, [] if "out" in self.names else ["out"])
        except InvalidOutputError:
            return None
        return self.arrays.convert_result(elements[0]) if elements else None

    def _store_output(self, output: str, element: Any, tensor: Tensor) -> None:
        arrays, name = self.arrays, OUTPUT_NAMES[output]
        array = arrays.convert_result(element)
        if array is None:
            raise InvalidOutputError(f"{name} is a {type(element).__name__}, not an array")
        if output == "lse":
            layout, may_convert = self.lse_layout, not self.preset
            if self.lse_factor != 1:
                array = arrays.convert_dtype(array, F64) if arrays.has_dtype(F64) else array
                array = array * self.lse_factor
        else:
            weights_layout = self.settings.get("weights_layout", "bhld")
            layout = self.out_layout if output == "out" else Layout(weights_layout)
            is_wider = array.dtype.itemsize > get_dtype_info(tensor.dtype).byte_count
            may_convert = is_wider and self.settings.get("result_dtype") == "wider"
        if may_convert:
            array = arrays.convert_dtype(array, tensor.dtype)
        layout.store_array(arrays, array, arrays.make_output_view(tensor), name)

    def select_outputs(self, call: Call, result: Any) -> dict[str, Any]:
        """Returns each output that `call` requests, from `result` or the last buffers."""
        requested = [output for output in OUTPUT_NAMES if getattr(call, output).data]
        returned = [output for output in requested if not self._has_buffer(output)]
        outputs = dict(zip(returned, self._select_elements(result, returned), strict=True))
        return outputs | {o: self._last_buffers[o] for o in requested if o in self._last_buffers}

    def _has_buffer(self, output: str) -> bool:
        return {"out": "out", "lse": "lse_buffer"}.get(output) in self.names

    def store_outputs(self, call: Call, outputs: dict[str, Any]) -> None:
        self.last_output = outputs.get("out")
        for output, element in outputs.items():
            if not self._has_buffer(output):
                self._store_output(output, element, getattr(call, output))

    def store_results(self, call: Call, result: Any) -> None:
        self.store_outputs(call, self.select_outputs(call, result))

    def run_call(self, call: Call) -> str:
        if call.is_backward:
            self.steps.run_backward(call)
        elif call.gradients:
            self.steps.run_forward(call)
        else:
            self.store_results(call, self.invoke_kernel(call))
        return self.kernel.tuning_text

    def get_note(self, call: Call) -> str:
        names = self.steps.missing_gradients if call.is_backward else []
        return f"the backward pass gave no gradient for {', '.join(names)}" if names else ""
