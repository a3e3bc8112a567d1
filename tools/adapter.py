"""Between a golden pack's names and a stack with its own names and fused, per-rank tensors. Copy and adapt this.

A rule says which of the pack's tensors one of the stack's is made of, and how its ranks split it. The same
rules serve both ways, for weights, gradients and moments alike:

    rules = megatron_rules(json.load(open("pack/init/config.json")))
    shards = to_stack(load_file("pack/init/model.safetensors"), rules, tp=2)      # one dict for each tp rank
    ...                                                                           # run your stack, dump each rank
    candidate, disagreements = to_candidate(dumps, rules, "grad/")
    save_file(candidate, "candidate.safetensors")

With mpar.golden.Dump, each rank records `rule.parts(shard, tp)` by itself, as tools/stacks/megatron does.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from mpar import Split


@dataclass
class Rule:
    sources: dict  # the pack's names, with their lengths along axis 0, on which they are joined
    split: Split | None = None  # None: every tp rank has it all
    pad_to: int = 0  # unless 0, axis 0 is padded with zeros to a multiple of this times tp
    rotary_head_dim: int = 0  # the stack turns neighbouring pairs, where transformers turns (i, i + dim/2)

    def to_stack(self, tensors, tp):
        whole = np.concatenate([tensors[name] for name in self.sources])
        if self.rotary_head_dim:
            whole = (
                whole.reshape(-1, 2, self.rotary_head_dim // 2, *whole.shape[1:]).swapaxes(1, 2).reshape(whole.shape)
            )
        if self.pad_to:
            whole = np.pad(whole, [(0, -len(whole) % (self.pad_to * tp))] + [(0, 0)] * (whole.ndim - 1))
        return self.split.split(whole, tp) if self.split else [whole.copy() for _ in range(tp)]

    def from_stack(self, shards):
        whole = (self.split.merge(shards) if self.split else shards[0])[: sum(self.sources.values())]
        if self.rotary_head_dim:
            whole = (
                whole.reshape(-1, self.rotary_head_dim // 2, 2, *whole.shape[1:]).swapaxes(1, 2).reshape(whole.shape)
            )
        return dict(zip(self.sources, np.split(whole, np.cumsum(list(self.sources.values()))[:-1]), strict=True))

    def parts(self, shard: np.ndarray, tp: int) -> dict[str, np.ndarray]:
        """One rank's part of each source, cut along the split's axis. A padded vocabulary keeps its padding."""
        rows = sum(self.sources.values())
        sources = {name: length * len(shard) // rows for name, length in self.sources.items()}
        split = self.split
        if split and split.heads:
            split = replace(split, heads=split.heads // tp)
        # A shard is laid out like the whole tensor of a narrower model.
        return replace(self, sources=sources, split=split).from_stack([shard])


def to_stack(tensors, rules, tp):
    shards = {name: rule.to_stack(tensors, tp) for name, rule in rules.items()}
    return [{name: pieces[rank] for name, pieces in shards.items()} for rank in range(tp)]


def to_candidate(dumps, rules, prefix):
    """`dumps` lists (tp rank, tensors) for any ranks: all stages, and as many data replicas as you like.

    Returns the candidate's tensors, and a line for each copy that differs from the first.
    """
    candidate, disagreements, tp = {}, [], 1 + max(rank for rank, _ in dumps)
    if unknown := {name for _, tensors in dumps for name in tensors} - rules.keys():
        raise KeyError(f"no rule for {sorted(unknown)}")
    for name, rule in rules.items():
        firsts = {}
        for number, (rank, tensors) in enumerate(dumps):
            if name in tensors:
                first, values = firsts.setdefault(rank if rule.split else 0, (number, tensors[name]))
                if not np.array_equal(values, tensors[name], equal_nan=True):
                    gap = np.abs(values - tensors[name]).max()
                    disagreements.append(f"{name}: dump {number} differs from dump {first} by up to {gap:.3g}")
        if firsts:
            shards = [firsts[rank][1] for rank in range(tp if rule.split else 1)]
            candidate |= {prefix + key: np.ascontiguousarray(value) for key, value in rule.from_stack(shards).items()}
    return candidate, disagreements


def _llama_sizes(config):
    """The lengths along axis 0 of a Llama's or Mixtral's tensors, by their names' ends; its head size and key heads."""
    hidden, heads, ffn = config["hidden_size"], config["num_attention_heads"], config["intermediate_size"]
    dim, kv = config.get("head_dim") or hidden // heads, config.get("num_key_value_heads") or heads
    sizes = {"self_attn.q_proj": heads * dim, "self_attn.k_proj": kv * dim, "self_attn.v_proj": kv * dim}
    sizes |= {
        "mlp.gate_proj": ffn,
        "mlp.up_proj": ffn,
        "w1": ffn,
        "w3": ffn,
        "block_sparse_moe.gate": config.get("num_local_experts"),
        "embed_tokens": config["vocab_size"],
        "lm_head": config["vocab_size"],
    }

    def sources(prefix, *names):
        return {f"{prefix}{name}.weight": sizes.get(name, hidden) for name in names}

    return sources, dim, kv


