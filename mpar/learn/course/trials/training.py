"""The optimizer, the pipeline and whole steps."""

from collections import defaultdict
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mpar.learn.course.bench import Bench, pass_results

LEARNING_RATE = 2e-4  # for whole steps. Adam magnifies the rounding of a gradient near zero, so it is small.


def build(bench: Bench, grid: Any) -> tuple[Any, Any]:
    stage = bench.course.model.Stage(grid)
    return stage, bench.course.zero.ZeroAdamW(grid, stage.parameters)


def see_state(bench: Bench, optimizer: Any, stretches: str = "exp_avg exp_avg_sq own_data") -> None:
    """By parameter, since an answer may lay its buffers out in its own way."""
    places = sorted(optimizer.places.items(), key=lambda item: item[0].name)
    for name in stretches.split():
        whole = np.concatenate(optimizer.dp.allgather(getattr(optimizer, name)))
        for parameter, place in places:
            bench.see(f"the replicas' {name} for {parameter.name}", whole[place])
    for parameter, _ in places:
        bench.see(f"this replica's data of {parameter.name}", parameter.data)
        bench.see(f"this replica's grad of {parameter.name}", parameter.grad)
    bench.see("the count of updates", optimizer.updates)


def updates(bench: Bench, *scales: float) -> None:
    parameters, before = bench.course.model.Stage(bench.grid).parameters[:6], bench.held()  # a few are enough
    optimizer = bench.call(bench.course.zero, "ZeroAdamW", bench.grid, parameters)
    starts = [optimizer.places[parameter].start for parameter in parameters]
    if any(other != starts for other in bench.grid.tp.allgather(starts)):
        bench.find("numbers", "a parameter starts at different places on different tp ranks")
    if np.delete(optimizer.data, np.r_[tuple(optimizer.places.values())]).any():
        bench.find("numbers", "the padding of self.data is not zero")
    if not optimizer.xp.shares_memory(optimizer.own_data, optimizer.data[optimizer.owned]):
        bench.find("memory", "self.own_data is not a view of self.data[self.owned]")
    if not scales:
        optimizer.counts_in_norm = optimizer.counts_in_norm.astype(np.float32)  # it may be of bool
        see_state(bench, optimizer, "counts_in_norm")

    for number, scale in enumerate(scales, start=1):
        for parameter in parameters:
            parameter.grad += scale * bench.own.integers(-8, 9, parameter.grad.shape)  # their sums are exact
        bench.call(optimizer, "reduce")
        optimizer.own_grad = optimizer.own_grad.copy()  # as another answer's `reduce` may do
        norm = bench.call(optimizer, "grad_norm")
        if getattr(norm, "dtype", None) == "float64":
            bench.find("numbers", "the norm is NumPy's float64, which spreads to the moments. Return float(norm)")
        see_state(bench, optimizer, "own_grad")
        bench.see("the gradient's norm", norm)
        if number == 3:
            optimizer.updates = 50
        bench.call(optimizer, "update", 0.1 / number, float(norm))
    see_state(bench, optimizer)
    bench.hold("what the weights and the optimizer keep", bench.held() - before)


def overflow(bench: Bench, value: str) -> None:
    _, optimizer = build(bench, bench.grid)
    optimizer.grad += 1
    if bench.grid.dp.rank == bench.grid.dp.size - 1:  # so one replica has it, and another owns it
        optimizer.grad[0] = float(value)
    optimizer.reduce()
    bench.see("self.grad", optimizer.grad)
    bench.see("the count of numbers in self.own_grad that are not finite", (~np.isfinite(optimizer.own_grad)).sum())
    bench.see("the count of finite norms", np.isfinite([optimizer.grad_norm()]).sum())


