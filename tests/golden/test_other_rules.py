"""Packs of Muon, of a user's rule and of frozen weights: honest PyTorch passes, and a planted fault is named."""

import math

import pytest
import torch
from lion_pytorch import Lion
from torch.optim._muon import _zeropower_via_newtonschulz as in_bfloat16

from mpar.golden import Dump, Reference
from mpar.golden.compare import compare
from tests.support import launch, reference, tiers

LION = launch.ROOT / "examples/lion.py"


def write(folder, **options):
    options = {
        "model": "tiny-llama",
        "data": "synthetic",
        "seq_len": 16,
        "global_batch_size": 4,
        "max_steps": 2,
    } | options
    launch.python(
        None, "-m", "mpar.golden", "write", folder, "--thorough", *launch.flags(**options, tolerances="float32")
    )
    return folder


def dump_of(pack, folder, optimizers_for, is_frozen=lambda name: False):
    pack, dump = Reference(pack), Dump(folder)
    model = reference.load(pack.init, torch.float32)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad_(not is_frozen(name)).requires_grad}
    optimizers = optimizers_for(pack, trained)
    for step in pack.steps(torch.tensor):
        model.zero_grad()
        logits = model(**step.inputs).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), step.labels.flatten()).backward()
        dump.add_gradients(model)
        torch.nn.utils.clip_grad_norm_(trained.values(), pack.options["max_grad_norm"])
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = step.learning_rate * group.get("factor", 1)
            optimizer.step()
        dump.add_state(model, *(optimizer for optimizer in optimizers if not isinstance(optimizer, Lion)), NO_STATE)
        dump.save(step.number)
    return folder


NO_STATE = torch.optim.SGD([torch.zeros(1)])


def in_float32(x, *_):
    is_tall = x.shape[0] > x.shape[1]
    x = (x.T if is_tall else x) / x.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return x.T if is_tall else x


class Planted(torch.optim.Optimizer):
    """Muon, with `change(name, direction, iterate)` in place of the scaled and orthogonalised direction."""

    def __init__(self, named, change, iterate):
        super().__init__(named.values(), {"lr": 0})
        self.named, self.change = named, change
        self.iterate = lambda x: iterate(x, (3.4445, -4.775, 2.0315), 5, 1e-7).float()

    @torch.no_grad()
    def step(self):
        rate = self.param_groups[0]["lr"]
        for name, p in self.named.items():
            momentum = self.state[p].setdefault("momentum_buffer", torch.zeros_like(p)).lerp_(p.grad, 0.05)
            p.mul_(1 - rate * 0.1).sub_(rate * self.change(name, p.grad.lerp(momentum, 0.95), self.iterate))


def honest(name, x, iterate):
    return iterate(x) * math.sqrt(max(1, x.shape[0] / x.shape[1]))


def as_tp_has_them(name, x, iterate):
    axis = int("o_proj" in name or "down_proj" in name)
    return torch.cat([honest(name, shard, iterate) for shard in x.chunk(2, axis)], axis)


def one_by_rows(name, x, iterate):
    return torch.cat([iterate(shard) for shard in x.chunk(4)]) if "2.mlp.down" in name else honest(name, x, iterate)


def without_the_factor(name, x, iterate):
    return iterate(x)


def with_muon(make):
    def optimizers(pack, trained):
        matrices = {name: p for name, p in trained.items() if p.ndim == 2 and (".layers." in name or ".h." in name)}
        rest = [p for name, p in trained.items() if name not in matrices]
        return make(matrices), torch.optim.AdamW(pack.adamw_groups(rest))

    return optimizers


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    return write(tmp_path_factory.mktemp("muon") / "pack", optim="muon")


def test_pytorchs_muon_passes_and_is_said_to_iterate_in_bfloat16(pack, tmp_path):
    verdict = compare(
        pack, dump_of(pack, tmp_path, with_muon(lambda named: torch.optim.Muon(named.values()))), strict=True
    )
    assert verdict.ok and verdict.steps == [1, 2] and "iterates in bfloat16" in verdict.text(), verdict.text()
    assert verdict.coverage["momentum_buffer"] == (28, 28)


PLANTED = {
    "honest": (honest, in_float32, None),
    "tp's shards": (as_tp_has_them, in_float32, "muon_shards"),
    "tp's shards, in bfloat16": (as_tp_has_them, in_bfloat16, "muon_shards"),
    "one matrix by rows": (one_by_rows, in_bfloat16, "muon_shards"),
    "no factor": (without_the_factor, in_bfloat16, "muon_scale"),
}


@pytest.mark.parametrize("name", tiers.cases(PLANTED, list(PLANTED)[3:]))
def test_a_planted_muon_is_named(pack, tmp_path, name):
    change, iterate, cause = PLANTED[name]
    verdict = compare(pack, dump_of(pack, tmp_path, with_muon(lambda named: Planted(named, change, iterate))))
    assert (verdict.ok, verdict.cause, verdict.bfloat16_muon) == (not cause, cause, False), verdict.text()
    if change is as_tp_has_them:
        assert "and 19 more in 2 along the outputs" in verdict.explanation, verdict.text()
        assert "and 7 more in 2 along the inputs" in verdict.explanation, verdict.text()


@pytest.mark.long
@pytest.mark.parametrize("wrong", [{"factor": 1.02}, {"weight_decay": 0.0}])
def test_bfloat16_hides_no_wrong_rate_or_decay(pack, tmp_path, wrong):
    optimizers = with_muon(lambda named: torch.optim.Muon([{"params": list(named.values()), **wrong}]))
    assert not compare(pack, dump_of(pack, tmp_path, optimizers)).ok


@pytest.mark.long
def test_pytorchs_muon_on_gpt2s_tensors_as_they_are_stored_is_named(tmp_path):
    pack = write(tmp_path / "pack", optim="muon", model="tiny")
    verdict = compare(pack, dump_of(pack, tmp_path / "dump", with_muon(lambda named: torch.optim.Muon(named.values()))))
    assert verdict.cause == "muon_fused" and "c_attn" in verdict.explanation, verdict.text()


def test_lion_with_frozen_weights_passes_and_a_wrong_rate_or_a_moved_weight_does_not(tmp_path):
    def lion(factor):
        def optimizers(pack, trained):
            groups = [
                {"params": g["params"], "weight_decay": g["weight_decay"], "factor": factor}
                for g in pack.adamw_groups(trained.values())
            ]
            return [Lion(groups)]

        return optimizers

    pack = write(tmp_path / "pack", optim=LION, freeze="*.k_proj.*")
    right, fast = (dump_of(pack, tmp_path / str(n), lion(n), lambda name: "k_proj" in name) for n in (1, 2))
    assert compare(pack, right, optim=LION).ok
    assert compare(pack, fast, optim=LION).cause == "learning_rate"
    assert f"add --optim {LION}" in compare(pack, fast).text()
    assert not compare(pack, dump_of(pack, tmp_path / "all", lion(1)), optim=LION).ok
