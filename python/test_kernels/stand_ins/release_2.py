"""Release 2, in a file outside its package, so that workers share one PyTorch import."""

import torch  # noqa: F401

from flash_attn import (  # noqa: F401
    flash_attn_func,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
