"""DeepSpeed's tools for long sequences: Ulysses sequence parallelism, and the tiled MLP and loss that go with it."""

from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType

import torch
from deepspeed.runtime.sequence_parallel import parallel_state_sp
from deepspeed.runtime.sequence_parallel.ulysses_sp import (
    TiledFusedLogitsLoss,
    TiledMLP,
    UlyssesSPAttentionHF,
    UlyssesSPDataLoaderAdapter,
)
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

Batch = dict[str, Tensor]  # input_ids, position_ids and shift_labels, each [batch, seq]
NO_TARGET = -100
TILES = 2
PLAIN_ATTENTION = ALL_ATTENTION_FUNCTIONS["sdpa"]


def register(llama: nn.Module, sp: int, micro_batch_size: int) -> ModuleType | None:
    """Put the all-to-alls around transformers' attention. Returns the process groups, or None if sp is 1."""
    # DeepSpeed expects to do this once in a process, and each case has another model.
    parallel_state_sp._SEQUENCE_PARALLEL_GROUP = parallel_state_sp._SEQUENCE_DATA_PARALLEL_GROUP = None
    ALL_ATTENTION_FUNCTIONS["sdpa"] = PLAIN_ATTENTION
    return UlyssesSPAttentionHF.register_with_transformers(llama, "sdpa", sp, micro_batch_size)


def split_sequences(batches: list[Batch], groups: ModuleType) -> Iterator[Batch]:
    """From this rank's own micro-batches, a [batch, seq/sp] slice of every micro-batch of its sp group."""
    sp = groups.get_sequence_parallel_world_size()
    return UlyssesSPDataLoaderAdapter(
        [unshifted(batch, sp) for batch in batches],
        sp_rank=groups.get_sequence_parallel_rank(),
        sp_group=groups.get_sequence_parallel_group(),
        sp_world_size=sp,
        device="cpu",
    )


def unshifted(batch: Batch, sp: int) -> Batch:
    """The adapter shifts the labels itself. The last target needs one more column, and sp more keep the split even."""
    more_positions = batch["position_ids"][:, -1:] + torch.arange(1, sp + 1)
    return {
        "input_ids": pad(batch["input_ids"], (0, sp)),
        "position_ids": torch.cat([batch["position_ids"], more_positions], dim=1),
        "labels": pad(batch["shift_labels"], (1, sp - 1), value=NO_TARGET),
    }


def tile_mlps(llama: nn.Module) -> None:
    for layer in llama.model.layers:
        layer.mlp.forward = partial(tiled_mlp, layer.mlp)


def tiled_mlp(mlp: nn.Module, hidden: Tensor) -> Tensor:
    return TiledMLP.apply(type(mlp).forward, mlp, hidden, TILES, list(mlp.parameters()))


def tiled_loss(llama: nn.Module, batch: Batch, summed_loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """The summed loss, with the logits of only one tile in memory at a time."""

    def loss_of_tile(head: nn.Module, hidden: Tensor, labels: Tensor) -> Tensor:
        return summed_loss(head(hidden), labels)

    hidden = llama.model(batch["input_ids"], position_ids=batch["position_ids"]).last_hidden_state
    head = llama.lm_head
    mask = None
    return TiledFusedLogitsLoss.apply(
        loss_of_tile, head, hidden, batch["shift_labels"], mask, TILES, [head.weight], "sum"
    )
