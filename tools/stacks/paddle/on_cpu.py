"""Stand-ins for what Paddle's fleet lacks on a CPU. They only move or copy tensors, as the GPU's versions do."""

import socket
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.base import core
from paddle.distributed.fleet.meta_parallel.pp_utils import p2p_communication
from paddle.distributed.fleet.utils import tensor_fusion_helper

LOOPBACK = "127.0.0.1"
paddles_create_group = core.ProcessGroupGloo.create


def install() -> None:
    # A PipelineLayer reads this, and only a build for an accelerator sets it.
    dist.ParallelEnv.device_id = 0

    core.ProcessGroupGloo.create = create_group

    # Gloo has no streams.
    p2p_communication._send_on_calc_stream = send
    p2p_communication._recv_on_calc_stream = receive
    core.ProcessGroupGloo.all_reduce_on_calc_stream = all_reduce

    # The tensor-parallel layers' identity has no CPU kernel.
    paddle._C_ops.c_identity = identity

    # The fused buffers of sharding are aligned by the kind of device.
    tensor_fusion_helper.alignment["cpu"] = tensor_fusion_helper.alignment["gpu"]
    tensor_fusion_helper.__current_device_type__ = "cpu"


def create_group(store: Any, rank: int, size: int, group_id: int) -> Any:
    """Gloo's groups all put their addresses under the same keys, so each gets a store of its own."""
    key = f"port of group {group_id}"
    if rank == 0:
        with socket.create_server((LOOPBACK, 0)) as probe:
            free_port = probe.getsockname()[1]
        store.set(key, str(free_port))
    own_store = core.TCPStore(LOOPBACK, int(store.get(key)), is_master=rank == 0, world_size=size)
    return paddles_create_group(own_store, rank, size, group_id)


def send(tensor: paddle.Tensor, group: Any, peer: int, *_: int) -> None:
    dist.send(tensor, peer, group)


def receive(tensor: paddle.Tensor, group: Any, peer: int, *_: int) -> None:
    dist.recv(tensor, peer, group)


def all_reduce(process_group: Any, tensor: paddle.Tensor, op: Any) -> None:
    process_group.all_reduce(tensor, op, True).wait()


def identity(tensor: paddle.Tensor, *_: Any) -> paddle.Tensor:
    return tensor.clone()
