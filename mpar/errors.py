"""Expected failures. A command prints one of these as a single message, with no traceback."""

import difflib
from collections.abc import Iterable


class MparError(Exception):
    """A run that failed for a reason mpar can state."""

    status = 1

    def __init__(self, message: str, *, everywhere: bool = False) -> None:
        super().__init__(message)
        self.everywhere = everywhere  # every rank raises it, so the job can end without an abort


class UsageError(MparError):
    """Bad usage or bad input."""

    status = 2


def nearest(word: str, known: Iterable[str]) -> str:
    """A hint to append to a message about an unknown word; empty if nothing is close."""
    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean {close[0]}?" if close else ""


def either(values: Iterable[object]) -> str:
    """`1, 3 or 9`."""
    *most, last = map(str, values)
    return f"{', '.join(most)} or {last}" if most else last


def some(values: Iterable[object], most: int = 5) -> str:
    """`a, b, c and 9 more`."""
    words = list(map(str, values))
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")


def describe(error: MparError | OSError) -> tuple[str, int]:
    """The message and the exit status of an expected failure."""
    if isinstance(error, MparError):
        return str(error), error.status
    message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    bad_path = FileNotFoundError | FileExistsError | NotADirectoryError | IsADirectoryError | PermissionError
    return message, UsageError.status if isinstance(error, bad_path) else MparError.status
