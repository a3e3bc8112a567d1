"""Rotary positions in a config. transformers 4 has `rope_theta` and `rope_scaling`, and 5 has `rope_parameters`."""

from typing import Any

from mpar.models.config import Fields
from mpar.nn.rotary import default_yarn_magnitude

ORIGINAL = "original_max_position_embeddings"
NUMBERS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": (),
}


def read_rope(fields: Fields, theta: float, positions: int, partial: float | None = None) -> dict[str, Any]:
    """For `nn.Rotary`. A family that can turn only a part of each head gives the default for that `partial`."""
    key, raw = fields.get("rope_scaling", "rope_parameters")
    if not isinstance(raw or {}, dict):
        fields.refuse(key, "expected an object")
    if any(isinstance(value, dict) for value in (raw or {}).values()):
        fields.refuse(key, "mpar has one set of rotary settings for all layers")
    if fields.get(ORIGINAL)[1] is not None:  # transformers lets the outer one win
        raw = {**(raw or {}), ORIGINAL: fields.number(None, ORIGINAL)}
    inner = Fields(raw or {}, f"{fields.where}: {key}")
    kind = inner.one_of(tuple(NUMBERS), "rope_type", "type")
    rope: dict[str, Any] = {name: inner.number(None, name) for name in NUMBERS[kind]}
    if kind == "yarn":
        rope = _read_yarn(inner, positions)
    elif kind == "dynamic":  # it changes nothing within the model's positions, and mpar goes no further
        kind, rope = "default", {}
    rope["rope_theta"] = inner.number(theta, "rope_theta")
    if kind == "yarn" and rope["rope_theta"] <= 1:
        fields.refuse("rope_theta", "YaRN needs one above 1")

    for where in (fields, inner):
        if partial is not None:
            rope["partial_rotary_factor"] = partial = where.number(partial, "partial_rotary_factor")
        elif where.number(1, "partial_rotary_factor") != 1:
            where.refuse("partial_rotary_factor", "this family turns the whole of each head")
    fields.passed_over += [f"{key}.{unknown}" for unknown in inner.unknown()]  # transformers only warns of these
    return {"rope_type": kind, **rope}


def _read_yarn(fields: Fields, positions: int) -> dict[str, Any]:
    original = fields.number(positions, "original_max_position_embeddings")
    factor = fields.number(positions / original, "factor")
    own, all_dims = (fields.number(None, key) if fields.get(key)[1] else 0.0 for key in ("mscale", "mscale_all_dim"))
    magnitude = default_yarn_magnitude(factor, own, all_dims)
    return {
        "factor": factor,
        "original_max_position_embeddings": original,
        "attention_factor": fields.number(magnitude, "attention_factor"),
        "mscale_all_dim": all_dims,
        "beta_fast": fields.number(32, "beta_fast"),
        "beta_slow": fields.number(1, "beta_slow"),
        "truncate": fields.flag(True, "truncate"),
    }


def longest_sequence(rope: dict[str, Any], positions: int) -> int:
    """People turn YaRN on to go beyond `max_position_embeddings`, and leave that key as it is."""
    if rope["rope_type"] != "yarn":
        return positions
    return max(positions, int(min(rope["factor"] * rope["original_max_position_embeddings"], 2**31)))


def as_transformers_4_reads_it(config: dict[str, Any], theta_key: str) -> dict[str, Any]:
    """It passes over `rope_parameters` in silence, so the same numbers go under its own keys too."""
    if not config.get("rope_parameters") or config.get("rope_scaling"):
        return {}
    scaling = dict(config["rope_parameters"])
    renamed = {"rope_theta": theta_key, "partial_rotary_factor": "rotary_pct" if theta_key != "rope_theta" else None}
    found = {new: value for old, new in renamed.items() if (value := scaling.pop(old, None)) and new}
    if scaling.get("rope_type", scaling.get("type", "default")) != "default":
        found["rope_scaling"] = scaling
    return found
