"""The recorder's stand-ins for the call of a module, and for a cross-entropy."""

from functools import partial
from typing import Any

import torch

from mpar.golden.recorder.log import Function, Log, Pass, arguments_of
from mpar.golden.recorder.operators import is_in_function, is_plain, local
from mpar.golden.recorder.writer import end
from mpar.watch.pytorch.patching import tensors_in


def call_module(log: Log, call: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if log.depth:
        log.weights.note_use(module)
        return call(module, *args, **kwargs)
    forward = _begin_pass(log, module, args, kwargs) if _meet(log, module) else None
    log.weights.note_use(module)
    log.tape.is_in_module, log.tape.is_evaluating = True, not (torch.is_grad_enabled() or is_in_function())
    log.depth += 1
    try:
        output = call(module, *args, **kwargs)
    finally:
        log.depth -= 1
        log.tape.is_in_module = log.tape.is_evaluating = False
    if forward:
        _end_pass(log, forward, output)
    return output


def _meet(log: Log, module: torch.nn.Module) -> bool:
    """Is it trained, in this call?"""
    weights = [weight for weight in module.parameters() if not weight.is_meta]
    is_trained = torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)
    if not log.weights.knows(module):
        if not is_trained:  # a teacher's weights are constants, even if they were copied from the student's
            log.tape.graph.mark((weight for weight in weights if type(weight) is torch.nn.Parameter), None)
        elif any(map(torch.nn.parameter.is_lazy, weights)):
            end("the model has lazy weights; call it once under torch.no_grad() before it trains")
        else:
            log.weights.meet(module)
    if log.weights.names or log.optimizers:
        log.follow()
    return is_trained


def _begin_pass(log: Log, module: torch.nn.Module, args: Any, kwargs: Any) -> Pass:
    log.go_on()
    if log.forward:
        log.forward.has_loss = log.tape.has_reduced
    given = dict(tensors_in({**dict(enumerate(args)), **kwargs}))
    inputs = {path: log.put(each) for path, each in given.items() if is_plain(local(each)) and not each.requires_grad}
    numbers = {key: value for key, value in kwargs.items() if isinstance(value, int | float)}
    leaves = (each for each in given.values() if each.is_leaf and not isinstance(each, torch.nn.Parameter))
    is_probe = not module.training or any(each.requires_grad for each in leaves)
    log.forward = Pass(inputs, numbers, id(module), "probe" if is_probe else "training")
    log.step.passes.append(log.forward)
    log.tape.dtype = "float32"
    log.tape.has_drawn = log.tape.has_reduced = False
    return log.forward


def _end_pass(log: Log, forward: Pass, output: Any) -> None:
    def arrived(path: str, _: torch.Tensor) -> None:
        if _is_learnt_from(log, forward):
            forward.has_backward, forward.backward = True, log.step.backwards
            forward.used_outputs.append(path)

    forward.dtype, forward.is_random = log.tape.dtype, log.tape.has_drawn
    outputs = [(path, tensor) for path, tensor in tensors_in(output) if tensor.requires_grad]
    forward.has_backward = not outputs  # if they are hidden in some object, there is no telling
    for path, tensor in outputs:
        tensor.register_hook(partial(arrived, path))  # type: ignore[no-untyped-call]


def _is_learnt_from(log: Log, forward: Pass) -> bool:
    """A gradient has reached it. It belongs to the step of that backward, as a GAN's generator's pass does."""
    if not log.is_learning:
        forward.role = "differentiated"
    elif forward not in log.step.passes:
        forward.losses, forward.is_cleared = [], False
        log.step.passes.append(forward)
    return log.is_learning


def cross_entropy(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    """A hook measures what it counts for, however the script goes on to weigh it."""
    losses, forward = function(*args, **kwargs), log.forward
    if not forward or not losses.requires_grad or log.tape.is_in_backward or losses.is_meta:
        return losses
    given = arguments_of(function, args, kwargs)
    scores, targets = given["input"], given["target"]
    entry = {"targets": log.put(targets), "ignore_index": given["ignore_index"], "reduction": given["reduction"]}
    entry |= {"smoothing": given.get("label_smoothing", 0.0), "has_class_weights": given["weight"] is not None}
    if type(scores) is torch.Tensor and not targets.is_floating_point() and scores.ndim > 1:
        with torch.no_grad(), log.tape.paused():
            picked = scores.gather(1, targets.long().clamp(0, scores.shape[1] - 1).unsqueeze(1)).squeeze(1)
            rows = max(1, 2**24 * len(scores) // max(scores.numel(), 1))  # that are widened at a time
            totals = torch.cat([part.float().logsumexp(dim=1) for part in torch.split(scores, rows)])
            entry["token_losses"] = log.put(totals - picked)

    def arrived(gradient: torch.Tensor | None) -> None:
        if gradient is not None and _is_learnt_from(log, forward):
            forward.losses.append(entry | {"gradient": log.put(gradient)})

    losses.register_hook(arrived)
    return losses
