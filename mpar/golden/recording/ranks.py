"""Which of the ranks' weights are copies of one another, and which only share a name.

A DTensor says so itself. Hand-written parallelism does not: two stages may each have a `0.weight`, and each
tensor-parallel rank has its own `up.weight`. Those get names of their own here, such as `up.weight@1`.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import TypeVar

import numpy as np

from mpar.golden.keys import kind_of
from mpar.golden.recording.store import Json, Store
from mpar.golden.tolerance import distance

Item = TypeVar("Item", bound=Hashable)
UNLIKE = 0.05  # the relative distance of two gradients that rounding cannot have made of one


def joined(groups: Iterable[Collection[Item]]) -> list[set[Item]]:
    """Those that overlap become one."""
    found: list[set[Item]] = []
    for group in groups:
        apart = [each for each in found if each.isdisjoint(group)]
        found = [*apart, set(group).union(*(each for each in found if not each.isdisjoint(group)))]
    return found


def teams(documents: Sequence[Json], *kinds: str) -> dict[int, list[int]]:
    """For each rank, those that its forward pass reaches by messages of these kinds, however indirectly."""
    links = [[rank, *each["peers"].get(kind, ())] for rank, each in enumerate(documents) for kind in kinds]
    return {rank: sorted(team) for team in joined(links) for rank in team}


def samples_of(record: Json) -> str:
    """The same only for ranks that were given the very same inputs in a step."""
    return str([each["inputs"] for each in record["passes"]])


def islands(documents: Sequence[Json], store: Store, step: int) -> list[set[int]]:
    """Groups of ranks that take a step apart: they share no message of the forward pass, no gradient and no update."""
    by_update, by_gradient = defaultdict(set), defaultdict(set)
    for rank, document in enumerate(documents):
        by_update[str(_files(document, step, "param"))].add(rank)
        for file in _files(document, step, "grad"):
            by_gradient[file].add(rank)
    groups = joined([*by_update.values(), *teams(documents, "weights", "activations", "stages").values()])
    for file, ranks in by_gradient.items() if len(groups) > 1 else ():
        if len(ranks) > 1 and np.count_nonzero(store.get({"file": file})) > 1:  # zeros or one number agree by chance
            groups = joined([*groups, ranks])
    return groups


def _files(document: Json, step: int, kind: str) -> list[str]:
    return sorted(each[0]["file"] for key, each in document["steps"][step]["tensors"].items() if kind_of(key) == kind)


def start_alike(documents: Sequence[Json], groups: Iterable[set[int]], step: int) -> bool:
    """Do these groups of ranks begin the step with the same weights?"""
    starts = (sorted(_files(documents[rank], step, "before") for rank in group) for group in groups)
    return len(set(map(str, starts))) == 1


def name_the_weights(
    documents: Sequence[Json], store: Store, island_of: Sequence[int]
) -> tuple[list[dict[str, str]], list[str]]:
    """For each rank, its weights' names in the whole job. Also those that are shards by their gradients alone.

    Each island has weights of its own.
    """
    team_of, stages = teams(documents, "weights", "activations"), teams(documents, "stages")
    firsts = [each["steps"][0] for each in documents]

    def entry(rank: int, key: str, step: int = 0) -> Json:
        return dict(documents[rank]["steps"][step]["tensors"].get(key, [{}])[0])

    def by_values(rank: int, name: str) -> int:
        """Its number among the different values that its team starts with."""
        files = {other: entry(other, f"before/{name}").get("file") for other in team_of[rank]}
        is_dtensor = entry(rank, f"before/{name}").get("cuts")
        return 0 if is_dtensor else list(dict.fromkeys(files.values())).index(files[rank])

    def by_gradients(rank: int, name: str) -> int:
        """Shards that start as zeros, or from one seed, look like copies. With the same samples, copies would agree."""
        start, alike = entry(rank, f"before/{name}"), samples_of(firsts[rank])
        others = [other for other in team_of[rank] if samples_of(firsts[other]) == alike]
        grads = [entry(other, f"grad/{name}", step=-1) for other in others]
        if start.get("cuts") or not all(grads) or len({each["file"] for each in grads}) == 1:
            return 0
        if any(entry(other, f"before/{name}") != start for other in others):
            return 0
        first, second = map(store.get, grads[:2])
        return others.index(rank) if distance(first, second) > UNLIKE * distance(first) else 0

    def place_of(rank: int, name: str) -> tuple[int, ...]:
        return stages[rank].index(rank), by_values(rank, name), by_gradients(rank, name), island_of[rank]

    places = [{name: place_of(rank, name) for name in each["weights"]} for rank, each in enumerate(documents)]
    shards: dict[str, list[tuple[int, ...]]] = defaultdict(list)
    for own in places:
        for name, place in own.items():
            shards[name] += [place] * (place not in shards[name])
    names = [
        {name: f"{name}@{shards[name].index(place)}" if len(shards[name]) > 1 else name for name, place in own.items()}
        for own in places
    ]

    # A table that two stages share has the same values and gradients on both, whatever they call it.
    seen: dict[str, tuple[int, str]] = {}
    for rank, renamed in enumerate(names):
        for name, whole in renamed.items():
            start, grad = entry(rank, f"before/{name}"), entry(rank, f"grad/{name}")
            if len(grad.get("shape", ())) == 2:
                stage, other = seen.setdefault(f"{start} {grad}", (places[rank][name][0], whole))
                renamed[name] = whole if stage == places[rank][name][0] else other
    return names, [name for name, found in shards.items() if any(place[2] for place in found)]


def rename(document: Json, names: dict[str, str]) -> None:
    in_order = sorted(document["weights"].items(), key=lambda item: item[1].get("place", 0))
    document["weights"] = {names[name]: about for name, about in in_order}
    for step in document["steps"]:
        keys = (key.partition("/") for key in step["tensors"])
        renamed = [f"{kind}/{names[name]}" for kind, _, name in keys]
        step["tensors"] = dict(zip(renamed, step["tensors"].values(), strict=True))
        step["frozen"] = [names[name] for name in step["frozen"]]
        for optimizer in step["optimizers"]:
            optimizer["counts"] = {names[name]: count for name, count in optimizer["counts"].items()}
        for each in (*step["clips"], *(group for optimizer in step["optimizers"] for group in optimizer["groups"])):
            each["names"] = [names[name] for name in each["names"]]
