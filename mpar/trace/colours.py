"""The figures' colours. A thing has the same one in a trace and in a plan."""

from collections.abc import Iterable
from itertools import cycle

INK, FAINT, RULE, PAPER = "#1c2430", "#5b6675", "#e4e8ee", "#ffffff"

WORK = {
    "forward": "#2468bd",
    "backward": "#c75f00",
    "input gradient": "#b32d6b",
    "weight gradient": "#1c7f57",
    "reduce": "#6f4bb8",
    "optimizer": "#46536a",
    "other": "#85683f",
    "unfinished": "#e0182d",
}
GROUPS = {
    "tp": "#f0b400",
    "pp": "#b4bcc8",
    "sharding": "#19bfd3",
    "dp": "#84c441",
    "cp": "#f58fb8",
    "ep": "#a9744f",
    "tie": "#c3a6f5",
    "world": "#1c2430",
}
SPARE = ("#ff7f50", "#00857a", "#7fa8ff", "#8a8a00", "#d24dd2", "#7a1f1f")
MEMORY = {"weights": "#2468bd", "gradients": "#c75f00", "optimizer": "#46536a", "activations": "#1c7f57"}
PASSING = {"held for one layer": "#6f4bb8"}  # whole weights and gradients, under ZeRO-2 and 3
TRAFFIC = "#17519c"

MOST_CHUNK_TINT = 0.6


def of_groups(names: Iterable[str]) -> dict[str, str]:
    """The mesh's groups have fixed colours. Others take the spare ones, and then those that are not in use."""
    present = set(names)
    found = {name: colour for name, colour in GROUPS.items() if name in present}
    unused = [colour for name, colour in GROUPS.items() if name not in present]
    others = sorted(present - GROUPS.keys())
    return found | dict(zip(others, cycle([*SPARE, *unused])))


def of_chunk(colour: str, position: int, chunks: int) -> str:
    """Of a stage's chunks, the first has the full colour and each later one is lighter."""
    return tinted(colour, MOST_CHUNK_TINT * position / max(chunks - 1, 1))


def tinted(colour: str, white: float) -> str:
    """Mixed with that share of white."""
    mixed = bytes(round(channel + (255 - channel) * white) for channel in _channels(colour))
    return f"#{mixed.hex()}"


def text_on(colour: str) -> str:
    red, green, blue = _channels(colour)
    brightness = 0.299 * red + 0.587 * green + 0.114 * blue
    return INK if brightness > 140 else PAPER


def _channels(colour: str) -> bytes:
    return bytes.fromhex(colour.removeprefix("#"))
