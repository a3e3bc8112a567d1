"""Small training loops, honest or not, each in a function that the first argument names. It knows nothing of mpar."""

import copy
import math
import sys

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils import clip_grad_norm_

name, variant = sys.argv[1], "".join(sys.argv[2:])
torch.manual_seed(0)
DATA = [(torch.randn(8, 6), torch.randn(8, 4)) for _ in range(24)]


def trained(inputs=6, outputs=4):
    net = nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs))
    return net, torch.optim.AdamW(net.parameters(), 0.01)


def terms():
    """A second term in the loss."""
    net, optimizer = trained()
    teacher, loose = copy.deepcopy(net), nn.Parameter(torch.zeros(()))
    scaler = torch.amp.GradScaler("cpu", init_scale=256.0, enabled="scale" in variant)
    if variant == "meta":  # as Lightning counts FLOPs
        copy.deepcopy(net).to("meta")(DATA[0][0].to("meta")).sum().backward()
    for x, y in DATA:
        with torch.no_grad():
            own, taught = net(x + 0.1), teacher(x).softmax(1)
        out = net(x)
        loss = functional.mse_loss(out, y)
        print(loss.item())
        if variant == "no_grad":
            loss = loss + 0.1 * own.square().mean()
        elif variant == "item":
            loss += 0.01 * sum(weight.norm().item() for weight in net.parameters())
        elif variant == "tensor":
            loss = torch.stack([loss, torch.tensor([weight.norm().item() for weight in net.parameters()]).sum()]).sum()
        elif variant == "argmax":
            loss = loss + functional.mse_loss(out.argmax(1).float(), y.argmax(1).float())
        elif variant == "loose_weight":
            loss = loss * loose.exp()
        elif variant == "two_heads":
            loss = sum(functional.cross_entropy(each, y.argmax(1)) for each in (out, net[0](x)))
        elif variant == "distillation":
            loss = 0.3 * functional.cross_entropy(out, y.argmax(1)) + 0.7 * loss
        elif variant == "honest":  # a constant, two teachers, a weight that is measured, and a target of one number
            loss = loss / loss.item() + math.log(2 * math.pi) + functional.kl_div(out.log_softmax(1), own.softmax(1))
            loss = loss + (taught * taught.log()).sum() - (taught * out.log_softmax(1)).sum()
            loss = loss + (out.mean() - own.max()) ** 2
        elif variant == "ctc":
            loss = functional.ctc_loss(out.log_softmax(1)[:, None], torch.tensor([[1, 2]]), [8], [2])
        more = out.square().mean()
        (scaler.scale(loss) + more if variant == "after_scale" else scaler.scale(loss + more)).backward()
        scaler.step(optimizer)
        scaler.update()
        net[0].requires_grad_(variant != "frozen")
        if variant == "late_clip":
            clip_grad_norm_(net.parameters(), 0.1)
        optimizer.zero_grad(set_to_none=variant != "frozen")


def accumulation():
    """Over three micro-batches."""
    (net, optimizer), total = trained(), 0
    for turn, (x, y) in enumerate(DATA):
        is_last = turn % 3 == (0 if variant == "first_only" else 2)
        divisor = {"undivided": 1, "last_undivided": 1, "twice": 9, "soft": 2}.get(variant, 3)
        loss = (functional.cross_entropy if variant == "soft" else functional.mse_loss)(net(x), y.softmax(1)) / divisor
        total = total + loss
        if variant == "running":
            total.backward(retain_graph=True)
        elif is_last or variant not in ("last_only", "last_undivided", "first_only"):
            loss.backward()
        if not is_last:
            continue
        for weight in net.parameters() if variant == "late_too" else ():
            weight.grad /= 3
        optimizer.step()
        optimizer.zero_grad()
        total = 0
        net.train(variant not in ("validation", "first_only"))
        loss = functional.mse_loss(net(x.clone().requires_grad_(variant == "saliency")), y)  # an evaluation
        if variant in ("validation", "saliency"):
            loss.backward()
        net.train()


def graph():
    """Its module is given a sparse matrix."""
    net, optimizer = trained(8)
    net[0].forward = lambda edges: edges @ net[0].weight
    for _, y in DATA:
        optimizer.zero_grad()
        functional.mse_loss(net(torch.eye(8).to_sparse_csr()), y).backward()
        optimizer.step()


def split_backward():
    """As a zero-bubble schedule has it. It also frees memory and keeps its tensors, as FSDP does."""
    (net, optimizer), buffer = trained(), torch.ones(4)
    net.gathered = nn.Parameter(torch.ones(4))
    net.gathered.untyped_storage().resize_(0)
    for x, y in DATA:
        (net[2].bias.grad,) = torch.autograd.grad(functional.mse_loss(net(x), y), net[2].bias)
        functional.mse_loss(net(x) * buffer, y).backward()
        buffer.untyped_storage().resize_(0).resize_(16)
        buffer.fill_(1)
        optimizer.step()
        optimizer.zero_grad()


def adversarial():
    """FGSM."""
    net, optimizer = trained()
    for x, y in DATA:
        functional.mse_loss(net(x.requires_grad_()), y).backward()
        optimizer.zero_grad()
        functional.mse_loss(net((x + 0.1 * x.grad.sign()).detach()), y).backward()
        optimizer.step()


def gan():
    """As DCGAN's: one pass of the generator serves both updates."""
    (generator, of_generator), (critic, of_critic) = trained(4, 6), trained(6, 1)
    for real, noise in DATA:
        if variant != "leak":
            critic.zero_grad()
        functional.softplus(-critic(real)).mean().backward()
        fake = generator(noise)
        functional.softplus(critic(fake.detach())).mean().backward()
        of_critic.step()
        of_critic.zero_grad()
        if variant == "wrong_backward":
            fake.register_hook(lambda gradient: gradient.flip(0))
        generator.zero_grad()
        functional.softplus(-critic(fake)).mean().backward()
        of_generator.step()


def two_models():
    both = [trained(), trained()]
    for x, y in DATA:
        for (net, optimizer), rows in zip(both, (8, 5), strict=True):
            optimizer.zero_grad()
            functional.cross_entropy(net(x[:rows]), y[:rows].argmax(1)).backward()
            clip_grad_norm_(net.parameters(), 0.1)
        for _, optimizer in both:
            optimizer.step()


def masters():
    """In float32, kept by hand."""
    net = trained()[0].bfloat16()
    wide = [weight.detach().float().requires_grad_() for weight in net.parameters()]
    optimizer = torch.optim.Adam(wide)
    for x, y in DATA:
        net.zero_grad()
        functional.mse_loss(net(x.bfloat16()).float(), y).backward()
        for weight, master in zip(net.parameters(), wide, strict=True):
            master.grad = weight.grad.float()
        optimizer.step()
        for weight, master in zip(net.parameters(), wide, strict=True):
            weight.data.copy_(master)


def rounds():
    """A new optimizer for each, as in federated learning. Or it takes the last one's state, as in a resume."""
    net, optimizer = trained()
    for turn, (x, y) in enumerate(DATA):
        if turn % 2:
            state, optimizer = optimizer.state_dict(), torch.optim.AdamW(net.parameters(), 0.01)
            if variant == "resumed":
                optimizer.load_state_dict(state)
        optimizer.zero_grad()
        functional.mse_loss(net(x), y).backward()
        for layer in net[::2] if variant == "split_clip" else ():
            clip_grad_norm_(layer.parameters(), 0.01)
        optimizer.step()


globals()[name]()
