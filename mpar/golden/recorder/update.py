"""The recorder's stand-ins for the loss scaler and the clip, and its hooks around an optimizer's step."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch

from mpar.golden.recorder.backward import MOST_WASTED, note_clearing
from mpar.golden.recorder.log import Function, Log, arguments_of
from mpar.golden.recorder.weights import weights_of
from mpar.golden.recorder.writer import end, place
from mpar.golden.recording.store import Json

_numbers = count()  # for the optimizers


def unseen(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    with log.tape.paused():
        return function(*args, **kwargs)


def scale(log: Log, function: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
    log.go_on()
    log.step.loss_scale = scaler.get_scale()
    return function(scaler, *args, **kwargs)


def unscale(log: Log, function: Function, scaler: Any, /, optimizer: Any) -> Any:
    log.unscaled.update(weights_of(optimizer))
    return unseen(log, function, scaler, optimizer)


def update_scale(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    if log.step.backwards and not log.step.optimizers:  # it has overflowed
        log.begin_step()
        log.tape.clear()
        log.skipped += 1
        if log.skipped == MOST_WASTED:
            end(f"the loss scaler has skipped {MOST_WASTED} steps, so the gradients are not finite at any scale")
    return function(*args, **kwargs)


def clip(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    step, given = log.step, arguments_of(function, args, kwargs)
    weights = given["parameters"]
    weights = given["parameters"] = [weights] if isinstance(weights, torch.Tensor) else list(weights)
    limit = float(given["max_norm" if "max_norm" in given else "clip_value"])
    is_idle = not step.backwards or all(weight.grad is None or weight in log.updated for weight in weights)
    step.has_idle_clip |= is_idle and limit < torch.inf
    if is_idle or limit == torch.inf:  # or it only takes the norm
        return unseen(log, function, **given)

    def gradient_of(weight: torch.Tensor) -> torch.Tensor | None:
        return _unscaled(weight.grad, 1.0 if weight in log.unscaled else step.loss_scale)

    _keep_gradients(log, weights, gradient_of)
    result = unseen(log, function, **given)
    log.keep("clipped", weights, gradient_of)
    norm = given.get("total_norm", result)
    clip = {
        "limit": limit,
        "norm_type": float(given.get("norm_type", 2)) if "max_norm" in given else None,
        "names": list(map(log.weights.name, weights)),
        "passes": len(step.trained_passes),
        "scale": 1.0 if log.unscaled.issuperset(weights) else step.loss_scale,
        "norm": float(norm) if type(norm) is torch.Tensor else None,
    }
    step.clips.append(clip)
    return result


def _keep_gradients(log: Log, weights: Sequence[torch.Tensor], gradient_of: Function) -> None:
    """The first that are seen after a backward, which no clip has touched. `weights` may be of no module."""
    new = [weight for weight in weights if weight not in log.weights.names]
    log.keep("before", new)
    log.tape.note_edits(log.weights.gradients())
    unseen = [weight for weight in weights if f"grad/{log.weights.name(weight)}" not in log.step.tensors]
    tensors, earlier = log.step.tensors, dict(log.step.tensors)
    log.keep("grad", unseen if log.has_gradients else list(log.weights.names), gradient_of)
    # A clip that no later backward has reached still stands, as for one of two models.
    for clip in () if log.has_gradients else log.step.clips:
        left = {f"grad/{name}": earlier[key] for name in clip["names"] if (key := f"clipped/{name}") in earlier}
        if all(key in tensors and tensors[key][0]["file"] == entries[0]["file"] for key, entries in left.items()):
            tensors |= {key: earlier[key] for key in left}
            clip["passes"] = len(log.step.trained_passes)
    log.has_gradients = True


def add_group(log: Log, function: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    function(optimizer, *args, **kwargs)
    log.optimizers.setdefault(optimizer, next(_numbers))
    log.follow()


def before_update(log: Log, optimizer: Any, args: tuple[Any, ...], kwargs: Json) -> Any:
    """A closure makes the gradients inside the optimizer's step."""
    log.updating.append(None)
    closure = kwargs.get("closure") or next(iter(args[1:]), None)
    if not callable(closure):
        return _note_update(log, optimizer)

    def closure_then_note() -> Any:
        result = closure()
        if not log.updating[-1]:
            _note_update(log, optimizer)
        return result

    return args[:1], kwargs | {"closure": closure_then_note}


