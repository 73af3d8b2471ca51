"""The example's entry points behind wrappers that hide their signatures."""

import flash_cpu


def hide_signature(function):
    def forward_call(*args, **kwargs):
        if kwargs.get("block_table") is not None and args[1].shape[1] % 256:
            raise RuntimeError("the page size must be a multiple of 256")
        return function(*args, **kwargs)

    return forward_call


flash_attn_varlen_func = hide_signature(flash_cpu.flash_attn_varlen_func)
flash_attn_with_kvcache = hide_signature(flash_cpu.flash_attn_with_kvcache)
