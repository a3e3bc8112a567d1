"""A frozen weight has no gradient, state or message, and stays out of the norm and the decay."""

import numpy as np
import pytest
import torch

from mpar.errors import UsageError
from mpar.train import read_flags
from tests.support import launch, reference
from tests.support.compare import assert_same_run
from tests.support.history import history
from tests.support.models import ragged_samples
from tests.support.runs import run_all

PATTERNS = "*.k_proj.* *.embed_tokens.* *.layers.[0,2].mlp.* *.input_layernorm.*"


def is_frozen(name):
    return any(word in name for word in ("k_proj", "embed_tokens", "0.mlp", "2.mlp", "input_layernorm"))


def test_the_step_is_pytorchs_with_requires_grad_off(base, models):
    seen = history(**base("llama-tied", freeze=PATTERNS, shuffle=False, max_steps=2))
    model = reference.load(models["llama-tied"])
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad_(not is_frozen(name)).requires_grad}
    reference.loss_of(model, ragged_samples()[:24]).backward()
    assert seen.grads[0].keys() == trained.keys()
    for name, parameter in trained.items():
        np.testing.assert_allclose(seen.grads[0][name], parameter.grad, atol=1e-6)
    norm = torch.nn.utils.get_total_norm([parameter.grad for parameter in trained.values()])
    assert seen.metrics[0]["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    assert not [name for name in seen.states[0] if name.startswith("exp_avg") and is_frozen(name)]
    for name, _ in model.named_parameters():
        assert np.array_equal(seen.states[2][name], seen.states[0][name]) == is_frozen(name), name


@pytest.fixture(scope="module")
def results(tmp_path_factory, base):
    options = base("llama-tied", train_only="*.layers.3.self_attn.v_proj.*", max_steps=2, global_batch_size=4)
    runs = {"alone": options | {"ranks": 1}, "tied": options | {"ranks": 2, "pp": 2}}
    runs |= {stage: options | {"ranks": 2, "shard": 2, "zero": stage} for stage in (1, 2, 3)}
    return run_all(tmp_path_factory.mktemp("frozen"), runs)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_each_zero_stage_freezes_alike_and_sends_only_what_is_trained(results, stage):
    assert_same_run(results[stage], results["alone"])
    sent = [call for call in results[stage].calls(group="sharding") if call["why"] != "gather a unit's weights"]
    assert sent and all(np.prod(call["shape"]) <= 24 * 24 + 64 for call in sent)


def test_a_frozen_tie_sends_nothing_and_a_frozen_weight_holds_only_itself(results):
    assert_same_run(results["tied"], results["alone"])
    assert not results["tied"].calls(group="tie")
    weights = 8 * results["alone"].summary["parameters"]
    assert weights < results["alone"].ranks[0]["persistent_bytes"] < 1.1 * weights


def test_no_gradient_outlives_a_backward(base):
    trainer = history(**base("llama", freeze=PATTERNS, max_steps=1)).trainer
    parameters = [p for p in trainer.ctx.parameters.values() if is_frozen(p.spec.name) or "q_proj" in p.spec.name]
    assert len(parameters) > 20 and not any("grad" in vars(parameter) for parameter in parameters)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"freeze": "*.wte.* *.absent"}, r"--freeze \*.absent matches no tensor"),
        ({"train_only": "wte"}, "must match a whole name, and the model's are transformer.wte.weight"),
        ({"freeze": "*"}, "every tensor is frozen"),
        ({"freeze": " "}, "expected a pattern"),
    ],
)
def test_a_pattern_that_can_mean_nothing_is_refused(base, options, words):
    with pytest.raises(UsageError, match=words):
        history(**base(**options))


def test_a_flag_that_is_given_twice_keeps_both_patterns():
    assert read_flags(["--freeze", "a*", "b*", "--freeze", "c[1,2]"]).values["freeze"] == ("a*", "b*", "c[1,2]")


ZEROING = """
import mpar.train
from mpar.trainer import Observer

class Zeroing(Observer):
    def gradients_ready(self, trainer, batches):
        trainer.layers[1].parameters()[0].grad[...] = 0

mpar.train.run(observers=[Zeroing()], shard=2, zero=2, data="synthetic", seq_len=4, max_steps=1, save_steps=0)
"""


def test_a_gradient_that_zero_2_has_freed_cannot_be_written_to_in_silence(tmp_path):
    done = launch.script(2, tmp_path, ZEROING, status=None)
    assert done.returncode and "exists only in their unit's backward" in done.stderr
