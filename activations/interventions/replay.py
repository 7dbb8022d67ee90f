"""Skip what a variant of a model cannot have changed, by remembering the unchanged model's pass over the same batch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from vestige.activations.forward.packing import pack_limit
from vestige.activations.forward.passes import runs_users_code
from vestige.activations.loading.models import Model


def can_replay(model: Model) -> bool:
    """Only in the packable architectures, and with no hook of a user's, is a block known to pass on just its output."""
    offloaded = any("forward" in vars(block) for block in model.layout.blocks)  # accelerate puts one there
    return model.wrapper is None and not runs_users_code(model) and bool(pack_limit(model.config)) and not offloaded


@dataclass(eq=False)
class Replay:
    """`predicts` marks the tokens that the head reads. A later pass holds whole copies of the batch."""

    model: Model
    predicts: Bool[Tensor, " token"]
    _blocks: dict[int, Float[Tensor, "row token width"]] = field(default_factory=dict)
    _mlps: dict[int, tuple[Float[Tensor, "token width"], Float[Tensor, "token width"]]] = field(default_factory=dict)

    @contextmanager
    def recording(self) -> Iterator[None]:
        def block(layer: int, compute: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
            self._blocks[layer] = compute(*args, **kwargs)
            return self._blocks[layer].clone()

        def mlp(layer: int, compute: Callable[..., Tensor], values: Tensor) -> Tensor:
            out = compute(values)
            self._mlps[layer] = (values.flatten(0, -2).clone(), out.flatten(0, -2).clone())
            return out

        with ExitStack() as stack:
            for layer, own in enumerate(self.model.layout.blocks):
                wrap_forward(stack, own, partial(block, layer))
                if hasattr(own, "mlp"):
                    wrap_forward(stack, own.mlp, partial(mlp, layer))
            yield

    @contextmanager
    def playing(self, start: int, touched: Collection[int]) -> Iterator[None]:
        """No block before `start` is run. A later MLP runs only where its input is new, unless it is `touched`."""
        with ExitStack() as stack:
            for layer, block in enumerate(self.model.layout.blocks):
                if layer < start:
                    wrap_forward(stack, block, partial(self._block, layer if layer == start - 1 else None))
                elif layer in self._mlps and layer not in touched:
                    wrap_forward(stack, block.mlp, partial(self._mlp, layer))
            yield

    def _block(self, layer: int | None, _: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return hidden if layer is None else self._blocks[layer].repeat(len(hidden) // len(self._blocks[layer]), 1, 1)

    def _mlp(self, layer: int, compute: Callable[..., Tensor], values: Tensor) -> Tensor:
        before, after = self._mlps[layer]
        given = values.reshape(-1, *before.shape)
        new = (given != before).any(-1)
        if layer == self.model.n_layers - 1:  # nothing but the head reads the last block
            new &= self.predicts.to(new.device)
        out = after.repeat(len(given), 1, 1)
        out[new] = compute(given[new])
        return out.view(values.shape)


def wrap_forward(stack: ExitStack, module: Any, wrapper: Callable[..., Any]) -> None:
    """Until the stack closes, the module calls `wrapper` with its own `forward` and the arguments."""
    own = vars(module)
    if "forward" in own:  # accelerate puts one there
        stack.callback(own.update, forward=own["forward"])
    else:
        stack.callback(own.pop, "forward")
    own["forward"] = partial(wrapper, module.forward)
