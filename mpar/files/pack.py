"""A pack on the disk, in golden pack format 1. docs/golden.md lists its tensors' keys.

    init/
        a Hugging Face folder with the initial weights, for `from_pretrained`
    init/optimizer.safetensors
        only in a pack from a later step: the rules' state before its first. The manifest then has `start`, with
        `step` and `adam_updates`.
    step-N.safetensors
        that step's tensors
    manifest.json, written last
        `format` (`mpar-golden`), `format_version`, `options`, `layout`, `conventions`; `keys` in the order of
        execution; `steps`, each with its `learning_rate`, sample `lengths` and XXH3-64 `checksums`; `tolerances` by
        precision, with `method`, `margin` and each tensor's `norm`, `error` and `tolerance`; and `update`, as in a
        checkpoint's index, unless AdamW has every tensor

Tensors are whole, and named and oriented as in the model's transformers checkpoint. 16-bit values are stored as
float32.

Short samples are padded at the end with token 0. `act/` has the embedding, each attention and MLP before the residual
is added, each block after it, the final norm, and the logits as `lm_head`. `dact/` has no loss scale. Under
--router_aux_loss_coef, `loss` includes the balance loss. Another rule's state has its own names, and a frozen tensor
has only `param/`.
"""

import json
from pathlib import Path
from typing import Any

from mpar.arrays import Array, checksum
from mpar.errors import UsageError
from mpar.files.durable import write_text
from mpar.files.tensors import TensorFile
from mpar.files.text import read_versioned

FORMAT, FORMAT_VERSION = "mpar-golden", 1
MANIFEST = "manifest.json"
MOMENTS_FILE = "init/optimizer.safetensors"  # only in a pack that starts from a later step

CONVENTIONS = {
    "input_ids": "[batch, seq]. Short samples are padded at the end with token 0. Use no attention mask.",
    "labels": "[batch, seq], already shifted: labels[b, t] is the target for position t, or -100 for none.",
    "loss": "The cross-entropy summed over the targets of the whole batch, divided by their count. "
    "With router_aux_loss_coef, it also holds that coefficient times the experts' balance loss, averaged over layers "
    "and sequences. In one sequence and layer, that loss is the number of experts times the sum over experts of "
    "(its picks per token) x (its mean router probability), without the padding.",
    "act": "The named module's output, [batch, seq, features]. An attention or MLP output is after its dropout "
    "and before the residual is added; a block's output includes the residual. act/lm_head is the logits.",
    "dact": "The gradient of `loss` with respect to that output, with no loss scale or other factor.",
    "grad": "The gradient of `loss`, summed over all replicas, before clipping. A tied weight sums both uses.",
    "grad_norm": "The 2-norm of all gradients, before clipping by min(1, max_grad_norm / (grad_norm + 1e-6)).",
    "exp_avg": "AdamW's first moment after the step, from clipped gradients. exp_avg_sq is the second.",
    "param": "The weights after the step. Weight decay applies to tensors of 2 or more dimensions.",
    "weights": "Named and oriented as in the model's transformers checkpoint.",
    "dropout": "Masks are mpar's own, so another stack can match only a pack made with dropout 0.",
}
PACKED_CONVENTIONS = {
    "position_ids": "[batch, seq]: each token's position in its document. A document starts wherever this does not "
    "rise by 1, and a token sees only its own. Give it to transformers with use_cache=False and no attention mask.",
}
TOKEN_KEYS = ("input_ids", "labels", "position_ids")  # the last only for packed documents


def step_file(folder: Path, step: int) -> Path:
    return folder / f"step-{step}.safetensors"


class Pack:
    """`optim` is the file of the pack's own rules, if the user has named it."""

    def __init__(self, folder: Path, optim: str | None = None) -> None:
        if not (folder / MANIFEST).is_file():
            raise UsageError(f"{folder} is not a complete golden pack: it has no {MANIFEST}")
        self.folder, self.optim = folder, optim
        self.init = folder / "init"  # the model that the first step starts from
        self.manifest = manifest = read_versioned(folder / MANIFEST, FORMAT, FORMAT_VERSION)
        for key, kind in {"keys": list, "steps": dict, "options": dict, "layout": dict, "tolerances": dict}.items():
            if not isinstance(manifest.get(key), kind):
                raise UsageError(f"{folder / MANIFEST} is damaged: it lacks {key}")
        self.keys: list[str] = manifest["keys"]  # in the order of execution
        self.options: dict[str, Any] = manifest["options"]
        self._files: dict[int, TensorFile] = {}

    def step(self, step: int) -> TensorFile:
        if step not in self._files:
            if str(step) not in self.manifest["steps"]:
                raise UsageError(f"{self.folder} has steps 1 to {len(self.manifest['steps'])}, not {step}")
            self._files[step] = TensorFile(step_file(self.folder, step))
        return self._files[step]

    def read(self, step: int, key: str) -> Array:
        file = self.step(step)
        if key not in file.tensors:
            raise UsageError(f"{file.path} is damaged: it lacks {key}")
        array = file.read(key)
        if checksum(array) != self.manifest["steps"][str(step)].get("checksums", {}).get(key):
            raise UsageError(f"{file.path} is damaged: the checksum of {key} does not match the manifest's")
        return array


def write_manifest(folder: Path, manifest: dict[str, Any]) -> None:
    write_text(folder / MANIFEST, json.dumps(manifest, indent=1) + "\n")
