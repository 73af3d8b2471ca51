"""Presets for the entry points of attention libraries, which are recognized by their signatures."""

import inspect
from dataclasses import replace
from typing import Any

from attncheck.adapter import Adapter, LoadError
from attncheck.binding.preset import Preset
from attncheck.binding.preset_adapter import bind_preset, make_adapter
from attncheck.binding.refusals import RefusalClassifier
from attncheck.binding.signature import read_parameters
from attncheck.libraries import flash_mla, flashinfer, pytorch, vllm, xformers
from attncheck.load_context import LoadContext


def find_preset(target: Any) -> Preset | None:
    """The preset's name is that of the library's entry point."""
    is_planned = inspect.isclass(target) and hasattr(target, "plan") and hasattr(target, "run")
    if not callable(target) or (inspect.isclass(target) and not is_planned):
        return None
    parameters = {p.name: p for p in read_parameters(target.plan if is_planned else target)}
    names = parameters.keys()
    if is_planned:
        is_paged = names & {"last_page_len", "paged_kv_last_page_len"}
        is_wrapper = is_paged and "num_qo_heads" in names
        preset = flashinfer.make_wrapper_preset(parameters) if is_wrapper else None
        return preset and replace(preset, name="flashinfer_wrapper")
    if list(names)[:2] == ["q", "k_cache"] and names >= flash_mla.DECODE_NAMES:
        return None if "v_cache" in names else flash_mla.make_decode_preset(target)
    if list(names)[:2] == ["q", "kv"] and names >= flash_mla.SPARSE_NAMES:
        return flash_mla.SPARSE
    if list(names)[:3] not in (["q", "k", "v"], ["query", "key", "value"]):
        return None
    package = str(getattr(target, "__module__", "")).partition(".")[0]
    if names >= {"kv_layout", "pos_encoding_mode", "window_left"}:
        return replace(flashinfer.make_single_preset(parameters), name="flashinfer_single")
    if names >= {"cu_seq_q", "cu_seq_k", "max_q", "max_k", "return_aux"}:
        return replace(pytorch.make_varlen_preset(names), name="varlen_attn")
    if names >= {"score_mod", "block_mask", "kernel_options"}:
        return replace(pytorch.make_flex_preset(names), name="flex_attention")
    if package in ("xformers", "mslk") and names >= {"attn_bias", "p", "output_dtype"}:
        return replace(xformers.PRESET, name="memory_efficient_attention")
    if names >= {"out", "seqused_k", "block_table", "window_size", "k_descale", "qq_bias"}:
        return replace(vllm.make_preset(parameters), name="unified_attention")
    return None


def load_adapter(target: Any, context: LoadContext) -> Adapter:
    preset = find_preset(target)
    if not preset:
        raise LoadError(
            "in [interface], kind is library, but the target has the signature of no entry point "
            "in docs/libraries.md"
        )
    runs_on_cpu = preset.name == "flex_attention"
    if preset.name.startswith("flash_mla"):  # Other code with its signature keeps --device.
        runs_on_cpu = not str(target.__module__).startswith("flash_mla")
    if not (runs_on_cpu or (preset.name == "unified_attention" and vllm.is_interpreted())):
        context.prefer_cuda()
    function = preset.wrap_target(target) if preset.wrap_target else target
    adapter = make_adapter({0: bind_preset(preset, function, context)}, context)
    adapter.run = RefusalClassifier(adapter.run)
    adapter.effort = preset.effort or adapter.effort
    return adapter
