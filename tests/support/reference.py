"""The outside reference: transformers' models and PyTorch's AdamW."""

import re

import torch
import transformers


def load(folder, dtype=torch.float64):
    settings = {"dtype": dtype, "attn_implementation": "eager", "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **settings).eval()


def loss_of(model, samples):
    """The mean over all targets, with transformers' shift. Its own loss would drop to float32."""
    total, count = 0, 0
    for sample in samples:
        logits = model(torch.tensor([sample["input_ids"]])).logits[0, :-1]
        targets = torch.tensor(sample.get("labels", sample["input_ids"])[1:], dtype=torch.long)
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        count += int((targets != -100).sum())
    return total / count


def as_in_checkpoint(tensors):
    """transformers stacks Mixtral's experts in memory, and its files have them one by one."""
    result = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().numpy().copy()
        if match := re.fullmatch(r"(.*)\.mlp\.experts\.(gate_up|down)_proj", name):
            for index, expert in enumerate(tensor):
                halves = (
                    {"w2": expert}
                    if match[2] == "down"
                    else {"w1": expert[: len(expert) // 2], "w3": expert[len(expert) // 2 :]}
                )
                result |= {
                    f"{match[1]}.block_sparse_moe.experts.{index}.{w}.weight": value for w, value in halves.items()
                }
        else:
            result[name.replace(".mlp.gate.", ".block_sparse_moe.gate.")] = tensor
    return result


def train(folder, batches, options):
    """As `tests.support.runs` reports a run: its metrics, and its tensors."""
    model = load(folder)
    named = dict(model.named_parameters())
    groups = [
        {"params": [p for p in named.values() if p.ndim >= 2], "weight_decay": options["weight_decay"]},
        {"params": [p for p in named.values() if p.ndim < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=options["learning_rate"], eps=options["adam_epsilon"])
    schedule = transformers.get_scheduler(
        options["lr_scheduler_type"], optimizer, options["warmup_steps"], len(batches)
    )
    metrics, tensors = [], {}
    for step, samples in enumerate(batches, start=1):
        optimizer.zero_grad()
        loss = loss_of(model, samples)
        loss.backward()
        if step == 1:
            tensors |= {f"grad/{name}": p.grad.clone() for name, p in named.items()}
        norm = torch.nn.utils.clip_grad_norm_(named.values(), options["max_grad_norm"])
        metrics.append({"loss": loss.item(), "grad_norm": norm.item(), "learning_rate": schedule.get_last_lr()[0]})
        optimizer.step()
        schedule.step()
    for name, p in named.items():
        tensors |= {
            f"param/{name}": p,
            **{f"{key}/{name}": optimizer.state[p][key] for key in ("exp_avg", "exp_avg_sq")},
        }
    return metrics, as_in_checkpoint(tensors)
