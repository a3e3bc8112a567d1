"""Import this before megatron, to make "cuda" mean the CPU. It changes where tensors live, and none of their values."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn
from unittest.mock import Mock

import torch

_tensor_type = torch.Tensor.type


def _without_cuda(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*arguments: Any, **keywords: Any) -> torch.Tensor:
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        return factory(*arguments, **keywords)

    return make


def _type_as_on_cuda(tensor: torch.Tensor, *arguments: Any, **keywords: Any) -> Any:
    """The optimizers sort tensors by names such as torch.cuda.FloatTensor."""
    result = _tensor_type(tensor, *arguments, **keywords)
    return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result


def _to_host(tensor: Any, as_numpy: bool = False, **_: Any) -> Any:
    """The all-to-all wants its sizes in NumPy, and Megatron converts only those that are on a GPU."""
    return tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor


def leave() -> NoReturn:
    """End every rank together, without the teardown of gloo's groups, which can hang."""
    sys.stdout.flush()
    torch.distributed.barrier()
    os._exit(0)


for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
    setattr(torch, name, _without_cuda(getattr(torch, name)))
torch.Tensor.type = _type_as_on_cuda
torch.Tensor.cuda = lambda tensor, *_, **__: tensor
torch.cuda.current_device = lambda: "cpu"
torch.cuda.synchronize = lambda: None

# Megatron compiles its small functions, which would take a C++ compiler and minutes.
torch.compile = lambda function=None, **_: function or torch.compile

from megatron.core.models.common.embeddings import RotaryEmbedding  # noqa: E402
from megatron.core.tensor_parallel import random  # noqa: E402
from megatron.core.transformer.moe import moe_utils, token_dispatcher  # noqa: E402

# A CPU does its work in order, so there is no stream to wait for.
torch.cuda.Stream = Mock
torch.cuda.current_stream = Mock
torch.cuda.stream = contextlib.nullcontext
token_dispatcher.maybe_move_tensor_to_cpu = _to_host

# The GPU's generators serve only dropout here, which is off.
random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()
random._get_cuda_rng_state = lambda *_, **__: None
random._set_cuda_rng_state = lambda *_, **__: None

# 0.21.0 caches the rotary table by GPU, so here it is computed each time. 0.16.1 never calls this.
RotaryEmbedding._get_cached_emb = lambda rotary, length, offset, *_: rotary._get_emb_and_scale(length, offset)

# Without Transformer Engine this name is never defined, and the router tests it against None.
moe_utils.te_general_gemm = None
