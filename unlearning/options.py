"""How a model is to be trained."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args

import torch

Weights = Literal["all", "mlp", "mlp_out"]


@dataclass(frozen=True, kw_only=True)
class Training:
    """How to train: Adam, a short warm-up and a linear decay, gradients clipped at norm 1, no dropout.

    Parameters
    ----------
    epochs
        The number of passes over the items. In `unlearn`, these are passes over the forget set.
    learning_rate
        The rate at the end of the warm-up.
    batch_size
        The number of items, or of windows of raw text, in a batch.
    weights
        "all", "mlp", or "mlp_out" (the MLPs' output matrices). None leaves the choice to the method: RepSelect trains
        "mlp", RMU trains "mlp_out" unless `layers` is given, and everything else trains "all".
    layers
        The blocks to train. To name them also freezes the embeddings and the head.
    lora_rank
        With a rank, the chosen matrices are trained through LoRA, which is merged in at the end.
    mixed_precision
        Multiplies matrices in bfloat16 and keeps the weights in float32, which is faster where the device has bfloat16
        arithmetic. Elsewhere it warns, and float32 is used.
    lean
        Trains a 16-bit model in 4 bytes a parameter and not 16. Its copy stays in bfloat16, with stochastic rounding,
        gradient checkpointing, and Adafactor in place of Adam (but for LoRA). A float32 model stays in float32. By
        default it is off in `teach` and `unlearn`, and on where an analysis relearns a 16-bit model.
    seed
        Sets the order of the items, LoRA's start and RMU's vector.
    window
        Raw text is cut into windows of at most this many tokens.
    """

    epochs: int = 5
    learning_rate: float = 1e-4
    batch_size: int = 8
    weights: Weights | None = None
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
        if self.weights not in (None, *get_args(Weights)):
            raise ValueError(f"unknown weights {self.weights!r}: choose from {', '.join(get_args(Weights))}")

    def batches(self, n_items: int, steps: int | None = None) -> list[list[int]]:
        """Deal the items into batches, in an order that depends only on the `seed`.

        Parameters
        ----------
        n_items
            The number of items.
        steps
            The number of batches. By default, as many as make `epochs` passes.

        Returns
        -------
        list of list of int
            The places of each step's items.
        """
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
    if isinstance(value, Iterable) and not isinstance(value, str):
        return tuple(map(plain_data, value))
    return value


def recorded(training: Training) -> dict[str, Any]:
    """The options as a run's folder records them. To change this would make every stored run count as another."""
    options = asdict(training)
    options["weights"] = training.weights or "all"
    del options["window"]  # it shows in the hash of the data
    for switch in ("mixed_precision", "lean"):
        if not options[switch]:
            del options[switch]
    return options
