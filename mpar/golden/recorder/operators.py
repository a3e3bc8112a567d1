"""What the tape needs to know of PyTorch's operators and tensors."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from mpar.watch.pytorch.patching import tensors_in

OVERWRITES = ("copy_", "_foreach_copy_", "fill_", "zero_", "_foreach_zero_")  # which do not read their first argument
PRODUCTS = ("mm", "conv", "attention", "rnn")  # words in the operators' names


class Facts(NamedTuple):
    """Of an operator."""

    names: list[str]  # of its arguments
    written: list[str]
    unread: list[str]
    is_view: bool
    is_product: bool
    is_random: bool


@cache
def facts_of(operator: Any) -> Facts:
    arguments, name = operator._schema.arguments, operator._opname
    written = [each.name for each in arguments if each.alias_info and each.alias_info.is_write]
    unread = written if name in OVERWRITES else [each.name for each in arguments if each.is_out]
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    is_product = any(word in name for word in PRODUCTS)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags
    return Facts([each.name for each in arguments], written, unread, is_view, is_product, is_random)


def uses_tf32(is_matrix_product: bool) -> bool:
    """The older setting raises an error once a script has used the newer."""
    backend = torch.backends.cuda.matmul if is_matrix_product else getattr(torch.backends.cudnn, "conv", None)
    precision = getattr(backend, "fp32_precision", None)
    return precision == "tf32" if precision else bool((backend or torch.backends.cudnn).allow_tf32)


def is_tf32(operator: Any, tensors: list[torch.Tensor]) -> bool:
    is_narrow = facts_of(operator).is_product and tensors[0].is_cuda and tensors[0].dtype == torch.float32
    return is_narrow and uses_tf32(not any(word in operator._opname for word in ("conv", "rnn")))


def is_in_function() -> bool:
    """A custom Function's forward, as of a checkpoint, is under no_grad too, but turns off forward-mode as well."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def local(tensor: torch.Tensor) -> torch.Tensor:
    """What this rank holds of a DTensor, or of a collective's result."""
    while is_traceable_wrapper_subclass(tensor):
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor


def tensors_of(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in tensors_in(value)]


def has_slope(tensor: torch.Tensor) -> bool:
    return (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() > 0


def is_plain(tensor: torch.Tensor) -> bool:
    is_own_type = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    return tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested or is_own_type)


def is_freed(tensor: torch.Tensor) -> bool:
    """FSDP takes the memory from a gathered weight, and leaves it its shape. To read that would be a crash."""
    return is_plain(tensor) and tensor.numel() > 0 and not tensor.untyped_storage().nbytes()


def stops_of(tensors: list[torch.Tensor]) -> set[int]:
    """Those into which autograd will send no gradient, in an operation that it follows."""
    is_followed = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return {number for number, tensor in enumerate(tensors) if is_followed and not tensor.requires_grad}
