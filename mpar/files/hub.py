"""Folders for Hugging Face hub ids: from the local cache if it has one, so that compute nodes need no network."""

import re
from collections.abc import Callable
from pathlib import Path

from mpar.errors import UsageError

TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
MODEL_FILES = ("config.json", "model*.safetensors", "model.safetensors.index.json")


def looks_like_hub_id(name: str) -> bool:
    first = name.split("/")[0]
    is_path = name.endswith((".json", ".safetensors")) or ("/" in name and Path(first).is_dir())
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_path


def hub_folder(repo: str, patterns: tuple[str, ...], is_complete: Callable[[Path], bool]) -> Path:
    try:
        import huggingface_hub
    except ImportError:
        raise UsageError(f"{repo} is not a local path, and hub ids need `pip install huggingface_hub`") from None
    for name in ("config.json", "tokenizer.json"):
        cached = huggingface_hub.try_to_load_from_cache(repo, name)
        if isinstance(cached, str) and is_complete(Path(cached).parent):
            return Path(cached).parent
    try:
        return Path(str(huggingface_hub.snapshot_download(repo, allow_patterns=list(patterns))))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        reason = str(error).strip().splitlines()[0] if str(error).strip() else type(error).__name__
        raise UsageError(f"{repo} is not a local path, and the hub did not provide it ({reason})") from None
