"""Other shapes in which stacks hold the same values: sequence first, flattened tokens, or a padded vocabulary."""

from mpar.arrays import Array
from mpar.layout.blocks import Shape


def readings(found: Array, key: str, expected: Shape, vocab: int) -> list[Array]:
    """The ways to see `found` in the pack's shape, the plainest first. There may be none."""
    if not expected:
        return [found.reshape(())] if found.shape in ((), (1,)) else []
    if not key.startswith(("act/", "dact/")):
        if expected[0] == vocab and found.shape[1:] == expected[1:] and found.ndim and len(found) > vocab:
            return [found[:vocab]]
        return [found] if found.shape == expected else []

    batch, seq, *features = expected
    if features == [vocab] and found.ndim and found.shape[-1] > vocab:  # padded
        found = found[..., :vocab]
    is_flat = found.shape == (batch * seq, *features)
    ways = []
    if is_flat or found.shape == expected:
        ways.append(found.reshape(expected))
    if is_flat or found.shape == (seq, batch, *features):
        ways.append(found.reshape(seq, batch, *features).swapaxes(0, 1))
    return ways
