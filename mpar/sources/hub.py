"""Folders for Hugging Face hub ids: from the local cache if it has one, so that compute nodes need no network."""

import json
import re
from collections.abc import Callable
from pathlib import Path

from mpar.activity import file_work
from mpar.errors import UsageError
from mpar.files.tensors import TensorFile

TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
)
GENERATION_FILE = "generation_config.json"
# transformers may choose a tokenizer's class by the model beside it. A checkpoint keeps that model's type in this file.
OWNER_FILE = "tokenizer_owner.json"
COMPANIONS = (*TOKENIZER_FILES, GENERATION_FILE, OWNER_FILE)
MODEL_FILES = ("config.json", GENERATION_FILE, "model*.safetensors", "model.safetensors.index.json")


def looks_like_hub_id(name: str) -> bool:
    first = name.split("/")[0]
    is_path = name.endswith((".json", ".py", ".safetensors")) or ("/" in name and Path(first).is_dir())
    return bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not is_path


def hub_folder(repo: str, patterns: tuple[str, ...], is_complete: Callable[[Path], bool]) -> Path:
    try:
        import huggingface_hub.constants
    except ImportError:
        raise UsageError(f"{repo} is not a local path, and hub ids need `pip install huggingface_hub`") from None
    cache = Path(huggingface_hub.constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    try:
        cached = (huggingface_hub.try_to_load_from_cache(repo, name) for name in ("config.json", "tokenizer.json"))
        folder = next((Path(path).parent for path in cached if isinstance(path, str)), None)
        with file_work.awaiting(f"the download of {repo}", cache, "blobs/*"):
            if folder:
                for path in _damaged_files(folder, patterns):
                    huggingface_hub.hf_hub_download(repo, path.name, revision=path.parent.name, force_download=True)
                if is_complete(folder):
                    return folder
            return Path(str(huggingface_hub.snapshot_download(repo, allow_patterns=list(patterns))))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UsageError(f"{repo} is not a local path, and {_reason(repo, error)}") from None


def _damaged_files(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    damaged = []
    for path in (path for pattern in patterns for path in folder.glob(pattern)):
        try:
            if path.suffix == ".json":
                json.loads(path.read_bytes())
            elif path.suffix == ".safetensors":
                TensorFile(path)
        except (OSError, ValueError, UsageError):
            damaged.append(path)
    return damaged


def _reason(repo: str, error: Exception) -> str:
    from huggingface_hub import errors

    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.HFValidationError):
        return f"is not a valid hub id ({error})"
    if isinstance(error, errors.GatedRepoError):
        return f"on the hub it is gated: accept its terms at https://huggingface.co/{repo}, then {log_in}"
    if isinstance(error, errors.RepositoryNotFoundError):
        return f"the hub does not show it: check the name, and if it is private or gated, {log_in}"
    lines = str(error).strip().splitlines()
    return f"the hub did not provide it ({lines[0] if lines else type(error).__name__})"
