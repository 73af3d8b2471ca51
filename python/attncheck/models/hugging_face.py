"""Runs a model of the transformers library."""

import inspect
import re
import sys
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
import transformers
from transformers import modeling_utils
from transformers.models.auto import modeling_auto

from attncheck.abi import CROSS, ENCODER, SELF
from attncheck.adapter import LoadError
from attncheck.models import AttentionFunction, ModelRequest, ModelResult, ModelRunner
from attncheck.models.weight_readout import record_weights

MIN_RELEASE = (4, 48)
MAX_LOADED_WINDOW = 32
WINDOW_NAMES = ("sliding_window", "attention_chunk_size", "local_attention", "window_size")
# Before 4.54, a model with one of these values of cache_implementation needs its cache allocated.
ALLOCATED_CACHES = {"hybrid": "HybridCache", "hybrid_chunked": "HybridChunkedCache"}
CACHE_NAMES = ("cache", "past_key_values")  # varies between releases
PASSED_NAMES = {"input_ids", "attention_mask", "output_attentions", "return_dict"}
SOURCE_NAMES = {"decoder_input_ids", "decoder_attention_mask"}
LENGTH_NAMES = (
    "max_position_embeddings",
    "max_seq_len",
    "max_sequence_length",
    "max_decoder_position_embeddings",
    "max_encoder_position_embeddings",
)
WEIGHT_ROLES = {
    "attentions": SELF,
    "decoder_attentions": SELF,
    "encoder_attentions": ENCODER,
    "cross_attentions": CROSS,
}


def require_supported_release() -> None:
    release = tuple(map(int, re.findall(r"\d+", transformers.__version__)[:2]))
    if release < MIN_RELEASE:
        raise LoadError(
            f"transformers {transformers.__version__} is too old; 4.48 or later is needed"
        )


def reduce_windows(config: Any) -> list[str]:
    """Shortens the windows and chunks of `config`, so that short sequences cross them."""
    notes = []
    for name in WINDOW_NAMES:
        size = vars(config).get(name)
        if isinstance(size, int) and size > MAX_LOADED_WINDOW:
            setattr(config, name, MAX_LOADED_WINDOW)
            notes.append(f"{name} reduced from {size} to {MAX_LOADED_WINDOW}")
    return notes


def load_pretrained_model(name_or_directory: str, attention: str | None) -> tuple[Any, list[str]]:
    """Returns the model without its head, which is position-wise, and notes for the report."""
    require_supported_release()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(name_or_directory, trust_remote_code=False)
        notes = reduce_windows(config.get_text_config())
        # An explicit value overrides the checkpoint's own, which may name a kernel on the hub.
        config._attn_implementation = attention
        model = transformers.AutoModel.from_pretrained(
            name_or_directory, config=config, attn_implementation=attention, trust_remote_code=False
        )
    except (OSError, ValueError, ImportError) as error:
        raise LoadError(f"transformers cannot load {name_or_directory}: {error}") from None
    return model, notes


def set_attention(model: Any, name: str) -> bool:
    """Selects the attention implementation. Returns False if the model cannot change it."""
    if hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation(name)
    elif any("ALL_ATTENTION_FUNCTIONS" in namespace for namespace in list_namespaces(model)):
        # Before 4.54, any other model has a class for each implementation.
        model.config._attn_implementation = name
    return bool(model.config._attn_implementation == name)


def list_namespaces(model: Any) -> list[dict[str, Any]]:
    """Returns the globals of the Python modules that define the layers of `model`."""
    names = sorted({type(module).__module__ for module in model.modules()})
    return [vars(sys.modules[name]) for name in names if name in sys.modules]


def is_library_function(function: Any) -> bool:
    return getattr(function, "__module__", "").startswith("transformers.")


def is_bidirectional(config: Any) -> bool:
    """Returns whether the configuration removes the causal mask from a decoder's architecture."""
    return (
        getattr(config, "use_bidirectional_attention", None) in (True, "all")
        or getattr(config, "is_causal", True) is False
        or getattr(config, "attn_type", None) == "bi"
    )


def has_position_table(model: Any) -> bool:
    named_tensors = (*model.named_modules(), *model.named_parameters(), *model.named_buffers())
    return any(re.search(r"pos(ition|_emb|_enc)|wpe", name) for name, _ in named_tensors)


