"""The script's forward pass, as the list of PyTorch's own operators that led from the weights to each loss.

The tape listens below autograd, where a module, a hook, a custom Function and DTensor have all come down to plain
operators and messages. It changes nothing, and computes nothing on the card. recording/player.py plays it again.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass

from mpar.golden.recorder.graph import Graph, Node, gradient_mark, is_gradient, with_their_needs
from mpar.golden.recorder.messages import Message, message_of
from mpar.golden.recorder.operators import (
    facts_of,
    has_slope,
    is_in_function,
    is_plain,
    is_tf32,
    local,
    stops_of,
    tensors_of,
)
from mpar.golden.recorder.writer import Writer
from mpar.golden.recording.store import Json

# What a script may do to its gradients, and leave them the slope or a multiple of it.
MOVES, SCALINGS = ("copy", "to_copy", "clone", "cat", "stack"), ("div", "mul")
NARROWEST_FIRST = ("bfloat16", "float16", "float32")


def _narrower(name: str, dtype: object) -> str:
    return next(each for each in NARROWEST_FIRST if each in (name, str(dtype).removeprefix("torch.")))


class Tape(TorchDispatchMode):
    """One rank's. The recorder clears it after each update."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.graph = Graph()
        self.is_on = False
        self.is_in_backward = False
        self.is_in_module = False
        self.is_evaluating = False  # in a pass under no_grad, whose results are constants
        self.peers: dict[str, set[int]] = defaultdict(set)  # by what it sends them: weights, activations or stages
        self.counts = Counter[str]()
        self.standing_excuse = ""  # for every step
        # The recorder reads and clears these.
        self.dtype = "float32"  # the narrowest of its products
        self.has_drawn = self.has_rewritten = self.has_read_gradients = False
        self.has_reduced = False  # some activations to one number, such as a loss
        self._wrapped: tuple[Any, set[int]] = (None, set())  # the latest operation on DTensors, and its stops
        self.clear()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled, so there is no need to import the compiler

    def clear(self, updated: Iterable[torch.Tensor] = ()) -> None:
        self.graph.forget(updated)
        self.ends: list[Node] = []  # the losses, and what this rank has given to others
        self.obstacle = ""  # why it cannot be played
        self.excuse = ""  # why an honest gradient may not be the slope
        self.scale = 1.0  # of all its gradients, by the script's own code after backward
        self.sent = "float32"  # the narrowest type in which its gradients were sent

    @contextmanager
    def paused(self) -> Iterator[None]:
        was_on, self.is_on = self.is_on, False
        try:
            yield
        finally:
            self.is_on = was_on

    @contextmanager
    def _carefully(self) -> Iterator[None]:
        """Whatever goes wrong here costs the tape, and never the script."""
        try:
            yield
        except Exception as error:
            self.graph.contents.clear()
            self.ends = []
            self.obstacle = f"{type(error).__name__}: {error}".splitlines()[0]

    # What the recorder tells it.

    def begin_with(self, tensors: Mapping[str, torch.Tensor]) -> None:
        """A tape of an update starts from these, by their keys, and from no weights."""
        self.graph.follow(())
        with self._carefully():
            for key, tensor in tensors.items():
                self.graph.write(Node("source", {"key": key}), local(tensor))

    def end_with(self, op: str, tensor: torch.Tensor, **more: Any) -> None:
        with self._carefully():
            node, tensor = Node(op), local(tensor)
            self.graph.meet(tensor)
            more["value"] = tensor
            node.arguments = {name: self.graph.encoded(node, value) for name, value in more.items()}
            self.ends.append(node)

    def note_edits(self, gradients: Iterable[torch.Tensor]) -> None:
        """One factor for all of them is no edit."""
        marks = filter(None, map(self.graph.writer_of, filter(is_plain, map(local, gradients))))
        factors = {mark.arguments["factor"] for mark in marks if is_gradient(mark)}
        if None in factors or len(factors) > 1:
            self.excuse = "the script's own code changes its gradients after backward"
        elif factors:
            self.scale = factors.pop()

    def saved(self, writer: Writer, name_of: Callable[[torch.Tensor], str]) -> Json:
        """All that its ends need."""
        nodes = {}
        for node in with_their_needs(self.ends):
            needs = [each.number for each in node.needs]
            nodes[node.number] = {"op": node.op, "arguments": node.arguments, "writes": node.writes, "needs": needs}
            for array in node.constants:
                writer.put_array(array)
        text = json.dumps(nodes, default=name_of)  # only a weight is left that JSON cannot hold
        return {
            "nodes": writer.put_array(np.frombuffer(text.encode(), np.uint8)),
            "obstacle": self.obstacle,
            "excuse": self.excuse or self.standing_excuse,
            "scale": self.scale,
            "sent": self.sent,
        }

    # What PyTorch tells it.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(operator, torch._ops.OpOverload):  # such as flex_attention, whose result is then unseen
            return operator(*args, **kwargs)
        facts, tensors = facts_of(operator), tensors_of((args, kwargs))
        if any(map(is_traceable_wrapper_subclass, tensors)):
            self._wrapped = (operator, stops_of(tensors))
            return NotImplemented  # it will come again, as operations on what this rank holds
        if operator.namespace == "fsdp":  # whose operators are a few lines of Python
            with self:
                device = getattr(torch._C.DispatchKey, tensors[0].device.type.upper())
                return operator.redispatch(torch._C.DispatchKeySet(device), *args, **kwargs)

        named, message, node = dict(zip(facts.names, args, strict=False)) | kwargs, None, None
        with self._carefully():
            message = message_of(operator, named, self.counts)
        if not self.is_on or not all(map(is_plain, tensors)):
            return operator(*args, **kwargs)
        self._note(operator, named, tensors)
        for tensor in message.given if message else ():
            if self.is_in_backward or is_gradient(self.graph.writer_of(tensor)):
                self.sent = _narrower(self.sent, tensor.dtype)
        if not self.is_in_backward and not self.obstacle:
            with self._carefully():
                node = self._given(message) if message else self._node(operator, named, tensors)
        elif message and not self.is_in_backward:  # with no tape it may be anything, and shards must not be accused
            self._note_peers(message, "activations")
        result = operator(*args, **kwargs)
        if not self.obstacle and not facts.is_view:
            with self._carefully():
                written = message.taken if message else tensors_of([named.get(name) for name in facts.written])
                self._keep(node, written, result, tensors)
        elif operator._opname == "lift_fresh":  # torch.tensor has filled it, unseen
            self.graph.contents.pop(result.untyped_storage(), None)
            if result.ndim < 2 and has_slope(result):  # perhaps from numbers that `.item()` gave
                self.graph.cut_off.add(result.untyped_storage())
        return result

    def _note(self, operator: Any, named: Json, tensors: list[torch.Tensor]) -> None:
        facts = facts_of(operator)
        if facts.is_random and (not facts.is_product or named.get("dropout_p") or named.get("dropout")):
            self.has_drawn = True
        if facts.is_product and tensors:
            # TF32 has as many significant bits as float16.
            self.dtype = _narrower(self.dtype, "float16" if is_tf32(operator, tensors) else tensors[0].dtype)

    def _node(self, operator: Any, named: Json, tensors: list[torch.Tensor]) -> Node | None:
        """None if its results are constants."""
        facts, name = facts_of(operator), operator._opname
        read = {key: value for key, value in named.items() if key not in facts.unread}
        for tensor in tensors_of(read) if name != "detach" else ():  # which may be of an earlier step's result
            self.graph.meet(tensor, self.is_evaluating)
        stops = stops_of(tensors)
        if self._wrapped[0] is operator:
            stops, self._wrapped = self._wrapped[1], (None, set())
        writers = set(map(self.graph.writer_of, tensors_of(read))) - {None}
        if facts.is_view or (facts.is_random and not facts.is_product and name != "native_dropout"):
            return None
        is_computed = facts.is_product or name == "embedding"
        if "empty" in name:
            return Node("empty", {"may_be_data": not is_in_function()})
        if any(map(is_gradient, writers)):
            return self._of_gradients(name.replace("_foreach", "").strip("_"), read)
        if not writers or (self.is_evaluating and is_computed):
            return None
        node = Node(str(operator), is_activation=is_computed)
        stopped = [tensor for number, tensor in enumerate(tensors) if number in stops]
        node.arguments = {key: self.graph.encoded(node, value, stopped) for key, value in read.items()}
        node.arguments |= {"written": facts.written, "is_tf32": is_tf32(operator, tensors)}
        return node

    def _of_gradients(self, name: str, read: Json) -> Node:
        self.has_read_gradients = True
        number = read.pop("other", None) if name in SCALINGS else 1.0 if name in MOVES else None
        if isinstance(number, torch.Tensor):
            number = float(number) if number.numel() == 1 else None
        marks = set(map(self.graph.writer_of, tensors_of(read)))
        factor = mark.arguments.get("factor") if len(marks) == 1 and (mark := marks.pop()) else None
        if not factor or not number or isinstance(number, list):
            return gradient_mark(None)
        return gradient_mark(factor / number if name == "div" else factor * number)

    def _given(self, message: Message) -> Node | None:
        """Keeps what this rank gives, and returns the node for what it takes."""
        for tensor in message.given:
            self.graph.meet(tensor)
        writers = set(map(self.graph.writer_of, message.given)) - {None}
        if any(map(is_gradient, writers)):
            return self._of_gradients("copy", {"given": message.given})
        if self.is_evaluating and not writers:
            return None
        is_real = any(tensor.is_floating_point() for tensor in message.given + message.taken)
        give = Node("give")
        if is_real:
            values = self.graph.encoded(give, message.given)
            give.arguments = {"key": message.key, "values": values, "sizes": message.sizes}
            self.ends.append(give)
        if writers or (self.is_in_module and not is_real):
            self._note_peers(message, "activations" if give.is_activation or not is_real else "weights")
        is_activation = give.is_activation or not message.given
        return Node("take", {"key": message.key, **message.how}, is_activation=is_activation) if is_real else None

    def _note_peers(self, message: Message, kind: str) -> None:
        """Outside a module, a collective is only for the log or the gradients. A broadcast only makes copies."""
        if self.is_in_module and message.how["sources"] == message.ranks:
            self.peers[kind].update(message.ranks)
        elif not self.is_in_module and ">" in message.key and message.given:
            self.peers["stages"].update(message.ranks)

    def _keep(self, node: Node | None, written: list[torch.Tensor], result: Any, given: list[torch.Tensor]) -> None:
        graph, old = self.graph, {tensor.untyped_storage() for tensor in given}
        fresh = [each for each in tensors_of(result) if is_plain(each) and each.untyped_storage() not in old]
        if self.is_in_backward:  # which also writes to buffers that the next pass reads
            return graph.mark(fresh, gradient_mark(1.0))
        is_from_weights = any(storage in graph.contents or storage in graph.cut_off for storage in old)
        for tensor in written + fresh:
            storage = tensor.untyped_storage()
            if storage in graph.weights:  # its next reader starts from its new value
                graph.contents.pop(storage, None)
                self.has_rewritten = True
            elif is_gradient(node):
                graph.mark([tensor], node)
            elif node and has_slope(tensor):
                self.has_reduced |= node.is_activation and tensor.numel() == 1
                graph.write(node, tensor)
                continue
            elif is_gradient(graph.writer_of(tensor)) and tensor.nbytes < storage.nbytes():
                graph.mark([tensor], gradient_mark(None))  # as when some rows are set to zero
            elif graph.writer_of(tensor) and tensor.nbytes < storage.nbytes():
                graph.write(graph.as_it_is(tensor), tensor)
            elif not graph.contents.pop(storage, None) and is_from_weights:
                graph.cut_off.add(storage)
            if node and node.op != "gradient":  # such as the indices of a maximum, or a mask
                node.writes.append(graph.constant(node, tensor) if node.needs else None)
