"""Candidates in the forms that other stacks have them, and packs that start from a later step."""

import numpy as np
import pytest
import torch
import transformers

from mpar.errors import UsageError
from mpar.files.pack import Pack
from mpar.golden import Dump
from mpar.golden.compare import compare
from mpar.golden.packs.trainer_folder import TrainerFolder
from tests.support import launch, reference
from tests.support.models import write_samples

TABLE, DOWN = "grad/model.embed_tokens.weight", "grad/model.layers.0.mlp.down_proj.weight"


def write(folder, *words):
    launch.python(None, "-m", "mpar.golden", "write", folder, *words, "--tolerances", "float32")
    return folder


@pytest.fixture(scope="module")
def pack(tmp_path_factory, models):
    words = ("--thorough", "--model", models["llama"], "--data", "synthetic", "--seq_len", 5)
    return Pack(write(tmp_path_factory.mktemp("pack"), *words))


def dumps(pack, folder, ranks=range(4), drift=0.0):
    for rank in ranks:
        dump, (replica, tp) = Dump(folder, rank, 4), divmod(rank, 2)
        table = np.pad(pack.read(1, TABLE), [(0, 3), (0, 0)])
        dump.add(TABLE, np.split(table, 2)[tp] + drift * replica, split=(0, tp, 2))
        dump.add(
            DOWN, torch.tensor(pack.read(1, DOWN)).chunk(2, 1)[tp].chunk(2)[replica], [(1, tp, 2), (0, replica, 2)]
        )
        dump.add("loss", pack.read(1, "loss") / 4, partial=True)
        dump.add("act/model.norm", np.split(pack.read(1, "act/model.norm"), 2)[replica].swapaxes(0, 1), (1, replica, 2))
        dump.add("dact/model.norm", pack.read(1, "dact/model.norm").swapaxes(0, 1).reshape(40, -1))
        dump.add("act/lm_head", np.pad(pack.read(1, "act/lm_head").reshape(40, -1), [(0, 0), (0, 3)]))
        dump.save(1)
    return folder


def test_split_partial_padded_and_sequence_first_tensors_are_put_together(pack, tmp_path):
    verdict = compare(pack.folder, dumps(pack, tmp_path))
    assert verdict.ok and len(verdict.tensors) == 6 and not verdict.replicas


def test_replicas_that_differ_are_reported(pack, tmp_path):
    verdict = compare(pack.folder, dumps(pack, tmp_path, drift=1e-3))
    assert not verdict.ok and f"first {TABLE}, on ranks" in verdict.text() and not verdict.first_difference
    slight = compare(pack.folder, dumps(pack, tmp_path, drift=1e-12))
    assert slight.ok and "within rounding" in slight.text()


@pytest.mark.parametrize(("terms", "word"), [((0.3, 0.7), "sum"), ((0.3, 1.7), "mean"), ((0.3, 0.4), None)])
def test_gradients_that_were_never_reduced_are_named(pack, tmp_path, terms, word):
    right = pack.read(1, DOWN)
    noise = np.random.default_rng(0).normal(size=right.shape) * right.std()
    for rank, term in enumerate(terms):
        dump = Dump(tmp_path, rank, 2)
        dump.add(TABLE, pack.read(1, TABLE))
        dump.add(DOWN, right * term + noise * (-1) ** rank)
        dump.save(1)
    verdict = compare(str(pack.folder), str(tmp_path))
    assert not verdict.ok and verdict.cause == (word and "unreduced_gradient")
    assert not word or f"their {word} is the pack's" in verdict.explanation


@pytest.mark.parametrize("kinds", [("grad",), ("exp_avg", "exp_avg_sq")])
@pytest.mark.long
def test_a_weight_may_follow_the_candidates_own_rounding_and_nothing_else(pack, tmp_path, kinds):
    """A gradient that is exactly zero in the pack gets an error far within its tolerance, which Adam magnifies."""
    name, options = TABLE.removeprefix("grad/"), pack.options
    found = {kind: pack.read(1, f"{kind}/{name}").copy() for kind in ("grad", "exp_avg", "exp_avg_sq", "param")}
    at = tuple(np.argwhere(found["grad"] == 0)[0])
    found["grad"][at] = 1e-8
    clipped = 1e-8 * options["max_grad_norm"] / (pack.read(1, "grad_norm") + 1e-6)
    found["exp_avg"][at], found["exp_avg_sq"][at] = 0.1 * clipped, 0.001 * clipped**2
    move = options["learning_rate"] * clipped / (clipped + options["adam_epsilon"])
    for sign, given in ((-1, kinds), (1, kinds), (-1, ())):
        dump = Dump(tmp_path, 0, 1)
        for kind in given:
            dump.add(f"{kind}/{name}", found[kind])
        weight = found["param"].copy()
        weight[at] += sign * move
        dump.add(f"param/{name}", weight)
        dump.save(1)
        verdict = compare(pack.folder, tmp_path)
        assert verdict.ok == verdict.own_update == (sign == -1 and bool(given)), verdict.text()


