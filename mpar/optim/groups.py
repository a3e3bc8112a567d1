"""Names choose how a tensor is updated: its rule, its rate and its decay; or no rule, which freezes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from mpar.arrays import Array
from mpar.layout.params import ParamSpec
from mpar.optim.muon import Muon
from mpar.optim.rule import AdamW, ElementRule, Rule, Step

RUNS_ADAMW = AdamW()  # this very value stands for AdamW with the run's own betas and epsilon
BUILT_IN: dict[str, Rule] = {"adamw": RUNS_ADAMW, "muon": Muon()}


@dataclass(frozen=True, eq=False)
class ParamGroup:
    """The tensors whose names match any of the shell `patterns`. With no `rule`, they are frozen."""

    patterns: str | Sequence[str]
    rule: Rule | None = RUNS_ADAMW
    lr_scale: float = 1.0  # times the run's rate, at every step
    weight_decay: float | None = None  # for all of them. None: the run's, for those that it decays


DEFAULT = ParamGroup("*")
FROZEN = ParamGroup("*", rule=None)


class Recorded(ElementRule):
    """Stands for a user's rule, of which a checkpoint or a pack has only the name and the state."""

    def __init__(self, name: str, state: Sequence[str]) -> None:
        self._name, self.state = name, tuple(state)

    @property
    def name(self) -> str:
        return self._name

    def update(self, weights: Array, grad: Array, state: dict[str, Array], step: Step) -> Array:
        raise AssertionError(f"{self.name} is only a record")


@dataclass(frozen=True, eq=False)
class Groups:
    """Every tensor's group. `by_name` is empty in a run that gives them all to the default."""

    by_name: Mapping[str, ParamGroup] = field(default_factory=dict)
    file: str | None = None  # the user's, if the rules are from one
    sha256: str | None = None

    def of(self, name: str) -> ParamGroup:
        return self.by_name.get(name, DEFAULT)

    def is_frozen(self, name: str) -> bool:
        return self.of(name).rule is None

    def state_of(self, name: str) -> tuple[str, ...]:
        rule = self.of(name).rule
        return rule.state if rule else ()

    def state_keys(self, names: Sequence[str]) -> list[str]:
        """Such as `exp_avg/<name>`, for these tensors, kind by kind."""
        return [f"{kind}/{name}" for kind in self.kinds for name in names if kind in self.state_of(name)]

    @property
    def rules(self) -> list[Rule]:
        groups = dict.fromkeys(self.by_name.values()) or [DEFAULT]
        return [group.rule for group in groups if group.rule]

    @property
    def kinds(self) -> list[str]:
        """The names of all the rules' state."""
        return list(dict.fromkeys(kind for rule in self.rules for kind in rule.state))

    def split(self, spec: ParamSpec) -> list[ParamSpec]:
        """A fused parameter whose tensors are in several groups is held as several: see optim/apart.py."""
        if not self.by_name:
            return [spec]
        runs = [tuple(parts) for _, parts in groupby(spec.parts, key=lambda part: self.of(part.name))]
        return [spec] if len(runs) == 1 else [replace(spec, parts=parts) for parts in runs]

    def first_change(self, earlier: "Groups", names: Iterable[str]) -> str | None:
        """In words: a tensor whose state from the `earlier` groups does not fit these."""
        for name in names:
            before, now = (_described(groups.of(name).rule) for groups in (earlier, self))
            if before != now:
                return f"{name} was {before}, and is now {now}"
        return None

    # For a checkpoint or a pack.

    def record(self) -> dict[str, Any]:
        """The keys to add to it, which are none for the default."""
        members: dict[ParamGroup, list[str]] = {}
        for name, group in self.by_name.items():
            members.setdefault(group, []).append(name)
        groups = [
            {
                "rule": group.rule.name if group.rule else None,
                "state": list(group.rule.state) if group.rule else [],
                "lr_scale": group.lr_scale,
                "weight_decay": group.weight_decay,
                "tensors": names,
            }
            for group, names in members.items()
        ]
        return {"update": {"file": self.file, "sha256": self.sha256, "groups": groups}} if groups else {}

    @staticmethod
    def recorded_in(document: Mapping[str, Any]) -> "Groups":
        """No code of a user's runs for this."""
        if "update" not in document:
            return Groups()
        update = document["update"]
        by_name: dict[str, ParamGroup] = {}
        for entry in update["groups"]:
            group = FROZEN
            if name := entry["rule"]:
                rule = Recorded(name, entry["state"]) if update["file"] else BUILT_IN[name.lower()]
                group = ParamGroup((), rule, entry["lr_scale"], entry["weight_decay"])
            by_name |= dict.fromkeys(entry["tensors"], group)
        return Groups(by_name, update["file"], update["sha256"])


def _described(rule: Rule | None) -> str:
    return f"updated by {rule.name} ({', '.join(rule.state) or 'no state'})" if rule else "frozen"
