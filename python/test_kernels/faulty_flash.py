"""The example's three entry points, each with a different injected fault."""

import functools

import flash_cpu


def inject_fault(function, name, corrupt):
    @functools.wraps(function)
    def call_with_fault(*tensors, **options):
        if name in options:
            options[name] = corrupt(options[name])
        return function(*tensors, **options)

    return call_with_fault


flash_attn_func = inject_fault(flash_cpu.flash_attn_func, "causal", lambda _: False)
flash_attn_varlen_func = inject_fault(
    flash_cpu.flash_attn_varlen_func, "max_seqlen_k", lambda max_length: min(max_length, 2)
)
flash_attn_with_kvcache = inject_fault(flash_cpu.flash_attn_with_kvcache, "v", lambda new: new * 0)
