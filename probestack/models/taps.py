"""Say which modules a component is read from, and hook them in a loaded model."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from probestack.models.tracing import first_tensor


@dataclass(frozen=True)
class Tap:
    """The input or the output of one module, which has a state for every token."""

    module: str
    """The module's path in the model."""
    token_axes: tuple[int, int]
    """The first and the last of the tensor's axes that run over rows and tokens."""
    reads_input: bool = False

    def states(self, tensor: Tensor) -> Tensor:
        """Reshape the tapped tensor to (token, feature), with one row's tokens after another's."""
        first, last = self.token_axes
        return tensor.flatten(first, last).movedim(first, 0).flatten(1)

    def hook(self, model: nn.Module, receive: Callable[[Any], object]) -> RemovableHandle:
        """Pass the tapped tensor to `receive` in each forward pass."""

        def after_call(module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
            receive(first_tensor((args[0] if args else kwargs) if self.reads_input else output))

        return model.get_submodule(self.module).register_forward_hook(after_call, with_kwargs=True)


@dataclass(frozen=True)
class LayerComponent:
    """One component at one layer."""

    taps: tuple[Tap, ...]
    """The tensors that add up to it. Routed and shared experts may be two modules, for example."""
    shape: tuple[int, ...]
    """Its shape for one token: (feature,) or (head, head_feature)."""

    def watch(
        self, model: nn.Module, receive: Callable[[Tensor], object], hooks: ExitStack
    ) -> None:
        """Pass its (token, feature) states to `receive` in each pass, until `hooks` is closed."""
        parts: list[Tensor] = []

        def add(states: Tensor) -> None:
            if len(parts) + 1 < len(self.taps):
                parts.append(states.clone())  # The model may add the next part to it in place.
            else:
                receive(sum(parts, states))
                parts.clear()

        for tap in self.taps:
            hooks.enter_context(tap.hook(model, lambda tensor, tap=tap: add(tap.states(tensor))))  # type: ignore[misc]