def test_a_missing_rank_and_another_runs_files_are_refused(pack, tmp_path):
    with pytest.raises(UsageError, match="lacks rank 2's file"):
        compare(pack.folder, dumps(pack, tmp_path, ranks=(0, 1, 3)))
    Dump(tmp_path, 0, 1).save(1)
    with pytest.raises(UsageError, match="files of different runs"):
        compare(pack.folder, tmp_path)


def test_the_example_takes_a_lone_pack_too(pack, tmp_path):
    example = launch.ROOT / "examples/referee_pytorch.py"
    launch.here(example, pack.folder, tmp_path)
    verdict = compare(pack.folder, tmp_path)
    assert verdict.ok and verdict.steps == [1, 2, 3]


def test_a_pack_from_an_mpar_checkpoint_is_that_runs_next_step(base, tmp_path):
    options = base("gpt2", max_steps=6, global_batch_size=4, dropout=0.1, save_steps=1, stop_after=4)
    launch.train(None, tmp_path / "run", **options)
    pack = write(tmp_path / "pack", "--resume", tmp_path / "run/checkpoint-3")
    assert list(Pack(pack).manifest["steps"]) == ["1"] and Pack(pack).manifest["start"]["step"] == 3
    verdict = compare(pack, tmp_path / "run/checkpoint-4")
    assert verdict.ok and verdict.coverage["exp_avg"][0] > 0
    assert compare(pack, tmp_path / "run/checkpoint-3").cause == "not_updated"


def train(model, folder, rows, **arguments):
    settings = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "train_sampling_strategy": "sequential"}
    settings |= {"per_device_train_batch_size": 2, "save_steps": 1, "weight_decay": 0.1, "learning_rate": 0.01}
    model = reference.load(model, torch.float32)
    trainer = transformers.Trainer(
        model, transformers.TrainingArguments(folder, **settings | arguments), train_dataset=rows
    )
    trainer.train()
    return trainer


ROWS = [{"input_ids": ids, "labels": ids} for ids in np.random.default_rng(0).integers(4, 61, (10, 7)).tolist()]


def test_a_trainers_later_step_is_refereed_from_its_own_folders(models, tmp_path):
    train(models["llama"], tmp_path / "run", ROWS, max_steps=5, warmup_steps=1, max_grad_norm=0.3, adam_beta2=0.9)
    batch = write_samples(tmp_path / "batch.jsonl", ROWS[6:])
    words = ("--data", batch, "--shuffle", "false", "--global_batch_size", 2, "--seq_len", 7, "--max_steps", 2)
    pack = write(tmp_path / "pack", "--resume", tmp_path / "run/checkpoint-3", *words)
    for step in (4, 5):
        verdict = compare(pack, tmp_path / f"run/checkpoint-{step}", strict=True)
        assert verdict.ok and verdict.step == step - 3 and verdict.coverage["exp_avg_sq"][0], verdict.text()
    (tmp_path / "run/checkpoint-4/trainer_state.json").write_text('{"global_step": "4"}')
    with pytest.raises(UsageError, match="global_step must be a whole number, not '4'"):
        compare(pack, tmp_path / "run/checkpoint-4")


@pytest.mark.parametrize("name", ["gpt2", "gpt2-untied", "llama", "qwen3", "mixtral", "qwen3-moe", "neox", "deepseek"])
def test_the_optimizers_numbers_get_the_right_names(models, tmp_path, name):
    trainer = train(models[name], tmp_path, ROWS, max_steps=1)
    state = trainer.optimizer.optimizer.state
    theirs = {f"exp_avg/{key}": state[p]["exp_avg"] for key, p in trainer.model.named_parameters()}
    folder = TrainerFolder(tmp_path / "checkpoint-1")
    for key, expected in reference.as_in_checkpoint(theirs, trainer.model.config.model_type).items():
        assert np.array_equal(folder.read(key), expected), key
