"""Writing a Hugging Face folder, a tensor at a time."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mpar.arrays import Array
from mpar.files.durable import write_files, write_text
from mpar.files.tensors import write_tensors
from mpar.layout.blocks import TensorInfo
from mpar.models.config import ModelConfig
from mpar.models.families import FAMILIES


def write_model(
    folder: Path,
    config: ModelConfig,
    tensors: Mapping[str, TensorInfo],
    read: Callable[[str], Array],
    tokenizer: Mapping[str, bytes],
    dropout: float | None = None,
) -> None:
    """`tokenizer` maps file names to contents. With `dropout`, the config's rates are set to it."""
    family, dtype = FAMILIES[config.family], next(iter(tensors.values())).dtype.name
    raw: dict[str, Any] = {**config.raw, "architectures": [family.architecture], "dtype": dtype, "torch_dtype": dtype}
    if dropout is not None:
        raw |= dict.fromkeys(family.dropout_keys, dropout)
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors, read)
    write_files(folder, tokenizer)
    write_text(folder / "config.json", json.dumps(raw, indent=2) + "\n")
