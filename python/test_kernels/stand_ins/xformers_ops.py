"""xformers, in a file outside its package, so that workers share one PyTorch import."""

import torch  # noqa: F401

from xformers.ops import memory_efficient_attention  # noqa: F401
