"""Run a model without its weights, and record which operation made each tensor from which.

The hollow copy has the real model's modules and shapes, but each weight is one zero that is
broadcast. So a trial pass takes a few seconds on a CPU, however large the model is.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary
from transformers import PreTrainedModel

N_ROWS, N_TOKENS = 3, 7
"""The shape of the trial's input. No model has these as sizes, so they mark a tensor's axes."""

MATRIX_PRODUCTS = frozenset({"mm", "bmm", "addmm", "baddbmm"})
_PRODUCTS = MATRIX_PRODUCTS | {"convolution", "_grouped_mm"}


@dataclass(frozen=True, eq=False, repr=False)
class Value:
    """A tensor of the trial pass, as one operation left it."""

    number: int
    """Its place in the order of the operations."""
    operation: str
    inputs: tuple["Value", ...]
    """Those of the operation's arguments that depend on the tokens. Weights are left out."""
    shape: tuple[int, ...]

    @property
    def is_product(self) -> bool:
        return self.operation in _PRODUCTS

    def ancestors(self, follow: Callable[["Value"], bool]) -> set["Value"]:
        """Return what this value is made from, looking behind those for which `follow` holds."""
        found, pending = set[Value](), list(self.inputs)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                pending += value.inputs if follow(value) else ()
        return found


@dataclass(frozen=True)
class Call:
    """One call of a module. Its input or output is None if that does not depend on the tokens."""

    module: str
    input: Value | None
    output: Value | None
    values: range
    """The numbers of the values that were made during the call."""


class Trace(TorchDispatchMode):
    """The values and the module calls of one forward pass."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.values: list[Value] = []
        self.calls: dict[str, list[Call]] = defaultdict(list)
        self.counting_modules: set[str] = set()
        """The modules that number the tokens themselves, by a range of the input's length."""
        self.borrowed_layers: set[str] = set()
        """The linear layers whose weights another module computes with."""
        self._value_of = WeakIdKeyDictionary()
        self._open_calls: list[tuple[str, Value | None, int]] = []
        self._linear_layer_of = {
            id(module.weight): path
            for path, module in model.named_modules()
            if isinstance(module, nn.Linear) and module is not model.get_output_embeddings()  # type: ignore[operator]
        }
        ids = trial_ids()
        self._record(ids, "tokens", ())
        with ExitStack() as hooks:
            for path, module in model.named_modules():
                before = module.register_forward_pre_hook(
                    partial(self._enter, path), with_kwargs=True
                )
                hooks.enter_context(before)
                hooks.enter_context(module.register_forward_hook(self._leave))
            with _plain_operations(), self:
                model(input_ids=ids, use_cache=False)

    def _enter(self, path: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self._open_calls.append((path, self._first_value((args, kwargs)), len(self.values)))

    def _leave(self, module: nn.Module, args: Any, output: Any) -> None:
        path, given, start = self._open_calls.pop()
        made = range(start, len(self.values))
        self.calls[path].append(Call(path, given, self._first_value(output), made))

    def _first_value(self, nested: Any) -> Value | None:
        tensor = first_tensor(nested)
        return None if tensor is None else self._value_of.get(tensor)

    def _record(self, tensor: Tensor, operation: str, inputs: tuple[Value, ...]) -> None:
        self.values.append(Value(len(self.values), operation, inputs, tuple(tensor.shape)))
        self._value_of[tensor] = self.values[-1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _compute_cheaply(func, args, kwargs or {})
        operation, running = func.overloadpacket.__name__, self._open_calls[-1][0]
        if operation == "arange" and len(result) == N_TOKENS:
            self.counting_modules.add(running)
        arguments = list(_tensors((args, kwargs)))
        owners = (self._linear_layer_of.get(id(argument), running) for argument in arguments)
        self.borrowed_layers.update(owner for owner in owners if owner != running)
        inputs = tuple(self._value_of[each] for each in arguments if each in self._value_of)
        # `zeros_like` and its kin take only the shape and the type from their argument.
        if inputs and not (operation.endswith("_like") or operation.startswith("new_")):
            for tensor in _tensors(result):
                self._record(tensor, operation.rstrip("_"), inputs)
                if operation.endswith("_") and (base := tensor._base) is not None:
                    earlier = [self._value_of[base]] if base in self._value_of else []
                    self._record(base, "copy", (*earlier, self.values[-1]))
        return result


class _CheapProducts(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _compute_cheaply(func, args, kwargs or {})


def run_untraced(hollow: nn.Module) -> None:
    """Run the trial pass again, for the sake of hooks that the caller has set."""
    with _plain_operations(), _CheapProducts():
        hollow(input_ids=trial_ids(), use_cache=False)


def trial_ids() -> Tensor:
    return torch.arange(10, 10 + N_ROWS * N_TOKENS).reshape(N_ROWS, N_TOKENS).clone()


def first_tensor(nested: Any) -> Tensor | None:
    """Return a module's main input or output, which is the first tensor among them."""
    return nested if isinstance(nested, Tensor) else next(_tensors(nested), None)


def _tensors(nested: Any) -> Iterator[Tensor]:
    return (leaf for leaf in tree_leaves(nested) if isinstance(leaf, Tensor))


@contextmanager
def _plain_operations() -> Iterator[None]:
    """Have torch break attention and linear layers down into matrix products and softmaxes."""
    with torch.inference_mode(False), torch.no_grad(), sdpa_kernel(SDPBackend.MATH):
        yield


def _compute_cheaply(func: Any, args: Any, kwargs: Any) -> Any:
    """Run an operation, skipping the work that a hollow weight would cause.

    The result has the right shape, and has NaN wherever the real operation would spread one.
    """
    operation = func.overloadpacket.__name__
    if operation in MATRIX_PRODUCTS:
        *bias, left, right = args
        return func(*bias, _summed(left, -1), _summed(right, -2), **kwargs)
    if operation.endswith("_") and 0 in args[0].stride():
        return args[0]  # The model rescales a weight in place, which leaves a zero as it is.
    if operation == "embedding":
        table, ids = args[:2]
        return table.new_zeros(*ids.shape, table.shape[1])
    return func(*args, **kwargs)


def _summed(matrix: Tensor, axis: int) -> Tensor:
    is_broadcast = matrix.stride(axis) == 0 and matrix.shape[axis] > 0
    return matrix.narrow(axis, 0, 1) if is_broadcast else matrix.sum(axis, keepdim=True)


def hollow_copy(model: PreTrainedModel) -> PreTrainedModel:
    """Build the model again from its configuration, with weights that take no memory."""
    with torch.inference_mode(False):
        with torch.device("meta"):
            hollow = type(model)._from_config(
                deepcopy(model.config),
                dtype=torch.float32,
                attn_implementation="eager",
                experts_implementation="eager",
            )
        for module in hollow.modules():
            # A recurrent layer pads its input to a whole chunk, which is slow if that is long.
            if isinstance(getattr(module, "chunk_size", None), int) and module.chunk_size:
                vars(module)["chunk_size"] = N_TOKENS + 1
            for tensors in module._parameters, module._buffers, vars(module):
                tensors.update(_broadcast_constants(list(tensors.items())))
    return hollow.eval()


def _broadcast_constants(attributes: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    for name, value in attributes:
        if isinstance(value, Tensor) and value.is_meta:
            # An integer may be a divisor, so it is not zero.
            constant = torch.tensor(0 if value.is_floating_point() else 1, dtype=value.dtype)
            yield name, constant.expand(value.shape)
