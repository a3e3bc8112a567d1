"""Random schedules, and a judge of schedules that shares no code with the checker."""

from mpar.job.options import Options
from mpar.job.pipeline import fit_schedule
from mpar.pipeline.work import Compute


def built_in(name, stages, micros, chunks=None):
    return fit_schedule(Options(schedule=name, virtual_pp_degree=chunks), None, stages, micros)


def needs(chunks, micros, is_split):
    """For each op, those that must come before it."""
    found = {}
    for micro in range(micros):
        backward = [Compute(chunk, "I" if is_split(chunk, micro) else "B", micro) for chunk in range(chunks)]
        for chunk in range(chunks):
            forward = Compute(chunk, "F", micro)
            found[forward] = [Compute(chunk - 1, "F", micro)] if chunk else []
            found[backward[chunk]] = [forward, *backward[chunk + 1 : chunk + 2]]
            if backward[chunk].kind == "I":
                found[Compute(chunk, "W", micro)] = [backward[chunk]]
    return found


def random_orders(rng, stages, chunks, micros):
    placement = [*range(stages), *(rng.randrange(stages) for _ in range(chunks - stages))]
    rng.shuffle(placement)
    waiting = needs(chunks, micros, lambda *_: rng.random() < 0.6)
    orders = [[] for _ in range(stages)]
    while waiting:
        work = rng.choice([work for work, before in waiting.items() if not waiting.keys() & before])
        orders[placement[work.chunk]].append(work)
        del waiting[work]
    return orders


def is_valid(orders, micros):
    everything = [work for order in orders for work in order]
    homes = {(work.chunk, stage) for stage, order in enumerate(orders) for work in order}
    chunks = 1 + max(work.chunk for work in everything)
    waiting = needs(chunks, micros, lambda chunk, micro: Compute(chunk, "I", micro) in everything)
    if not all(orders) or len(homes) != chunks or sorted(everything) != sorted(waiting):
        return False
    queues = [list(order) for order in orders]
    while able := [queue for queue in queues if queue and not waiting.keys() & waiting[queue[0]]]:
        del waiting[able[0].pop(0)]
    return not waiting


def mutated(rng, orders):
    orders = [list(order) for order in orders]
    order, other = rng.choice(orders), rng.choice(orders)
    index = rng.randrange(len(order))
    work = order.pop(index)
    change = rng.choice(["drop", "repeat", "move", "move", "nudge", "nudge", "other rank", "kind", "micro", "chunk"])
    if change == "repeat":
        order.insert(index, work)
    if change in ("repeat", "move"):
        order.insert(rng.randint(0, len(order)), work)
    elif change == "nudge":
        order.insert(max(index + rng.choice((-2, -1, 1, 2)), 0), work)
    elif change == "other rank":
        other.insert(rng.randint(0, len(other)), work)
    elif change != "drop":
        order.insert(index, work._replace(**{change: rng.choice("FIWB") if change == "kind" else rng.randrange(5)}))
    return orders


def write_csv(path, orders):
    path.write_text("".join(",".join(map(str, order)) + "\n" for order in orders))
    return path
