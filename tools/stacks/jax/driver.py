"""Take the suite through JAX and optax, with one jitted step over a dp x tp mesh.

XLA_FLAGS=--xla_force_host_platform_device_count=4 python driver.py SUITE DUMPS --dp 2 --tp 2
"""

import argparse
import json
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from model import Llama, Weights
from safetensors.numpy import load_file

from mpar.golden import Dump, Reference, cases

ROW_PARALLEL = ("o_proj.weight", "down_proj.weight")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite")
    parser.add_argument("dumps")
    parser.add_argument("--dp", type=int, default=1)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--shard_weights", action="store_true", help="over dp too, as FSDP does")
    parser.add_argument("--dtype", default="float32", help="of the model; the optimizer's weights stay float32")
    return parser.parse_args()


def split_of(name: str, ndim: int, shard_weights: bool) -> PartitionSpec:
    """The mesh axis that splits each axis of a weight. The tables are split by vocabulary, like a column."""
    dp = "dp" if shard_weights else None
    if ndim == 1:
        return PartitionSpec(dp)
    if name.endswith(ROW_PARALLEL):
        return PartitionSpec(dp, "tp")  # [out, in/tp]
    return PartitionSpec("tp", dp)  # [out/tp, in]


def make_optimizer(pack: Reference, weights: Weights) -> optax.GradientTransformation:
    options = pack.options
    rates = jnp.array([step.learning_rate for step in pack.steps()])
    adamw = optax.adamw(
        learning_rate=lambda count: rates[count],
        b1=options["adam_beta1"],
        b2=options["adam_beta2"],
        eps=options["adam_epsilon"],
        weight_decay=options["weight_decay"],
        mask={name: weight.ndim == 2 for name, weight in weights.items()},
    )
    return optax.chain(optax.clip_by_global_norm(options["max_grad_norm"]), adamw)


def train(arguments: argparse.Namespace, pack: Reference, dump: Dump) -> None:
    config = json.loads((pack.init / "config.json").read_text())

    devices = jax.devices()[: arguments.dp * arguments.tp]
    mesh = Mesh(np.reshape(devices, (arguments.dp, arguments.tp)), ("dp", "tp"))
    arrays = load_file(pack.init / "model.safetensors")
    shardings = {
        name: NamedSharding(mesh, split_of(name, array.ndim, arguments.shard_weights)) for name, array in arrays.items()
    }
    weights = jax.device_put(optax.tree.cast(arrays, jnp.float32), shardings)
    optimizer = make_optimizer(pack, weights)
    state = optimizer.init(weights)

    def loss_of(weights: Weights, input_ids: Array, labels: Array) -> Array:
        return Llama(config, weights).loss(input_ids, labels)

    @jax.jit
    def train_step(weights: Weights, state: optax.OptState, input_ids: Array, labels: Array) -> tuple:
        loss, gradients = jax.value_and_grad(loss_of)(optax.tree.cast(weights, arguments.dtype), input_ids, labels)
        wide_gradients = optax.tree.cast(gradients, jnp.float32)
        updates, state = optimizer.update(wide_gradients, state, weights)
        # Otherwise the compiler would be free to lay out the next step's weights in another way.
        weights = jax.lax.with_sharding_constraint(optax.apply_updates(weights, updates), shardings)
        # The norm is taken in here: outside, its many small all-reduces can deadlock the host devices' threads.
        return weights, state, loss, gradients, optax.tree.norm(wide_gradients)

    by_sample = NamedSharding(mesh, PartitionSpec("dp"))  # [batch/dp, seq]
    for step in pack.steps(partial(jax.device_put, device=by_sample)):
        weights, state, loss, gradients, norm = train_step(weights, state, step.inputs["input_ids"], step.labels)
        # Each array knows its own split, and every device's part of it is recorded.
        dump.add("loss", loss)
        dump.add_all("grad", gradients)
        dump.add("grad_norm", norm)
        dump.add_all("exp_avg", optax.tree.get(state, "mu"))
        dump.add_all("exp_avg_sq", optax.tree.get(state, "nu"))
        dump.add_all("param", weights)
        dump.save(step.number)


if __name__ == "__main__":
    arguments = parse_arguments()
    for pack, dump in cases(arguments.suite, arguments.dumps):
        train(arguments, pack, dump)
