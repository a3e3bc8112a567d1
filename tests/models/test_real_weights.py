import pytest
import torch

from tests.support import launch, reference
from tests.support.hub import GPT2, SMOLLM, real_model
from tests.support.models import write_samples


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "ranks", "layout"), [(GPT2, 8, {"tp": 2, "pp": 2, "shard": 2}), (SMOLLM, 6, {"tp": 3, "pp": 2})]
)
def test_a_hub_model_starts_from_transformers_loss_and_fine_tunes(tmp_path, name, ranks, layout):
    folder, samples = real_model(name, 48)
    data = write_samples(tmp_path / "english.jsonl", samples)
    launch.train(
        ranks, tmp_path, model=name, data=data, seq_len=48, global_batch_size=2, max_steps=2, save_steps=0, **layout
    )
    with torch.no_grad():
        expected = reference.loss_of(reference.load(folder, torch.float32), samples).item()
    first, second = (line["loss"] for line in launch.metrics(tmp_path))
    assert first == pytest.approx(expected, abs=1e-4)
    assert second < first - 0.1
