"""A short loop, written in one of the other ways that people write it. It knows nothing of mpar."""

import sys

import torch
from own_models import GPT, SEQ, VOCAB
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_

habit = sys.argv[1]
torch.manual_seed(0)
model, activations = GPT(), []
optimizer = torch.optim.AdamW(model.parameters())
if habit == "hooks":
    model.last.register_forward_hook(lambda _, __, output: activations.append(output))
if habit == "lazy":
    model.unused = torch.nn.LazyLinear(3)


def loss_of_a_batch():
    text = torch.randint(VOCAB, (4, SEQ + 1))
    logits, targets = model(text[:, :-1]), text[:, 1:]
    if habit == "lost_sample":  # a fault, of backward alone
        logits.register_hook(lambda gradient: gradient * (torch.arange(4) > 0)[:, None, None])
    if habit == "time_first":
        logits, targets = logits.transpose(0, 1), targets.T
    if habit in ("mask", "token_weights"):
        mask = torch.rand(targets.numel()) if habit == "token_weights" else torch.rand(targets.numel()) < 0.7
        losses = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return (losses * mask).sum() / mask.sum()
    reduction = "sum" if habit == "sum" else "mean"
    loss = functional.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)
    if habit == "z_loss":
        return loss + 1e-3 * logits.logsumexp(-1).square().mean()
    if habit == "weight_penalty":
        return loss + 0.01 * model.last.weight.square().sum()
    if habit == "logit_penalty":
        return loss + 0.01 * logits.abs().mean()
    return loss + activations.pop(0).abs().mean() if habit == "hooks" else loss


if habit == "warm_up":
    loss_of_a_batch().backward()
for step in range(5):
    optimizer.zero_grad()
    model.places.requires_grad_({"freeze": step == 0, "unfreeze": step > 0}.get(habit, True))
    loss = (loss_of_a_batch() + loss_of_a_batch()) / 2 if habit == "one_backward" else loss_of_a_batch()
    if habit == "evaluation":
        loss_of_a_batch()
    if habit == "unfreeze" and step == 1:  # a fault, which only a weight that is known to train can show
        model.places.weight.register_hook(lambda gradient: 7 * gradient)
    if habit == "early_clip":
        clip_grad_norm_(model.parameters(), 0.1)
    loss.backward()
    clip_grad_norm_(model.parameters(), torch.inf)
    if habit == "own_clip":
        norm = torch.stack([weight.grad.norm() for weight in model.parameters()]).norm()
        for weight in model.parameters():
            weight.grad *= 0.125 / (norm + 1e-6)
    elif habit == "one_norm":  # as transformers clips weights that lie on different meshes
        norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
        for weight in model.parameters():
            torch.nn.utils.clip_grads_with_norm_(weight, 0.1, norm)
    else:
        clip_grad_norm_(model.parameters(), 0.1)
    if habit == "edited_gradient":
        model.places.weight.grad[:4] = 0
    if habit == "own_decay":
        model.last.weight.data *= 0.99
    if habit == "cleared":
        optimizer.zero_grad()
    optimizer.step()
