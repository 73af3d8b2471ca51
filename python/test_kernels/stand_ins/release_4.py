"""Release 4, in a file outside its package, so that workers share one PyTorch import."""

import torch  # noqa: F401

from flash_attn.cute import flash_attn_func, flash_attn_varlen_func  # noqa: F401
