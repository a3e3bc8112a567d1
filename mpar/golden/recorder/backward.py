"""The recorder's stand-ins for `backward` and `torch.autograd.grad`, and its watch on gradients that are cleared."""

from itertools import zip_longest
from typing import Any

import torch

from mpar.golden.recorder.graph import gradient_mark
from mpar.golden.recorder.log import Function, Log, arguments_of
from mpar.golden.recorder.operators import local
from mpar.golden.recorder.writer import end
from mpar.watch.pytorch.patching import tensors_in

# It gives up on a script after so many backwards with no update.
MOST_WITH_NO_OPTIMIZER, MOST_IN_A_STEP = 8, 1024
MOST_WASTED = 64  # in a step, whose gradients were cleared; or steps that the loss scaler has skipped


def backward(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    if log.tape.is_in_backward:  # of a part that is being recomputed
        return function(*args, **kwargs)
    given = arguments_of(function, args, kwargs)
    if any(loss.is_meta for _, loss in tensors_in(next(iter(given.values())))):  # it only counts FLOPs or memory
        return _as_backward(log, function, *args, **kwargs)
    log.go_on()
    note_clearing(log)
    _check_progress(log)
    step = log.step
    if not step.backwards and not log.tape.excuse:  # after torch.autograd.grad, some may be this step's own
        log.keep("carried", log.weights.of_modules(), lambda weight: weight.grad)
    step.backwards += 1
    log.has_gradients = False
    _note_losses(log, *list(given.values())[:2])
    if given["inputs"] is not None:
        log.tape.excuse = "its backward is given only some of the weights"
    log.is_learning = True
    result = _as_backward(log, function, *args, **kwargs)
    log.is_learning = False
    while log.tape.graph.strangers:  # such as the weights of layers in a plain list
        if (weight := log.tape.graph.strangers.pop()).grad is not None:
            log.weights.name(weight)
    log.tape.graph.mark(log.weights.gradients(), gradient_mark(1.0))
    log.with_gradients, log.tape.has_read_gradients = _with_gradients(log), False
    return result


def _note_losses(log: Log, losses: Any, gradients: Any) -> None:
    losses, gradients = (each if type(each) in (list, tuple) else [each] for each in (losses, gradients))
    for loss, gradient in zip_longest(losses, gradients):
        if isinstance(loss, torch.Tensor):
            with log.tape.paused():
                values = local(loss).detach()
                log.step.loss += float(values) if values.numel() == 1 else 0.0
                norm = float(torch.linalg.vector_norm(values, dtype=torch.promote_types(values.dtype, torch.float32)))
                log.tape.end_with("loss", loss, gradient=gradient, norm=norm, cleared=[])
        elif gradient is None or gradient.numel() == 1:  # with more, it is a stage's, and carries on another
            log.tape.excuse = "its backward starts from an edge of the graph, and not from a tensor"


def _as_backward(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    was_in_backward, log.tape.is_in_backward = log.tape.is_in_backward, True
    log.depth += 1  # a module that is called in here is being recomputed
    try:
        return function(*args, **kwargs)
    finally:
        log.depth -= 1
        log.tape.is_in_backward = was_in_backward


def grad(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    """With `create_graph` it is one more part of the forward pass, as in a penalty on the gradient."""
    if arguments_of(function, args, kwargs)["create_graph"]:
        return function(*args, **kwargs)
    if not log.tape.is_in_backward:
        log.tape.excuse = "it takes some gradients with torch.autograd.grad"
    return _as_backward(log, function, *args, **kwargs)


def _check_progress(log: Log) -> None:
    if log.step.backwards == MOST_WITH_NO_OPTIMIZER and not log.optimizers:
        end("the script has no torch.optim.Optimizer, so its steps cannot be told apart; update the weights in one")
    if log.step.backwards == MOST_IN_A_STEP or log.clearings == MOST_WASTED:
        end(f"the script has called backward {log.step.backwards} times, and no optimizer's step")


def _with_gradients(log: Log) -> set[torch.Tensor]:
    """That are not all zero, on this rank."""
    with log.tape.paused():
        gradients = {weight: weight.grad for weight in log.weights.names}
        return {weight for weight, grad in gradients.items() if grad is not None and local(grad).to_dense().any()}


def note_clearing(log: Log, is_last: bool = False) -> None:
    """Have gradients gone since the latest backward, with no update?"""
    left = _with_gradients(log) if log.with_gradients else set()
    cleared, log.with_gradients = log.with_gradients - left, set()
    log.keep("carried", cleared, lambda weight: None)
    if cleared and log.tape.has_read_gradients:  # it may be adding them up somewhere else
        log.tape.excuse = "the script's own code takes its gradients and clears them"
    elif cleared and left and is_last:
        log.tape.excuse = "the script's own code clears some of its gradients before the update"
    elif cleared:
        log.clearings += 1
        for node in log.tape.ends:
            node.arguments.get("cleared", []).extend(cleared)
        for each in log.step.passes if not left else ():
            each.is_cleared = each.has_backward
