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
    optimizer = fault.get("optimizer", torch.optim.AdamW)(groups, lr=options["learning_rate"], **adam)
    for step in pack.steps(torch.tensor):
        if not fault.get("no_zero_grad"):
            model.zero_grad()
        if step.number == fault.get("resumes_at"):
            optimizer.state.clear()
        with torch.autocast("cpu", fault.get("autocast"), enabled="autocast" in fault):
            losses = _losses(model, step, fault)
        loss = sum(losses)
        for number, term in enumerate(losses):
            if number != fault.get("loses"):
                (term * fault.get("scale", 1)).backward(retain_graph=True)
            if fault.get("clips_each") and number < len(losses) - 1:
                torch.nn.utils.clip_grad_norm_(model.parameters(), options["max_grad_norm"])
            for p in named.values() if "sums" in fault else ():
                p.grad.copy_(p.grad.to(fault["sums"]))
        found = {"loss": loss, **{f"grad/{name}": p.grad.clone() for name, p in named.items()}}
        counts = fault.get("counts", lambda name, p: 1)
        norm = sum(counts(name, p) * p.grad.double().square().sum() for name, p in named.items()).sqrt()
        limit = fault.get("limit", options["max_grad_norm"])
        of_group = {d: torch.cat([p.grad.ravel() for p in named.values() if (p.ndim > 1) == d]).norm() for d in (0, 1)}
        for p in named.values():
            own = p.grad.norm() if fault.get("each_alone") else of_group[p.ndim > 1] if fault.get("by_group") else norm
            own = own * fault.get("unscales_late", 1)
            p.grad *= min(1.0, limit / (own.item() + fault.get("clip_epsilon", 1e-6)))
        if fault.get("records_late"):
            found |= {f"grad/{name}": p.grad.clone() for name, p in named.items()}
        for group in optimizer.param_groups:
            if fault.get("schedules", lambda p: True)(group["params"][0]):
                group["lr"] = fault.get("rate", lambda step: step.learning_rate)(step)
            if fault.get("steady_decay"):
                group["weight_decay"] = group.setdefault("first", group["lr"] * group["weight_decay"]) / group["lr"]
            if fault.get("early_epsilon"):
                group["eps"] = adam["eps"] / (1 - 0.999**step.number) ** 0.5
        optimizer.step()
        for state in optimizer.state.values() if "moments" in fault else ():
            for moment in (state["exp_avg"], state["exp_avg_sq"]):
                moment.copy_(moment.to(fault["moments"]))
        found |= {"grad_norm": norm, **{f"param/{name}": p for name, p in named.items()}}
        for name, p in named.items():
            found |= {f"{what}/{name}": x for what, x in optimizer.state.get(p, {}).items() if what != "step"}
        if steps is None or step.number in steps:
            for key, tensor in found.items():
                if key.partition("/")[0] in kinds:
                    dump.add(key, tensor)
            dump.save(step.number)
    return out


def _losses(model, step, fault):
    if "tied" in fault:
        table = model.get_input_embeddings().weight
        tables = (table, table.detach()) if fault["tied"] == "embedding" else (table.detach(), table)
        hidden = model.base_model(inputs_embeds=tables[0][step.inputs["input_ids"]]).last_hidden_state
        logits = hidden @ tables[1].T
    else:
        logits = model(**step.inputs, use_cache=False).logits
    size = fault.get("micro_batch", fault.get("accumulates", len(logits)))
    pairs, losses = list(zip(logits.float().split(size), step.labels.split(size), strict=True)), []
    for a, b in pairs:
        settings = {"reduction": "sum", "label_smoothing": fault.get("smoothing", 0.0)}
        total = torch.nn.functional.cross_entropy(a.flatten(0, 1), b.flatten(), **settings)
        total = total + fault.get("z_loss", 0) * a.logsumexp(-1)[b != -100].square().sum()
        losses.append(
            total / ((b != -100).sum() * len(pairs) if "micro_batch" in fault else (step.labels != -100).sum())
        )
    return losses