class Clock:
    """Stands in for a stage. A forward takes 1 and a backward 2, and each message holds the time of its sending."""

    def __init__(self, bench: Bench, count: int) -> None:
        model, pp = bench.course.model, bench.grid.pp
        self.is_first, self.is_last = pp.rank == 0, pp.rank == pp.size - 1
        self.shape = (512, model.HIDDEN)  # too large for MPI to buffer
        self.batches = [model.MicroBatch(*np.zeros((2, 512), int), 1)] * count
        self.bench = bench
        self.now, self.order = 0.0, ""
        self.memory: list[int] = []  # at each forward
        self.alive: Any = defaultdict(WeakValueDictionary)  # by their name, the arrays that it has taken or given

    def follow(self, name: str, array: Any) -> None:
        if array is not None:
            self.alive[name][id(array)] = array
        with self.bench.watchdog.lock:  # as in `held`
            count = len(self.alive[name])
        if count > 2:
            self.bench.find("memory", f"it keeps {count - 1} earlier {name}s, where the latest would do")

    def work(self, letter: str, duration: int, message: Any) -> Any:
        self.now = max(self.now, 0 if message is None else float(message.max())) + duration
        self.order += letter
        return np.full(self.shape, self.now, np.float32)

    def forward(self, x: Any, batch: Any) -> Any:
        self.memory.append(self.bench.held())
        y = self.work("F", 1, x)
        self.follow("x", x)
        self.follow("y", y)
        return float(self.order.count("F")) if self.is_last else y  # any loss will do

    def backward(self, dy: Any) -> Any:
        dx = self.work("B", 2, dy)
        self.follow("dy", dy)
        self.follow("dx", dx)
        return None if self.is_first else dx


def schedule(bench: Bench, count: int) -> None:
    clock, pp = Clock(bench, count), bench.grid.pp
    loss = bench.call(bench.course.pipeline, "one_forward_one_backward", bench.grid, clock, clock.batches)
    most = min(pp.size - pp.rank, count)
    if clock.order != "F" * most + "BF" * (count - most) + "B" * most:
        bench.find("memory", f"stage {pp.rank} runs {clock.order}, where 1F1B runs {most} F and then B and F in turn")
    bench.see("the loss that it returns", loss)
    steady = clock.memory[most + 1 :] or [0]
    bench.hold("the growth in memory after the pipeline has filled", steady[-1] - steady[0])


def ends(bench: Bench) -> None:
    link, pp = bench.course.pipeline.Link(bench.grid, (1,)), bench.grid.pp
    for name, end in (("send_backward_recv_forward", 0), ("send_forward_recv_backward", pp.size - 1)):
        if pp.rank == end and bench.call(link, name, np.zeros(1, np.float32)) is not None:
            bench.find("numbers", f"{name} does not return None")


def step(bench: Bench, grid: Any, stage: Any, optimizer: Any, samples: int = 6, is_even: bool = False) -> None:
    main = bench.course.__main__
    tokens, targets = (x[:samples] for x in main.made_up_batch(optimizer.updates))
    targets[:3] = bench.course.layers.IGNORE
    arguments = (grid, stage, optimizer, tokens, tokens if is_even else targets, LEARNING_RATE)
    loss, norm = bench.call(main, "train_step", *arguments)
    bench.see("the loss", loss)
    bench.see("the gradient's norm", norm)


def steps(bench: Bench, *settings: Any) -> None:
    stage, optimizer = build(bench, bench.grid)
    stage.forward = lru_cache(0)(stage.forward)  # a cache with no room only counts the calls
    for _ in range(2):
        step(bench, bench.grid, stage, optimizer, *settings)
    bench.see("the number of micro-batches in two steps", stage.forward.cache_info().misses)
    see_state(bench, optimizer)


def sharded_steps(bench: Bench) -> None:
    stage = bench.course.model.Stage(bench.grid)
    optimizer = bench.course.zero3.shard(bench.grid, stage)

    def see_parameters(_: Any) -> None:
        kept = sum(getattr(value, "nbytes", 0) for each in stage.parameters for value in vars(each).values())
        bench.hold("what the parameters keep after a pass", kept)

    pass_results(stage, "forward", see_parameters)
    pass_results(stage, "backward", see_parameters)
    for _ in range(2):
        step(bench, bench.grid, stage, optimizer)
