"""Standing between a script and PyTorch's modules, losses, backward, clip, optimizers and ranks."""

from functools import partial
from typing import Any

import torch
from torch.distributed.algorithms.join import Join
from torch.multiprocessing.spawn import ProcessContext, ProcessExitedException
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import _disable_current_modes

from mpar.errors import UsageError
from mpar.golden.recorder import backward, forward, update
from mpar.golden.recorder.log import Function, Log
from mpar.golden.recorder.writer import end
from mpar.watch.pytorch.patching import intercept, version_refusal


def install(log: Log) -> None:
    def is_off() -> bool:
        return any(log.updating) or torch._C._are_functorch_transforms_active()

    if refusal := version_refusal():
        end(refusal)
    clips, scaler = [torch.nn.utils, torch.nn.utils.clip_grad], [torch.amp.GradScaler]
    for owners, name, handler in (
        ([torch.nn.Module], "__call__", forward.call_module),
        ([functional], "cross_entropy", forward.cross_entropy),
        ([functional], "nll_loss", forward.cross_entropy),
        ([torch.autograd], "backward", backward.backward),
        ([torch.autograd], "grad", backward.grad),
        ([torch.optim.Optimizer], "add_param_group", update.add_group),
        (clips, "clip_grad_norm_", update.clip),
        (clips[:1], "clip_grads_with_norm_", update.clip),
        (clips, "clip_grad_value_", update.clip),
        (scaler, "scale", update.scale),
        (scaler, "unscale_", update.unscale),
        (scaler, "update", update.update_scale),
        ([torch.distributed.Work], "wait", update.unseen),  # gloo copies a result into place there
        ([torch.jit], "trace", _trace),
        ([DistributedDataParallel], "__init__", _wrap_in_ddp),
        ([DistributedDataParallel], "register_comm_hook", _hook_ddp),
        ([Join], "__enter__", _enter_join),
        ([Join], "__exit__", _leave_join),
        ([ProcessContext], "join", _wait_for_spawned),
    ):
        intercept(owners, name, partial(handler, log), is_off)
    register_optimizer_step_pre_hook(partial(update.before_update, log))
    register_optimizer_step_post_hook(partial(update.after_update, log))
    log.tape.__enter__()  # type: ignore[no-untyped-call]


def _trace(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    """TorchScript's tracer cannot work beside the tape, and its passes are no part of a step."""
    log.depth += 1
    try:
        with _disable_current_modes():
            return function(*args, **kwargs)
    finally:
        log.depth -= 1


def _wrap_in_ddp(log: Log, function: Function, *args: Any, **kwargs: Any) -> None:
    log.has_ddp = True
    function(*args, **kwargs)


def _hook_ddp(log: Log, function: Function, ddp: Any, state: Any, hook: Any) -> None:
    """PyTorch's own, beyond those that only average or cast, are meant to give something else than the mean."""
    home = getattr(hook, "__module__", "")
    if home.startswith("torch.") and not home.endswith("default_hooks"):
        log.tape.standing_excuse = f"DDP's {hook.__name__} need not give their mean"
    function(ddp, state, hook)


def _enter_join(log: Log, function: Function, join: Any) -> Any:
    log.join = join
    return function(join)


def _leave_join(log: Log, function: Function, join: Any, error: Any, *more: Any) -> None:
    """The ranks may have taken unequal numbers of steps, so their later ones could not be matched."""
    log.join = None
    function(join, error, *more)
    if not error:
        log.finish()


def _wait_for_spawned(log: Log, function: Function, *args: Any, **kwargs: Any) -> Any:
    """A script whose ranks have been stopped must not go on as if they had trained."""
    try:
        has_ended = function(*args, **kwargs)
    except ProcessExitedException as ending:
        if ending.exit_code == UsageError.status:  # it has said why
            end("")
        raise
    if has_ended and (log.writer.folder / "rank-0.json").exists():
        end("", status=0)
    return has_ended