def get_max_length(model: Any, config: Any) -> int | None:
    declared = [getattr(config, name, None) for name in LENGTH_NAMES]
    limits = [limit for limit in declared if isinstance(limit, int) and limit > 0]
    for name, module in model.named_modules():
        # RoBERTa and derived models number positions from padding_idx + 1.
        padding_index = getattr(module, "padding_idx", None)
        if name.endswith("position_embeddings") and isinstance(padding_index, int):
            limits.append(len(module.weight) - padding_index - 1)
    return min(limits, default=None)


class HuggingFaceModel(ModelRunner):
    def __init__(self, model: Any, attention: str | None) -> None:
        require_supported_release()
        config = model.config.get_text_config()
        parameters = inspect.signature(model.forward).parameters
        if model.main_input_name != "input_ids":
            raise LoadError(f"{type(model).__name__} takes {model.main_input_name}, not token ids")
        self.model = model
        if attention:
            self.select_attention(attention)
        self.attention = model.config._attn_implementation
        self.version = (
            f"{type(model).__name__} with {self.attention} attention, "
            f"transformers {transformers.__version__}"
        )
        self.vocabulary = model.get_input_embeddings().num_embeddings
        pad_id = getattr(config, "pad_token_id", None)
        self.pad_id = pad_id if isinstance(pad_id, int) and 0 <= pad_id < self.vocabulary else 0
        self.max_length = get_max_length(model, config)
        self.has_source = "decoder_input_ids" in parameters
        self.takes_cache_position = "cache_position" in parameters
        self.pads_mask_to_capacity = False
        self.cache: Any = None
        # An expert's matmul batches the tokens routed to it, so other tokens change its shape.
        if any("experts" in name for name, _ in model.named_modules()):
            self.declares = "key_coupling=yes"

        is_decoder_only = (
            config.model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
            and config.model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
        )
        self.is_causal = self.has_source or (
            (is_decoder_only or getattr(config, "is_decoder", False))
            and not is_bidirectional(config)
        )
        self.takes = {"pad_mask", "weights", "decoder" if self.is_causal else "encoder"}
        if self.has_source:
            self.takes |= {"source", "encoded"}
        elif is_decoder_only and ("position_ids" in parameters or not has_position_table(model)):
            self.takes.add("left_pads")
        self.takes_position_ids = "left_pads" in self.takes and "position_ids" in parameters
        if self.attention != "eager" and set_attention(model, "eager"):
            set_attention(model, self.attention)
            self.takes.add("eager")
        self.cache_name = next((n for n in CACHE_NAMES if self.is_causal and n in parameters), None)
        if self.cache_name:
            self.takes |= {"cache", "chunks", "reorder"}
        # The class of each variant's cache, or None if the model creates it.
        class_name = ALLOCATED_CACHES.get(getattr(config, "cache_implementation", ""), "")
        is_allocated = class_name and not hasattr(model, "set_attn_implementation")
        self.cache_classes = [getattr(transformers, class_name) if is_allocated else None]
        supports_static_cache = any(
            getattr(model, name, False)
            for name in ("_supports_static_cache", "_can_compile_fullgraph")
        )
        if self.cache_name and supports_static_cache and not (self.has_source or is_allocated):
            self.cache_classes.append(transformers.StaticCache)
            self.variants = "default_cache static_cache"
        # A sink absorbs part of each softmax row, so the weights on the keys sum to less than 1.
        if any(name.endswith("sinks") for name, _ in model.named_parameters()):
            self.takes.remove("weights")

        passed = PASSED_NAMES | SOURCE_NAMES
        passed |= {self.cache_name, "use_cache", "cache_position"} if self.cache_name else set()
        passed |= {"position_ids"} if self.takes_position_ids else set()
        self.unpassed_parameters = [
            name for name, p in parameters.items() if name not in passed and p.kind != p.VAR_KEYWORD
        ]

    def select_attention(self, name: str) -> None:
        try:
            is_selected = set_attention(self.model, name)
        except (ValueError, ImportError) as error:
            raise LoadError(f"cannot select the attention {name}: {error}") from None
        if not is_selected:
            raise LoadError(
                f"{type(self.model).__name__} cannot change its attention after construction; "
                f"create it with attn_implementation={name!r}"
            )

    def list_attention_functions(self) -> list[AttentionFunction]:
        registry = modeling_utils.ALL_ATTENTION_FUNCTIONS
        if self.attention in registry and self.attention != "eager":
            # The library's own sdpa function is observed through PyTorch's.
            is_observed = self.attention == "sdpa" and is_library_function(registry["sdpa"])
            return [] if is_observed else [AttentionFunction(registry, self.attention, False)]
        name = "eager_attention_forward"
        return [
            AttentionFunction(namespace, name, is_library_function(namespace[name]))
            for namespace in list_namespaces(self.model)
            if self.attention == "eager" and name in namespace
        ]

    def allocate_cache(self, request: ModelRequest) -> Any:
        cache_class = self.cache_classes[request.variant]
        if not cache_class:
            return None
        options = {
            "config": self.model.config.get_text_config(),
            "max_cache_len": max(request.capacity, request.ids.shape[1]),
            "max_batch_size": len(request.ids),
            "dtype": self.model.dtype,
        }
        parameters = inspect.signature(cache_class).parameters
        return cache_class(**{name: value for name, value in options.items() if name in parameters})

    def probe_static_cache(self) -> None:
        """Some models, such as BLOOM, need the mask padded to a static cache's size."""
        request = replace(self.make_request(2), use_cache=True, capacity=3, variant=1)
        for pads_mask in (False, True):
            self.pads_mask_to_capacity = pads_mask
            with suppress(Exception):
                self.run_request(request)
                return
        self.pads_mask_to_capacity = False  # The checks reproduce and report the exception.

    def probe_features(self) -> None:
        if self.variants:
            self.probe_static_cache()
        with suppress(Exception):  # The checks reproduce and report the exception.
            if not self.run_with_weights(self.make_arguments(self.make_request(3)))[1]:
                self.takes.discard("weights")

    def make_arguments(self, request: ModelRequest) -> dict[str, Any]:
        new_ids, mask = request.ids[:, request.past :], request.real.long()
        if self.has_source:
            return {
                "input_ids": request.source_ids,
                "attention_mask": request.source_real.long(),
                "decoder_input_ids": new_ids,
                "decoder_attention_mask": mask,
            }
        arguments = {"input_ids": new_ids, "attention_mask": mask}
        # Matches generate(). Without left padding, the model's default position_ids are tested.
        if self.takes_position_ids and not request.real[:, 0].all():
            arguments["position_ids"] = (mask.cumsum(-1) - 1).clamp(min=0)[:, request.past :]
        return arguments

    def run_request(self, request: ModelRequest) -> ModelResult:
        if not request.use_eager:
            return self.run_model(request)
        set_attention(self.model, "eager")
        try:
            return self.run_model(request)
        finally:
            set_attention(self.model, self.attention)

    def update_cache(self, request: ModelRequest) -> None:
        if request.past == 0:
            self.cache = self.allocate_cache(request)
        elif request.order is not None and isinstance(self.cache, tuple):
            # Release 4 may return a tuple of tensors for each layer.
            self.cache = tuple(tuple(t[request.order] for t in layer) for layer in self.cache)
        elif request.order is not None:
            self.cache.reorder_cache(request.order)

    def run_model(self, request: ModelRequest) -> ModelResult:
        arguments = self.make_arguments(request)
        if self.cache_name:
            arguments["use_cache"] = request.use_cache
        if self.cache_name and request.use_cache:
            self.update_cache(request)
            arguments[self.cache_name] = self.cache
            if self.pads_mask_to_capacity and request.variant:
                padding = (0, request.capacity - request.ids.shape[1])
                arguments["attention_mask"] = torch.nn.functional.pad(request.real.long(), padding)
            # As in generate(): an allocated cache does not know how many of its slots are filled.
            if self.takes_cache_position and self.cache_classes[request.variant]:
                arguments["cache_position"] = torch.arange(request.past, request.ids.shape[1])
        if request.want_weights:
            result, weights = self.run_with_weights(arguments)
        else:
            result, weights = self.model(**arguments, output_attentions=False, return_dict=True), []
        if request.use_cache:
            self.cache = result[self.cache_name]
        return ModelResult(result[0], result.get("encoder_last_hidden_state"), weights)

    def run_with_weights(self, arguments: dict[str, Any]) -> tuple[Any, list[tuple[int, Any]]]:
        """Returns the model's result, and the weights of its configured attention, if readable."""
        registry = getattr(modeling_utils, "ALL_ATTENTION_FUNCTIONS", {})
        is_registered = self.attention in registry
        if not is_registered and self.attention != "eager":
            return self.model(**arguments, return_dict=True), []
        recorder: Any = (
            record_weights(registry, self.attention) if is_registered else nullcontext([])
        )
        with recorder as recorded:
            result = self.model(**arguments, output_attentions=True, return_dict=True)
        weights = [(role, w) for key, role in WEIGHT_ROLES.items() for w in result.get(key) or ()]
        if is_registered:
            # Some releases fall back to eager attention when output_attentions is set.
            weights = [(role, w) for role, w in weights if any(w is read for read in recorded)]
        return result, weights
