"""A PyTorch loop over a pack, in which faults can be planted. It shares no code with mpar's hypotheses."""

import torch
import transformers

from mpar.golden import Dump, Reference


def run(pack, out, *, kinds=("loss", "grad", "grad_norm", "exp_avg", "exp_avg_sq", "param"), steps=None, **fault):
    pack, dump = Reference(pack), Dump(out, 0, 1)
    settings = {"dtype": torch.float32, "experts_implementation": "eager", **fault.get("config", {})}
    model = transformers.AutoModelForCausalLM.from_pretrained(pack.init, **settings)
    named, options = dict(model.named_parameters()), pack.options
    for p in named.values():
        p.data = p.data.to(fault.get("rounds", p.dtype)).float()
    decays = fault.get("decays", lambda name, p: p.ndim > 1)
    groups = [
        {"params": [p], "weight_decay": fault.get("decay", options["weight_decay"]) * decays(name, p)}
        for name, p in named.items()
        if not fault.get("skips", lambda name: False)(name)
    ]
    adam = {"betas": fault.get("betas", (0.9, 0.999)), "eps": fault.get("eps", options["adam_epsilon"])}
    optimizer = fault.get("optimizer", torch.optim.AdamW)(groups, **adam)
    for step in pack.steps(torch.tensor):
        model.zero_grad()
        with torch.autocast("cpu", fault.get("autocast"), enabled="autocast" in fault):
            loss = _loss(model, step, fault)
        (loss * fault.get("scale", 1)).backward()
        found = {"loss": loss, **{f"grad/{name}": p.grad.clone() for name, p in named.items()}}
        counts = fault.get("counts", lambda name, p: 1)
        norm = sum(counts(name, p) * p.grad.double().square().sum() for name, p in named.items()).sqrt()
        limit = fault.get("limit", options["max_grad_norm"])
        for p in named.values():
            own = p.grad.norm() if fault.get("each_alone") else norm
            p.grad *= min(1.0, limit / (own.item() + fault.get("clip_epsilon", 1e-6)))
        for group in optimizer.param_groups:
            group["lr"] = fault.get("rate", lambda step: step.learning_rate)(step)
        optimizer.step()
        found |= {"grad_norm": norm, **{f"param/{name}": p for name, p in named.items()}}
        for name, p in named.items():
            found |= {f"{what}/{name}": x for what, x in optimizer.state.get(p, {}).items() if what != "step"}
        if steps is None or step.number in steps:
            for key, tensor in found.items():
                if key.partition("/")[0] in kinds:
                    dump.add(key, tensor)
            dump.save(step.number)
    return out


def _loss(model, step, fault):
    if "tied" in fault:
        table = model.get_input_embeddings().weight
        tables = (table, table.detach()) if fault["tied"] == "embedding" else (table.detach(), table)
        hidden = model.base_model(inputs_embeds=tables[0][step.inputs["input_ids"]]).last_hidden_state
        logits = hidden @ tables[1].T
    else:
        logits = model(**step.inputs, use_cache=False).logits
    size = fault.get("micro_batch", len(logits))
    pairs = list(zip(logits.float().split(size), step.labels.split(size), strict=True))
    return sum(torch.nn.functional.cross_entropy(a.flatten(0, 1), b.flatten()) for a, b in pairs) / len(pairs)
