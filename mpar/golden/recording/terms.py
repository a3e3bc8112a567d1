"""What a step's losses are sums of, read off one rank's tape.

A gradient can be the very slope of its loss, and the loss not be what was meant. That shows in how its terms are put
together: one has no slope, or lacks the loss scale, or is given to backward again, or is divided twice.
"""

import json
import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from mpar.golden.recording.store import Json, Store
from mpar.golden.rules import Unjudged


class Loss(NamedTuple):
    """What was given to one backward."""

    number: int  # of its node
    terms: dict[tuple[int, int], float]  # by node and place in its result, what each counts for, without the sign
    factors: list[float]  # all by which it or a term was multiplied


def nodes_of(tape: Json, store: Store) -> dict[int, Json]:
    if tape["obstacle"]:
        raise Unjudged(f"there is no tape of it: {tape['obstacle']}")
    return {int(number): node for number, node in json.loads(store.get(tape["nodes"]).tobytes()).items()}


def name_of(node: Json) -> str:
    """`add` for `aten.add_.Tensor`."""
    return str(node["op"].split(".")[:2][-1].strip("_"))


class Terms:
    """With no tape there are no losses."""

    def __init__(self, tape: Json, store: Store) -> None:
        self.nodes, self.store = {} if tape["obstacle"] else nodes_of(tape, store), store
        self.added = set[float]()  # to any loss: the numbers that may have come from the weights
        ends = {number: node["arguments"] for number, node in self.nodes.items() if node["op"] == "loss"}
        self.losses = [
            self._loss(n, end["value"]) for n, end in ends.items() if not (end["gradient"] or end["cleared"])
        ]

    def _number(self, value: Any) -> float | None:
        """If it is one, and a constant."""
        if isinstance(value, dict):
            is_one = "file" in value and math.prod(value["shape"]) == 1
            return abs(self.store.get(value).item()) if is_one else None
        return None if value is None or isinstance(value, list) else abs(value)

    def _scaling(self, node: Json) -> tuple[Any, float] | None:
        """What it multiplies by a constant number, and by which."""
        name, first, second = name_of(node), node["arguments"].get("self"), node["arguments"].get("other")
        if name in ("mul", "div") and (number := self._number(second)):
            return first, number if name == "mul" else 1 / number
        return (second, number) if name == "mul" and (number := self._number(first)) else None

    def _parts(self, node: Json) -> list[tuple[Any, float]]:
        """Of a number that is a weighted sum of others, each with its weight. A term has none."""
        name, arguments = name_of(node), node["arguments"]
        if not any(map(_is_one, node["writes"][:1])):
            return []
        if name in ("sum", "mean") and "from" in arguments["self"]:
            source = self.nodes[arguments["self"]["from"][0]]
            stacked = source["arguments"].get("tensors", [arguments["self"]])
            return [(each, 1 / len(stacked) if name == "mean" else 1) for each in stacked if _is_one(each)]
        if name in ("add", "sub", "rsub", "neg", "clone", "to_copy"):
            return [(arguments["self"], 1), (arguments.get("other", 0), abs(arguments.get("alpha", 1)))]
        if name == "constant":  # as torch.tensor(number, requires_grad=True) makes
            return [(self._number(arguments["value"]), 1)]
        return list(filter(None, [self._scaling(node)]))

    def _loss(self, number: int, value: Json) -> Loss:
        loss, waiting = Loss(number, {}, []), defaultdict[tuple[int, int], float](float)
        parts, share = [(value, 1.0)], 1.0
        while True:
            for part, factor in parts:
                loss.factors.append(factor)
                if isinstance(part, dict) and "from" in part:
                    waiting[part["from"][0], part["view"][2]] += share * factor
                elif (added := self._number(part)) and _may_be_computed(part):
                    self.added.add(added)
            if not waiting:
                return loss
            share = waiting.pop(place := max(waiting))  # the latest, to which no other can still add
            if not (parts := self._parts(self.nodes[place[0]])):
                loss.terms[place] = share

    def _nearest_weights(self, start: int, avoided: Collection[int] = ()) -> frozenset[str | None]:
        """Of all that a node needs, by paths that avoid those nodes. None stands for what comes from other ranks."""
        level, seen = {start}, {*avoided}
        while level:
            nodes = list(map(self.nodes.__getitem__, level))
            if found := [node["arguments"].get("weight") for node in nodes if node["op"] in ("source", "take")]:
                return frozenset(found)
            seen |= level
            level = {number for node in nodes for number in node["needs"]} - seen
        return frozenset()

    @property
    def has_several_heads(self) -> bool:
        """Each with cross-entropies of its own, as two models or two tasks have."""
        return len({self._nearest_weights(n) for n, node in self.nodes.items() if "nll_loss" in node["op"]}) > 1

    def doubts(self, loss_scale: float) -> Iterator[str]:
        """Of `loss_scale`, whatever the script does to the gradients."""
        nodes = self.nodes.items() if loss_scale != 1 else ()
        scaled = {number for number, node in nodes if (found := self._scaling(node)) and found[1] == loss_scale}
        for count, loss in enumerate(self.losses):
            if nodes and self._nearest_weights(loss.number, avoided=scaled):
                yield f"a term of its loss has not been through the scaler, and so counts for 1/{loss_scale:g}"
            if any(loss.terms.keys() >= earlier.terms.keys() > set() for earlier in self.losses[:count]):
                yield "a loss is given to backward more than once, as in a running total, and so counts more than once"

    def doubt_of(self, factor: float, record: Json, is_one_model: bool) -> str:
        """Of gradients that are so many times the slope. Were the losses that are like the last one averaged, once?"""
        kinds = [(self._nearest_weights(end), {self.nodes[n]["op"] for n, _ in terms}) for end, terms, _ in self.losses]
        losses = [loss for loss, kind in zip(self.losses, kinds, strict=True) if kind == kinds[-1]]
        count, lost = len(losses), record.get("lost_passes")
        means = [[share for (n, _), share in loss.terms.items() if _is_mean(self.nodes[n])] for loss in losses]
        if not any(means):  # a cross-entropy with soft targets comes down to a sum
            calls = [call for each in record["passes"] for call in each["losses"]]
            means = [[self._number(call["gradient"]) or 0] for call in calls if call["reduction"] == "mean"]
        weights = {max(shares, default=0) * factor / record["loss_scale"] for shares in means}
        weight = weights.pop() if len(weights) == 1 else 0  # of each micro-batch's mean
        divisions = all(1 / count in loss.factors for loss in losses) + math.isclose(factor * count, 1)
        if count > 1 and (divisions == 2 or math.isclose(weight * count**2, 1, rel_tol=1e-6)):
            return f"it divides twice by its {count} micro-batches"
        if 1 < count <= len(record["passes"]) and is_one_model and not divisions and weight * count > 1.01:
            return f"it adds up the means of its {count} micro-batches, and does not divide by their number"
        if lost and math.isclose(weight * (count + lost), 1, rel_tol=1e-6):
            return f"it divides its loss by {count + lost}, and {lost} of those passes get no backward"
        return ""


def _is_one(value: Json | None) -> bool:
    return bool(value) and math.prod(value["view"][0] if "view" in value else value["shape"]) == 1  # type: ignore[index, operator]


def _may_be_computed(constant: Json | float) -> bool:
    """A number that was typed into the script is round."""
    if isinstance(constant, dict):
        return bool(constant.get("is_cut_off"))
    return not math.isclose(constant, float(f"{constant:.4g}"), rel_tol=1e-7)


def _is_mean(node: Json) -> bool:
    """A loss of PyTorch's takes one unless it is told otherwise, and the tape leaves out a default."""
    is_loss = any(word in node["op"] for word in ("loss", "cross_entropy"))
    return name_of(node) == "mean" or (is_loss and node["arguments"].get("reduction", 1) == 1)
