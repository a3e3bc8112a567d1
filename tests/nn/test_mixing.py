"""A layer that mixes only its own rank's tokens is found under cp, and one that treats each by itself is not."""

import pytest

from tests.support import launch

MODEL = """
import mpar
from mpar import nn

class AddsTheTokenBefore(nn.Layer):
    def __init__(self, ctx): self.ctx = ctx
    def forward(self, x, batch): y = x.copy(); y[:, 1:] += SHARE * x[:, :-1]; return y, None
    def backward(self, saved, dy, batch): dx = dy.copy(); dx[:, :-1] += SHARE * dy[:, 1:]; return dx

def edit(ctx, layer): return nn.Sequential(AddsTheTokenBefore(ctx), layer) if isinstance(layer, nn.MLP) else layer
model = nn.edited(mpar.family("tiny-llama"), edit)

if __name__ == "__main__":
    from mpar.ops import Ops
    with mpar.connect(device="cpu") as world:
        nn.check_gradients(AddsTheTokenBefore(nn.Context(Ops("float64"), cp=world.group(name="cp"))), (2, 8, 4))
"""


@pytest.mark.parametrize("share", [0, 1])
def test_both_checks_find_it(tmp_path, share):
    alone = launch.script(2, tmp_path, f"SHARE = {share}\n{MODEL}", status=share)
    flags = {"model": tmp_path / "script.py", "cp": 2, "data": "synthetic", "seq_len": 8, "max_steps": 1}
    trained = launch.train(2, tmp_path / "out", status=share, check=True, **flags)
    assert ("the layer mixes tokens" in alone.stderr) == bool(share)
    assert ("AddsTheTokenBefore mixes tokens" in trained.stderr) == bool(share)
