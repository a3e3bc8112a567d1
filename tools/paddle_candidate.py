"""Take a GPT-2 golden pack through Paddle's layers, autograd, clipping and AdamW on the CPU.

    python tools/paddle_candidate.py PACK candidate.pdparams
    python -m mpar.golden compare PACK candidate.pdparams

It needs paddlepaddle and safetensors, and not mpar.
"""

import json
import sys
from pathlib import Path

import paddle
import paddle.nn.functional as F
from safetensors.numpy import load_file


def logits_of(config, weights, inputs, see):
    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def norm(name, x):
        return F.layer_norm(
            x, x.shape[-1:], weights[f"{name}.weight"], weights[f"{name}.bias"], config.get("layer_norm_epsilon", 1e-5)
        )

    (batch, length), table = inputs.shape, weights["transformer.wte.weight"]
    future = paddle.triu(paddle.full([length, length], float("-inf")), 1)
    x = see(
        "transformer.drop",
        see("transformer.wte", F.embedding(inputs, table)) + weights["transformer.wpe.weight"][:length],
    )
    for at in (f"transformer.h.{layer}" for layer in range(config["n_layer"])):
        qkv = linear(f"{at}.attn.c_attn", norm(f"{at}.ln_1", x)).reshape([batch, length, 3, config["n_head"], -1])
        q, k, v = qkv.transpose([2, 0, 3, 1, 4]).unbind()
        mixed = F.softmax(paddle.matmul(q, k, transpose_y=True) * q.shape[-1] ** -0.5 + future) @ v
        x = x + see(f"{at}.attn", linear(f"{at}.attn.c_proj", mixed.transpose([0, 2, 1, 3]).flatten(2)))
        inner = F.gelu(linear(f"{at}.mlp.c_fc", norm(f"{at}.ln_2", x)), approximate=True)
        x = see(at, x + see(f"{at}.mlp", linear(f"{at}.mlp.c_proj", inner)))
    final = see("transformer.ln_f", norm("transformer.ln_f", x))
    return see("lm_head", paddle.matmul(final, weights.get("lm_head.weight", table), transpose_y=True))


def main(pack, out):
    manifest, config = (json.loads((pack / name).read_text()) for name in ("manifest.json", "init/config.json"))
    options, step, outputs = manifest["options"], load_file(pack / "step-1.safetensors"), {}
    weights = {
        name: paddle.create_parameter(value.shape, "float32", default_initializer=paddle.nn.initializer.Assign(value))
        for name, value in load_file(pack / "init/model.safetensors").items()
    }

    def see(name, output):
        output.retain_grads()
        return outputs.setdefault(name, output)

    logits = logits_of(config, weights, paddle.to_tensor(step["input_ids"]), see)
    # Paddle 3.3.1's default, "mean", would divide by all positions, those with label -100 too.
    total = F.cross_entropy(logits.flatten(0, 1), paddle.to_tensor(step["labels"]).flatten(), reduction="sum")
    loss = total / int((step["labels"] != -100).sum())
    loss.backward()
    found = {"loss": loss} | {f"grad/{name}": weight.grad.clone() for name, weight in weights.items()}
    for name, output in outputs.items():
        found |= {f"act/{name}": output, f"dact/{name}": output.grad}
    found["grad_norm"] = paddle.nn.utils.clip_grad_norm_(
        list(weights.values()), options["max_grad_norm"] or float("inf")
    )
    decayed = {weight.name for weight in weights.values() if weight.ndim >= 2}
    numbers = (
        manifest["steps"]["1"]["learning_rate"],
        options["adam_beta1"],
        options["adam_beta2"],
        options["adam_epsilon"],
    )
    optimizer = paddle.optimizer.AdamW(
        *numbers, list(weights.values()), options["weight_decay"], apply_decay_param_fun=decayed.__contains__
    )
    optimizer.step()
    state = optimizer.state_dict()
    for name, weight in weights.items():
        found |= {f"param/{name}": weight, f"exp_avg/{name}": state[f"{weight.name}_moment1_0"]}
        found[f"exp_avg_sq/{name}"] = state[f"{weight.name}_moment2_0"]
    paddle.save(found, out)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2])
