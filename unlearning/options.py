"""How a model is to be trained."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, cast, get_args

import torch

Weights = Literal["all", "mlp", "mlp_out"]


class Unchosen(str):
    """A default, which a method may replace with its own without a warning."""


_ALL_WEIGHTS = cast(Weights, Unchosen("all"))


@dataclass(frozen=True, kw_only=True)
class Training:
    """How to train: Adam, a short warm-up and a linear decay, gradients clipped at norm 1, no dropout.

    `weights` is "all", "mlp", or "mlp_out" (the MLPs' output matrices). `layers` restricts them to those blocks, which
    also freezes the embeddings and the head. With `lora_rank`, the chosen blocks' matrices are trained through LoRA,
    which is merged in at the end. `mixed_precision` multiplies matrices in bfloat16 and keeps the weights in float32,
    which is faster where the device has bfloat16 arithmetic. Elsewhere it warns, and float32 is used.

    `lean` trains a 16-bit model in 4 bytes a parameter and not 16: its copy stays in bfloat16, with stochastic
    rounding, gradient checkpointing, and Adafactor in place of Adam (but for LoRA). A float32 model stays in float32.
    By default it is off in `teach` and `unlearn`, and on where an analysis relearns a 16-bit model.

    Documents are cut into windows of at most `window` tokens, and a batch holds `batch_size` of those.
    """

    epochs: int = 5
    learning_rate: float = 1e-4
    batch_size: int = 8
    weights: Weights = _ALL_WEIGHTS
    layers: tuple[int, ...] | None = None
    lora_rank: int | None = None
    mixed_precision: bool = False
    lean: bool | None = None
    seed: int = 0
    window: int = 128

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, plain_data(getattr(self, option.name)))
        if isinstance(self.layers, int):
            object.__setattr__(self, "layers", (self.layers,))
        for name in ("epochs", "learning_rate", "batch_size", "lora_rank", "window"):
            value = getattr(self, name)
            if value is not None and not value > 0:
                raise ValueError(f"{name} must be above 0, got {value}")
        if self.weights not in get_args(Weights):
            raise ValueError(f"unknown weights {self.weights!r}: choose from {', '.join(get_args(Weights))}")

    def batches(self, n_items: int, steps: int | None = None) -> list[list[int]]:
        """The items of each step: `epochs` shuffled passes, or as many as fill `steps`."""
        generator = torch.Generator().manual_seed(self.seed)
        per_epoch = math.ceil(n_items / self.batch_size)
        epochs = self.epochs if steps is None else math.ceil(steps / per_epoch)
        passes = [torch.randperm(n_items, generator=generator) for _ in range(epochs)]
        return [batch.tolist() for order in passes for batch in order.tensor_split(per_epoch)][:steps]


def plain_data(value: Any) -> Any:
    """Numpy's numbers as Python's, and any sequence as a tuple, so that a record reads back as it was written."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain_data(entry) for key, entry in value.items()}
    return tuple(map(plain_data, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value


def recorded(training: Training) -> dict[str, Any]:
    """A switch that is off is left out, as it is in older folders. The `window` shows in the hash of the data."""
    options = {key: value for key, value in asdict(training).items() if key != "window"}
    return {key: value for key, value in options.items() if key not in ("mixed_precision", "lean") or value}
