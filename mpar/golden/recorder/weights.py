"""A script's weights: their names, the modules that hold them, and the order in which it uses them."""

import json
from typing import Any

import torch

from mpar.golden.keys import unwrapped


class Weights:
    """Those of every module that the script has called to train it."""

    def __init__(self) -> None:
        self.roots: list[torch.nn.Module] = []  # the outermost modules that have been called
        self.names: dict[torch.Tensor, str] = {}
        self._known_modules: set[int] = set()
        self._holders: dict[int, list[str]] = {}  # the names of each module's own weights
        self._about: dict[str, dict[str, Any]] = {}
        self._order_of_use: dict[str, None] = {}

    def knows(self, module: torch.nn.Module) -> bool:
        return id(module) in self._known_modules

    def meet(self, module: torch.nn.Module) -> None:
        """Name its weights, before FSDP puts others in their place for a pass."""
        self._known_modules |= {id(each) for each in module.modules()}
        if all(weight in self.names for weight in module.parameters()):  # a wrapper of one that is known
            return
        prefix = f"{type(module).__name__}{len(self.roots)}." if self.roots else ""
        self.roots.append(module)
        for path, holder in module.named_modules():
            for own, weight in holder.named_parameters(recurse=False):
                name = self.name(weight, prefix + unwrapped(f"{path}.{own}".lstrip(".")), holder)
                self._holders.setdefault(id(holder), []).append(name)

    def name(self, weight: torch.Tensor, name: str = "", holder: object = None) -> str:
        """It keeps the first that it is given. One of no module's is numbered."""
        if weight not in self.names:
            name = self.names[weight] = name or f"unnamed.{len(self.names)}"
            self._about[name] = {"shape": list(weight.shape), "module": _classes(holder)}
        return self.names[weight]

    def of_modules(self) -> list[torch.Tensor]:
        """The others may be copies, to which backward adds nothing."""
        return [weight for weight, name in self.names.items() if self._about[name]["module"]]

    def gradients(self) -> list[torch.Tensor]:
        return [weight.grad for weight in self.names if weight.grad is not None]

    def note_use(self, module: torch.nn.Module) -> None:
        self._order_of_use.update(dict.fromkeys(self._holders.get(id(module), ())))

    def described(self) -> dict[str, Any]:
        """For a rank's file."""
        outermost = (module for root in self.roots[:1] for path, module in root.named_modules() if not unwrapped(path))
        model: Any = next((module for module in outermost if "PreTrainedModel" in _classes(module)), None)
        order = {**self._order_of_use, **self._about}
        return {
            "roots": [type(root).__name__ for root in self.roots],
            "has_order": 2 * len(self._order_of_use) > len(self._about),
            "config": None if model is None else json.loads(model.config.to_json_string(use_diff=False)),
            "classes": _classes(model),
            "weights": {name: self._about[name] | {"place": place} for place, name in enumerate(order)},
        }


def weights_of(*optimizers: Any) -> list[torch.Tensor]:
    return [weight for each in optimizers for group in each.param_groups for weight in group["params"]]


def _classes(value: object) -> list[str]:
    return [] if value is None else [kind.__name__ for kind in type(value).__mro__]
