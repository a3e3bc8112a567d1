"""Writing a Hugging Face folder, a tensor at a time."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from mpar.arrays import Array
from mpar.files.durable import write_files, write_text
from mpar.files.tensors import write_tensors
from mpar.layout.blocks import TensorInfo


def write_model(
    folder: Path,
    config: Mapping[str, Any],
    tensors: Mapping[str, TensorInfo],
    read: Callable[[str], Array],
    tokenizer: Mapping[str, bytes],
) -> None:
    """`tokenizer` maps file names to contents."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tensors(folder / "model.safetensors", tensors, read)
    write_files(folder, tokenizer)
    write_text(folder / "config.json", json.dumps(config, indent=2) + "\n")
