"""Take the conformance suite, or one golden pack, through a plain PyTorch loop, and record what it computes.

python -m mpar.golden suite suite
python examples/referee_pytorch.py suite dumps
python -m mpar.golden compare suite dumps
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModelForCausalLM

from mpar.golden import Dump, Reference, cases


def train(pack: Reference, dump: Dump) -> None:
    options = pack.options
    model = AutoModelForCausalLM.from_pretrained(pack.init, dtype=torch.float32, attn_implementation="eager").train()
    optimizers = make_optimizers(pack, model)
    balance = options["router_aux_loss_coef"]
    asked = {"output_router_logits": True} if balance else {}

    for step in pack.steps(torch.tensor):
        masks = pack.masks(step.number, torch.tensor).values() if options["dropout"] else None
        with patch.object(F, "dropout", dropout_with(masks)) if masks else nullcontext():
            output = model(**step.inputs, **asked, use_cache=False)
            loss = F.cross_entropy(output.logits.flatten(0, 1), step.labels.flatten())
            if balance:
                loss += balance * balance_loss(output.router_logits, len(step.labels), model.config.num_experts_per_tok)
            torch.autograd.backward(loss)
        dump.add("loss", loss)
        dump.add_gradients(model)

        torch.nn.utils.clip_grad_norm_(model.parameters(), options["max_grad_norm"] or torch.inf)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = step.learning_rate
            optimizer.step()
            optimizer.zero_grad()
        dump.add_state(model, *optimizers)
        dump.save(step.number)


def make_optimizers(pack: Reference, model: torch.nn.Module) -> list[torch.optim.Optimizer]:
    """The pack says which weights are frozen or Muon's, and what state a resumed run has."""
    weights = dict(model.named_parameters())
    for_adamw = [weight for name, weight in weights.items() if pack.rule_of(name) == "AdamW"]
    for_muon = [weight for name, weight in weights.items() if pack.rule_of(name) == "Muon"]
    adamw = torch.optim.AdamW(pack.adamw_groups(for_adamw))
    for name, weight in weights.items():
        weight.requires_grad_(pack.rule_of(name) is not None)
        if pack.rule_of(name) == "AdamW":
            adamw.state[weight] = pack.state_of(name, torch.tensor)
    return [adamw, torch.optim.Muon(for_muon, weight_decay=pack.options["weight_decay"])] if for_muon else [adamw]


def balance_loss(router_logits: Sequence[Tensor], batch: int, top_k: int) -> Tensor:
    """It is taken for each layer and sequence, where transformers' own pools them all."""
    layers, experts = len(router_logits), router_logits[0].shape[-1]
    probabilities = torch.stack(list(router_logits)).softmax(-1).view(layers, batch, -1, experts)
    picks = F.one_hot(probabilities.topk(top_k).indices, experts).sum(-2).float()  # [layers, batch, seq, experts]
    return experts * (picks.mean(2) * probabilities.mean(2)).sum(-1).mean()


def dropout_with(masks: Iterable[Tensor]) -> Callable[..., Tensor]:
    """Each new draw from the stack's generator gets the next mask. So a recomputation must restore that generator."""
    following, drawn = itertools.cycle(masks), {}

    def dropout(x: Tensor, p: float, training: bool) -> Tensor:
        draw = torch.randint(2**62, ()).item()
        if draw not in drawn:
            drawn[draw] = next(following)
        return x * drawn[draw] / (1 - p)

    return dropout


if __name__ == "__main__":
    for pack, dump in cases(sys.argv[1], sys.argv[2]):
        train(pack, dump)
