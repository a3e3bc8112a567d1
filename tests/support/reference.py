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


def as_in_checkpoint(tensors, family):
    """transformers stacks the experts in memory, and its files have them one by one."""
    module, (gate, up, down) = "mlp", ("gate_proj", "up_proj", "down_proj")
    if family == "mixtral":
        module, (gate, up, down) = "block_sparse_moe", ("w1", "w3", "w2")
    result = {}
    for name, tensor in tensors.items():
        tensor = tensor.detach().numpy().copy()
        if match := re.fullmatch(r"(.*)\.mlp\.experts\.(gate_up|down)_proj", name):
            for index, expert in enumerate(tensor):
                half = len(expert) // 2
                parts = {down: expert} if match[2] == "down" else {gate: expert[:half], up: expert[half:]}
                result |= {f"{match[1]}.{module}.experts.{index}.{w}.weight": value for w, value in parts.items()}
        else:
            name = name.replace("/lm_head.", "/embed_out.") if family == "gpt_neox" else name
            result[name.replace(".mlp.gate.", f".{module}.gate.")] = tensor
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
    for name, bias in model.named_buffers():
        if name.endswith("e_score_correction_bias"):  # mpar lists it as a weight that gets no gradient
            tensors |= {f"{kind}/{name}": 0 * bias for kind in ("grad", "exp_avg", "exp_avg_sq")}
            tensors[f"param/{name}"] = bias
    return metrics, as_in_checkpoint(tensors, model.config.model_type)
