import numpy as np


def worst_difference(got, expected):
    """The largest absolute difference over two dicts of tensors, and where it is."""
    assert got.keys() == expected.keys()
    differences = {name: np.abs(got[name].astype(float) - expected[name].astype(float)).max() for name in expected}
    return max((np.nan_to_num(value, nan=np.inf), name) for name, value in differences.items())


def assert_same_run(got, expected, tolerance=1e-10):
    difference, name = worst_difference(got.tensors, expected.tensors)
    assert difference <= tolerance, name
    assert len(got.metrics) == len(expected.metrics)
    for mine, theirs in zip(got.metrics, expected.metrics, strict=True):
        for key in {"loss", "grad_norm", "learning_rate", "eval_loss"} & theirs.keys():
            assert abs(mine[key] - theirs[key]) <= tolerance, (key, mine["step"])


def drifted(result, what="data"):
    """The names of blocks whose copies on different ranks are not the same bits."""
    copies = {}
    for rank in result.ranks:
        for block, value in rank[what].items():
            copies.setdefault(block, set()).add(value)
    return {name for (name, _), values in copies.items() if len(values) > 1}


def relative_error(got, expected):
    return np.linalg.norm(got.astype(float) - expected) / np.linalg.norm(expected)
