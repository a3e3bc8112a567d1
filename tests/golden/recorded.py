"""Running `golden record` on the scripts here. Each rank is a fork of one server, which has imported PyTorch."""

import multiprocessing
import os
import socket
import sys
from pathlib import Path

import pytest
import torch

from mpar.golden.__main__ import main
from mpar.golden.recording.compare import compare_recording
from mpar.models.loading import find_model
from mpar.terminal import run_command
from tests.support.launch import LOOPBACK

SCRIPTS = Path(__file__).parent / "scripts"
CONFIG = SCRIPTS / "gpt.json"
PRELOADED = ["torch._dynamo", "torch.distributed.fsdp", "torch.distributed.pipelining", "torch.distributed.optim"]
PRELOADED += ["transformers.models.llama.modeling_llama", "mpar.golden.recorder.recorder", __name__]
SECONDS = 240


def _rank(words, environment, log, memory):
    os.environ.update(environment)
    os.chdir(log.parent)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    if memory:
        sys.modules["mpar.golden.recorder.graph"].host_limits = lambda: {"host": memory}
    status = run_command(main, words)
    sys.stdout.flush()
    os._exit(status)


def run(folder, command, ranks=1, steps=3, status=0, memory=None):
    """`command` is a script and its arguments. `memory` is the host's. Returns all that the ranks have printed."""
    script, *arguments = command.split()
    if torch.__version__ < "2.9" and ("fsdp" in command or (ranks > 2 and "dtensor" in command)):
        pytest.skip("this gloo's reduce-scatter sums where FSDP asks for a mean, and mpar says so")
    words = ["record", str(folder), "--steps", str(steps), str(SCRIPTS / script), *arguments]
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    meeting |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": LOOPBACK}
    context, log = multiprocessing.get_context("forkserver"), folder.with_suffix(".log")
    context.set_forkserver_preload(PRELOADED)
    processes = []
    for rank in range(ranks):
        environment = meeting | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        processes.append(context.Process(target=_rank, args=(words, environment, log, memory)))
        processes[-1].start()
    try:
        for process in processes:
            process.join(SECONDS)
            assert process.exitcode == status, f"status {process.exitcode}\n{log.read_text()[-4000:]}"
    finally:
        for process in processes:
            process.kill()
    return log.read_text()


def record(folder, command, ranks=1, steps=3):
    run(folder, command, ranks, steps)
    return folder


def as_gpt(folder, **more):
    """With the config of own_models.GPT."""
    return compare_recording(folder, model=find_model(str(CONFIG), weights=False).model, **more)
