"""A recording on the disk, in recording format 2.

    tensors/<checksum>.safetensors
        One array, under the key `array`. The name is the XXH3-128 of its type, shape and bytes, so the ranks' copies
        are stored once. An *entry* stands for one, with its `file`, `shape` and `dtype`.
    rank-R.json
        `format` (`mpar-recording`), `format_version`, `torch_version`, `script`, `rank` and `ranks`; the outermost
        modules' classes as `roots`; a transformers model's `config` and `classes`; `weights`, each with its `place`,
        which is by use if it `has_order`; the `peers` to which its forward pass sends `weights` or `activations`, or
        which are further `stages`; whether it `has_ddp`; the count of steps that the loss scaler `skipped`; and `steps`

If the ranks wrote to different disks, copy their folders into one. A step has:

    passes
        Each with its `inputs`, its other arguments as `numbers`, the narrowest `dtype` of its products, and the
        `used_outputs` that got a gradient. It `is_random` if it drew random numbers, and `is_cleared` if its gradients
        were. Each of its `losses` is a cross-entropy, with the `gradient` that its result got. `module` is the same
        for one module's passes. Its `role` is `training`; `probe`, in eval mode or for an input's gradient; or
        `differentiated`, by torch.autograd.grad. It `has_loss` if it was reduced to a number before the next pass.
        `backward` is the number of the last that reached it.
    lost_passes
        How many in training, before the last of those, had a loss and no backward.
    backwards, loss, loss_scale
        How many there were, the sum of their losses, and the scale that those have.
    frozen, has_rewritten
        The names of the weights that need no gradient, and whether any other was changed between two passes.
    clips, optimizers, has_idle_clip
        Their settings and the `names` of their weights, and an optimizer's `number`; and whether a clip was called
        with no gradients to clip.
    tensors
        A key is a kind and a weight's name. The kinds are `before` for the weights at the first pass; `carried` for a
        gradient that was there before it; `grad` and `clipped`; `used` and `old` for the gradients and the weights
        that the optimizer was given; `param`; and each of the optimizer's states, with and without `before_`. Its
        value lists the entries of this rank's pieces, each with its `cuts` as `[axis, part, parts]`. That of a `grad`
        in float32 has the `norm` that PyTorch gives for it.
    tape
        Its `nodes` are JSON in an array of bytes, unless there was an `obstacle`. An `excuse` says why an honest
        gradient may not be their slope, and `scale` what the script multiplied it by afterwards. `sent` is the
        narrowest type in which one went to another rank. On one process, an optimizer that mpar has no formula for has
        a tape too.

A node has an `op`, its `arguments`, its `writes`, and the numbers of the nodes that it `needs`. The `op` is one of
PyTorch's operators; a `source`, a `constant` or `empty` memory; a `loss` or an update's `result`; what a rank does
`give` or `take` in a message; or what cannot be played, which is a `gradient` or `unseen`. A tensor among the arguments
is an entry, or a `view` (shape, strides and offset) of the storage `from` some node's write. It `is_stopped` if
autograd sends it no gradient, and an entry `is_cut_off` if it may have come from the weights. A write is a `view` of a
storage of that `size` and `dtype`, with the `rest` of it; or, for a result that is no real number, an entry.

Format 1 has no tapes, `peers`, `carried`, `backwards` or `loss`. A cross-entropy has its `gradient` only if it was not
reduced, as `token_weights`. A step says if its loss `has_other_terms`, and on one process has a float64 copy's
distances as `rounding` and `drift`.
"""

import os
from pathlib import Path
from typing import Any

import xxhash
from safetensors.numpy import save_file

from mpar.arrays import Array, raw_bytes
from mpar.errors import UsageError
from mpar.files.tensors import TensorFile

FORMAT, FORMAT_VERSION = "mpar-recording", 2
TENSORS = "tensors"
Json = dict[str, Any]


def is_recording(path: Path) -> bool:
    return (path / TENSORS).is_dir() or any(path.glob("rank-*.json"))


def entry_of(array: Array) -> Json:
    """By which it is found again."""
    digest = xxhash.xxh3_128(f"{array.dtype.name} {array.shape}".encode())
    digest.update(raw_bytes(array))
    return {"file": digest.hexdigest(), "shape": list(array.shape), "dtype": array.dtype.name}


class Store:
    """A recording's arrays, each kept once."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / TENSORS

    def put(self, array: Array) -> Json:
        entry = entry_of(array)
        path = self.folder / f"{entry['file']}.safetensors"
        if not path.exists():
            draft = path.with_suffix(f".{os.urandom(4).hex()}.partial")  # another rank may be writing the same
            save_file({"array": array}, draft)
            draft.replace(path)
        return entry

    def get(self, entry: Json) -> Array:
        path = self.folder / f"{entry['file']}.safetensors"
        if path.parent != self.folder or not path.is_file():
            raise UsageError(f"{self.folder} lacks {path.name}; if the ranks had other disks, join their folders")
        file = TensorFile(path)
        array = file.read("array") if "array" in file.tensors else None
        if array is None or entry_of(array)["file"] != entry["file"]:
            raise UsageError(f"{path} is damaged: its checksum is not its name")
        return array
