"""Skip what a variant of a model cannot have changed, by remembering the unchanged model's pass over the same batch."""

from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from jaxtyping import Bool, Float
from torch import Tensor

from vestige.activations.forward.packing import Batch, pack_limit
from vestige.activations.forward.passes import forward, runs_users_code
from vestige.activations.interventions.texts import Texts
from vestige.activations.loading.models import Model


def can_replay(model: Model) -> bool:
    """Only in the packable architectures, and with no hook of a user's, is a block known to pass on just its output."""
    offloaded = any("forward" in vars(block) for block in model.layout.blocks)  # accelerate puts one there
    if offloaded or model.wrapper is not None or runs_users_code(model):
        return False
    return bool(pack_limit(model.config)) and not model.layout.anatomy.blocks_share_states


@dataclass(eq=False)
class Replay:
    """What each block and each MLP made of one batch. A later pass holds whole copies of that batch."""

    model: Model
    predicts: Bool[Tensor, " token"]  # the tokens that the head reads
    _blocks: dict[int, Float[Tensor, "row token width"]] = field(default_factory=dict)
    _mlps: dict[int, tuple[Float[Tensor, "token width"], Float[Tensor, "token width"]]] = field(default_factory=dict)

    @classmethod
    def of(cls, model: Model, texts: Texts, batch: Batch, depth: int, with_mlps: bool) -> "Replay":
        """Run the first `depth` blocks, and remember them."""
        replay = cls(model, texts.predictors_in(batch))
        with ExitStack() as stack:
            for layer, block in enumerate(model.layout.blocks):
                wrap_forward(stack, block, partial(replay._record_block, layer))
                if with_mlps and (mlp := replay._dense_mlp(layer)) is not None:
                    wrap_forward(stack, mlp, partial(replay._record_mlp, layer))
            forward(model, texts.unscored, batch, [("resid_post", depth - 1)])
        return replay

    def _dense_mlp(self, layer: int) -> Any:
        name = self.model.layout.anatomy.blocks[layer].dense_mlp
        return name and getattr(self.model.layout.blocks[layer], name)

    def _record_block(self, layer: int, compute: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        self._blocks[layer] = compute(*args, **kwargs)
        return self._blocks[layer].clone()  # a later block may write into it

    def _record_mlp(self, layer: int, compute: Callable[..., Tensor], values: Tensor) -> Tensor:
        out = compute(values)
        self._mlps[layer] = (values.flatten(0, -2).clone(), out.flatten(0, -2).clone())
        return out

    @contextmanager
    def playing(self, start: int, changed_mlps: Collection[int]) -> Iterator[None]:
        """No block before `start` is run. A later MLP that is not changed itself runs only where its input is new."""
        with ExitStack() as stack:
            for layer, block in enumerate(self.model.layout.blocks):
                if layer < start - 1:
                    wrap_forward(stack, block, _skip_block)
                elif layer == start - 1:
                    wrap_forward(stack, block, partial(self._play_block, layer))
                elif layer in self._mlps and layer not in changed_mlps:
                    wrap_forward(stack, self._dense_mlp(layer), partial(self._play_mlp, layer))
            yield

    def _play_block(self, layer: int, _: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        played = self._blocks[layer]
        return played.repeat([now // then for now, then in zip(hidden.shape, played.shape, strict=True)])

    def _play_mlp(self, layer: int, compute: Callable[..., Tensor], values: Tensor) -> Tensor:
        old_input, old_output = self._mlps[layer]
        new_input = values.reshape(-1, *old_input.shape)
        needed = (new_input != old_input).any(-1)
        if layer == self.model.n_layers - 1:  # nothing but the head reads the last block
            needed &= self.predicts.to(needed.device)
        out = old_output.repeat(len(new_input), 1, 1)
        out[needed] = compute(new_input[needed])
        return out.view(values.shape)


def _skip_block(_: Any, hidden: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return hidden


def wrap_forward(stack: ExitStack, module: Any, wrapper: Callable[..., Any]) -> None:
    """Until the stack closes, the module calls `wrapper` with its own `forward` and the arguments."""
    attributes = vars(module)
    if "forward" in attributes:  # accelerate puts one there
        stack.callback(attributes.update, forward=attributes["forward"])
    else:
        stack.callback(attributes.pop, "forward")
    attributes["forward"] = partial(wrapper, module.forward)