def megatron_rules(
    config: dict,
    *,
    local_spec: bool = False,
    layers: Sequence[int] | None = None,
    experts: Sequence[int] | None = None,
    pad_to: int = 128,
) -> dict[str, Rule]:
    """QKV interleaved by key head, gate and up side by side on each rank, and a padded vocabulary.

    The names are megatron-core 0.16.1's, for a Llama, or for a Mixtral whose experts are a SequentialMLP.
    Transformer Engine's spec keeps a norm inside the linear layer that follows it, and the `local_spec` does not.
    A rank numbers its own layers and experts from 0, so give the `layers` and `experts` that it holds.
    """
    sources, _, kv = _llama_sizes(config)
    layer_count, expert_count = config["num_hidden_layers"], config.get("num_local_experts", 0)
    layers = range(layer_count) if layers is None else layers
    experts = range(expert_count) if experts is None else experts

    rules = {}
    embedding = Rule(sources("model.", "embed_tokens"), Split(0), pad_to=pad_to)
    if 0 in layers:
        rules["embedding.word_embeddings.weight"] = embedding
    if layer_count - 1 in layers:
        rules["decoder.final_layernorm.weight"] = Rule(sources("model.", "norm"))
        if not config.get("tie_word_embeddings"):
            rules["output_layer.weight"] = Rule(sources("", "lm_head"), Split(0), pad_to=pad_to)
        elif 0 not in layers:  # a pipeline's last stage has a copy of the tied table
            rules["output_layer.weight"] = embedding

    attention_norm = "input_layernorm.weight" if local_spec else "self_attention.linear_qkv.layer_norm_weight"
    mlp_norm = "pre_mlp_layernorm.weight" if local_spec or expert_count else "mlp.linear_fc1.layer_norm_weight"
    by_group = Split(0, fused=(config["num_attention_heads"] // kv, 1, 1), heads=kv)

    def mlp(theirs: str, ours: str, gate: str, up: str, down: str) -> dict[str, Rule]:
        return {
            f"{theirs}linear_fc1.weight": Rule(sources(ours, gate, up), Split(0, fused=2)),
            f"{theirs}linear_fc2.weight": Rule(sources(ours, down), Split(1)),
        }

    for local_layer, layer in enumerate(layers):
        ours, theirs = f"model.layers.{layer}.", f"decoder.layers.{local_layer}."
        qkv = sources(ours, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
        rules |= {
            f"{theirs}{attention_norm}": Rule(sources(ours, "input_layernorm")),
            f"{theirs}self_attention.linear_qkv.weight": Rule(qkv, by_group),
            f"{theirs}self_attention.linear_proj.weight": Rule(sources(ours, "self_attn.o_proj"), Split(1)),
            f"{theirs}{mlp_norm}": Rule(sources(ours, "post_attention_layernorm")),
        }
        if expert_count:
            rules[f"{theirs}mlp.router.weight"] = Rule(sources(ours, "block_sparse_moe.gate"))
            for local_expert, expert in enumerate(experts):
                their_expert = f"{theirs}mlp.experts.local_experts.{local_expert}."
                rules |= mlp(their_expert, f"{ours}block_sparse_moe.experts.{expert}.", "w1", "w3", "w2")
        else:
            rules |= mlp(f"{theirs}mlp.", ours, "mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    return rules


def torchtitan_rules(config):
    """Nothing fused, but the rows of q and k in the order that rotation by complex numbers needs.

    The names fit torchtitan 0.2.2. Version 0.4.0 fuses QKV, and gate with up, so it needs other rules.
    """
    sources, dim, _ = _llama_sizes(config)
    rules = {
        "tok_embeddings.weight": Rule(sources("model.", "embed_tokens"), Split(0)),
        "norm.weight": Rule(sources("model.", "norm")),
    }
    if not config.get("tie_word_embeddings"):
        rules["output.weight"] = Rule(sources("", "lm_head"), Split(0))
    modules = {"attention_norm": ("input_layernorm", None), "ffn_norm": ("post_attention_layernorm", None)}
    modules |= {f"attention.w{p}": (f"self_attn.{p}_proj", Split(int(p == "o"))) for p in "qkvo"}
    modules |= {
        f"feed_forward.w{n}": (f"mlp.{p}_proj", Split(int(p == "down")))
        for n, p in enumerate(("gate", "down", "up"), 1)
    }
    for layer in range(config["num_hidden_layers"]):
        for name, (ours, split) in modules.items():
            turned = dim if name in ("attention.wq", "attention.wk") else 0
            rules[f"layers.{layer}.{name}.weight"] = Rule(
                sources(f"model.layers.{layer}.", ours), split, rotary_head_dim=turned
            )
    return rules
