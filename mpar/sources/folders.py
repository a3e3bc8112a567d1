"""The files that a name for data stands for. Whatever a folder holds is taken, or is named as left out."""

import re
from collections.abc import Collection
from pathlib import Path

from mpar.errors import UsageError, some

ABOUT_THE_DATA = re.compile(
    r"(readme|licen[cs]e|copying)(\.\w+)?|dataset_infos?\.json|state\.json|thumbs\.db|desktop\.ini"
)
BACKUP_ENDINGS = ("~", ".bak", ".orig", ".tmp", ".swp")
HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|eval|test)(?![a-z])")


def data_files(path: Path, for_evaluation: Collection[Path] = ()) -> tuple[list[Path], list[str]]:
    """The files in order, and notices. `for_evaluation` are resolved paths that must not be trained on."""
    prefix = path.with_suffix("") if path.suffix == ".idx" else path  # Megatron names its pair of files so
    if (path.suffix == ".idx" or not path.exists()) and Path(f"{prefix}.bin").exists():
        path = Path(f"{prefix}.bin")
    if not path.exists():
        raise UsageError(f"the data file {path} does not exist")
    if not path.is_dir() and not path.is_file():
        raise UsageError(f"{path} is not a regular file, and every rank has to read the data")
    files, notices = _in_folder(path, for_evaluation) if path.is_dir() else ([path], [])
    if not any(file.stat().st_size for file in files):
        raise UsageError("; ".join([f"{path} is empty", *notices]))
    return files, notices


def _in_folder(folder: Path, for_evaluation: Collection[Path]) -> tuple[list[Path], list[str]]:
    files: list[Path] = []
    left_out: dict[str, dict[str, None]] = {}
    for path in sorted(folder.rglob("*")):
        parts = path.relative_to(folder).parts
        is_index = path.suffix == ".idx" and path.with_suffix(".bin").exists()  # which is read with its .bin
        hidden = next((depth for depth, part in enumerate(parts) if part.startswith(".")), None)
        if hidden is not None:
            left_out.setdefault("hidden", {})["/".join(parts[: hidden + 1])] = None
        elif (path.is_dir() and not path.is_symlink()) or is_index:
            continue
        elif reason := _reason_to_leave(path):
            left_out.setdefault(reason, {})["/".join(parts)] = None
        else:
            files.append(path)

    shared = [path for path in files if path.resolve() in for_evaluation]
    if 0 < len(shared) < len(files):
        left_out["evaluation data"] = {str(path.relative_to(folder)): None for path in shared}
        files = [path for path in files if path not in shared]
    notices = [f"{folder}: left out as {reason}: {some(names, 5)}" for reason, names in left_out.items()]
    names = [str(path.relative_to(folder)) for path in files]
    held_out = [name for name in names if HELD_OUT.search(name.lower())]
    if 0 < len(held_out) < len(names):
        notices.append(f"{folder}: {some(held_out, 3)} is taken with the rest; --eval_data would hold it out")
    return files, notices


def _reason_to_leave(path: Path) -> str | None:
    if not path.is_file():
        return "not a regular file"
    if not path.stat().st_size:
        return "empty"
    if ABOUT_THE_DATA.fullmatch(path.name.lower()):
        return "being about the data"
    return "a backup" if path.name.lower().endswith(BACKUP_ENDINGS) else None