def _note_update(log: Log, optimizer: Any) -> None:
    step, name = log.step, log.weights.name
    if bool(getattr(optimizer, "found_inf", False)) or not (step.passes or step.backwards):
        return  # a fused one is about to skip it, or there has been nothing to learn from
    weights, scale = weights_of(optimizer), getattr(optimizer, "grad_scale", None)

    number = log.optimizers.setdefault(optimizer, next(_numbers))  # one that was unpickled is new here
    if log.updated.issuperset(weights) and all(each["number"] != number for each in step.optimizers):
        return  # an outer optimizer, as DiLoCo has. What it does shows as an edit before the next step.

    def gradient_of(weight: torch.Tensor) -> torch.Tensor | None:
        return _unscaled(weight.grad, 1.0 if scale is None else float(scale))  # a fused one unscales them itself

    note_clearing(log, is_last=True)
    _keep_gradients(log, weights, gradient_of)
    log.keep("used", weights, gradient_of)
    log.keep("old", weights)
    state = _keep_state(log, "before_", optimizer)
    step.tape = step.tape or log.tape.saved(log.writer, name)
    log.updating[-1] = {
        "number": number,
        "classes": [f"{kind.__module__}.{kind.__qualname__}" for kind in type(optimizer).__mro__],
        "groups": [_plain(group) | {"names": list(map(name, group["params"]))} for group in optimizer.param_groups],
        "counts": {name(weight): _plain(optimizer.state.get(weight, {})).get("step", 0) for weight in weights},
    }
    # One process's tape of its update can judge a parallel run's, whatever the rule.
    log.tape.is_on = place()[1] == 1 and type(optimizer).__name__ not in ("AdamW", "Adam", "SGD")
    inputs = {f"used/{name(weight)}": weight.grad for weight in weights if weight.grad is not None}
    log.tape.clear(weights)
    log.tape.begin_with(state | inputs | {f"old/{name(weight)}": weight for weight in weights})


def after_update(log: Log, optimizer: Any, *_: Any) -> None:
    entry, step, weights = log.updating.pop(), log.step, weights_of(optimizer)
    if not entry:
        return
    if log.tape.is_on:
        with log.tape.paused():
            for weight in weights:
                log.tape.end_with("result", weight, key=f"param/{log.weights.name(weight)}")
        entry["tape"] = log.tape.saved(log.writer, log.weights.name)
    # An optimizer within another, as in ZeroRedundancyOptimizer, takes the outer one's place.
    if not entry.pop("has_inner", False):
        step.optimizers.append(entry)
    else:
        weights = [weight for weight in weights if weight not in log.updated]
    for outer in filter(None, log.updating):
        outer["has_inner"] = True
    _keep_state(log, "", optimizer)
    log.keep("param", weights)
    log.updated.update(weights)
    if log.updating:
        return
    log.tape.clear()
    log.follow()
    log.forward = None
    log.write()  # now, since a script may end in any way
    waiting = (weight for weight in weights_of(*log.optimizers) if weight.grad is not None)
    if log.is_last_step and log.updated.issuperset(waiting):
        log.finish()


def _keep_state(log: Log, prefix: str, optimizer: Any) -> dict[str, torch.Tensor]:
    kept = {}
    for weight in weights_of(optimizer):
        for kind, value in optimizer.state.get(weight, {}).items():
            if isinstance(value, torch.Tensor) and value.shape == weight.shape and kind != "step":
                key = f"{prefix}{kind}/{log.weights.name(weight)}"
                kept[key], log.step.tensors[key] = value, [log.put(value)]
    return kept


def _unscaled(gradient: torch.Tensor | None, scale: float) -> torch.Tensor | None:
    return gradient if gradient is None or scale == 1 else gradient / scale


def _plain(settings: Json) -> Json:
    """Those that JSON can hold."""

    def plain(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        if type(value) is torch.Tensor and value.numel() == 1:
            return value.item()
        return value if isinstance(value, int | float | str | None) else "?"

    return {str(key): plain(value) for key, value in settings.items() if key not in ("params", "param_names")}
