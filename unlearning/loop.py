"""The one training loop: choose the weights, take the steps, and keep enough on disk to resume."""

import json
import math
import os
import time
import warnings
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Literal, cast, get_args

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.pytorch_utils import Conv1D

from vestige.activations.backends import is_rewired, plain_copy
from vestige.activations.copies import merged, move_hooks
from vestige.activations.faults import UnfitModel
from vestige.activations.files import replacing
from vestige.activations.fingerprint import fingerprint
from vestige.activations.hashing import digest
from vestige.activations.hooks import is_hooked
from vestige.activations.layout import resolve_layers
from vestige.activations.models import Model, load

_FORMAT = 1
_RECORD = "vestige-training.json"
_CHECKPOINT = "vestige-checkpoint.pending"  # safetensors, under a name that is never taken for the model's weights
_CHECKPOINT_SECONDS = 60.0

Weights = Literal["all", "mlp", "mlp_out"]
# Given the model in training and a step's number, the loss.
StepLoss = Callable[[Model, int], Tensor]


class Unchosen(str):
    """A default, which a method may replace with its own without a warning."""


_ALL_WEIGHTS = cast(Weights, Unchosen("all"))


@dataclass(frozen=True, kw_only=True)
class Training:
    """How to train: Adam, a short warm-up and a linear decay, gradients clipped at norm 1, no dropout.

    `weights` is "all", "mlp", or "mlp_out" (the MLPs' output matrices). `layers` restricts them to those blocks, which
    also freezes the embeddings and the head. With `lora_rank`, the chosen blocks' matrices are trained through LoRA,
    which is merged in at the end.
    """

    epochs: int = 5
    learning_rate: float = 1e-4
    batch_size: int = 8
    weights: Weights = _ALL_WEIGHTS
    layers: tuple[int, ...] | None = None
    lora_rank: int | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for option in fields(self):
            object.__setattr__(self, option.name, _plain(getattr(self, option.name)))
        if isinstance(self.layers, int):
            object.__setattr__(self, "layers", (self.layers,))
        for name in ("epochs", "learning_rate", "batch_size", "lora_rank"):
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


def _plain(value: Any) -> Any:
    """Numpy's numbers as Python's, and any sequence as a tuple, so that a record reads back as it was written."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(entry) for key, entry in value.items()}
    return tuple(map(_plain, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value


def train(
    start: Model,
    step_loss: StepLoss,
    steps: int,
    training: Training,
    recipe: dict[str, Any],
    out: str | os.PathLike[str] | None,
) -> Model:
    """Train a float32 copy of `start`. `recipe` holds all else that decides the result, and names the `method`.

    With `out`, a stopped run goes on from its last checkpoint, and a finished one is only loaded. A hooked model's
    run is neither, since nothing shows that its hooks are still the same. The same goes for a recipe whose
    `loss`, the identity of a user's loss, is None.
    """
    folder = None if out is None else Path(out)
    resumable = not is_hooked(start.module)
    if folder is not None:
        if not resumable and is_rewired(start.module):
            raise ValueError("a model with TransformerLens hooks cannot be saved: train it without `out`")
        if not resumable:
            warnings.warn(f"{folder} gets the weights without the hooks, and the run cannot be resumed", stacklevel=3)
        if "loss" in recipe and recipe["loss"] is None:
            resumable = False
            doubt = f"Vestige cannot tell whether the loss {recipe['method']!r} has changed"
            if (folder / _RECORD).is_file():
                raise FileExistsError(f"{folder} holds a run, and {doubt}: delete it, or use another folder")
            warnings.warn(f"{doubt}, so the run in {folder} cannot be resumed or reused", stacklevel=3)
        record = _plain({"format": _FORMAT, "start": fingerprint(start), "training": asdict(training), **recipe})
        if _claim(folder, record):
            return load(folder, device=start.device)
    model = _trainable_copy(start, training)
    parameters = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
    optimizer = torch.optim.Adam(parameters.values(), lr=training.learning_rate, betas=(0.9, 0.99), fused=True)
    first = 0 if folder is None else _restore(folder / _CHECKPOINT, parameters, optimizer)
    warm_up = max(1, steps // 20)
    saved = time.monotonic()
    with tqdm(range(first, steps), desc=recipe["method"], initial=first, total=steps, delay=2) as bar:
        for step in bar:
            share = min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
            optimizer.param_groups[0]["lr"] = training.learning_rate * share
            with torch.enable_grad():
                loss = step_loss(model, step)
                if not loss.isfinite():
                    raise UnfitModel(
                        f"the loss is not finite at step {step} of {recipe['method']}: lower the learning rate"
                    )
                loss.backward()
            nn.utils.clip_grad_norm_(parameters.values(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if folder is not None and resumable and time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                _checkpoint(folder / _CHECKPOINT, parameters, optimizer, step + 1)
                saved = time.monotonic()
    module = merged(model.module) if training.lora_rank else model.module
    module.requires_grad_(True).eval()
    module.config.name_or_path = module.name_or_path = "" if folder is None else str(folder)
    if folder is not None:
        module.save_pretrained(folder)
        start.tokenizer.save_pretrained(folder)
        _write_record(folder, record, finished=True)
        (folder / _CHECKPOINT).unlink(missing_ok=True)
    return Model(module, start.tokenizer, module.name_or_path or f"{start.name} ({recipe['method']})")


def _trainable_copy(start: Model, training: Training) -> Model:
    module = plain_copy(start.module, torch.float32)
    model = Model(module, start.tokenizer, start.name)
    if training.weights == "all" and training.layers is None and not training.lora_rank:
        module.requires_grad_(True)
        return model
    module.requires_grad_(False)
    matrices = []
    for layer in resolve_layers(training.layers, model.n_layers):
        for part in _parts(model.layout.blocks[layer], training.weights):
            part.requires_grad_(True)
            matrices += _matrices(part)
    if not training.lora_rank:
        return model
    import peft

    config = peft.LoraConfig(
        r=training.lora_rank,
        lora_alpha=2 * training.lora_rank,
        target_modules=[name for name, part in module.named_modules() if part in matrices],
        fan_in_fan_out=isinstance(matrices[0], Conv1D),
    )
    with torch.random.fork_rng():
        torch.manual_seed(training.seed)
        adapted = peft.get_peft_model(module, config)
    for part in adapted.modules():
        if hasattr(part, "get_base_layer"):
            move_hooks(part.get_base_layer(), part)
    move_hooks(module, adapted)  # peft calls the model's `forward` directly, and so past its hooks
    return Model(adapted, start.tokenizer, start.name)


def _parts(block: nn.Module, weights: Weights) -> list[nn.Module]:
    if weights == "all":
        return [block]
    children = dict(block.named_children())
    mlp = [children[name] for name in ("mlp", "ffn", "feed_forward", "fc1", "fc2") if name in children]
    matrices = [matrix for part in mlp for matrix in _matrices(part)]
    if not matrices:
        raise ValueError(f"{type(block).__name__} has no MLP matrices to train: use weights='all'")
    return mlp if weights == "mlp" else matrices[-1:]


def _matrices(part: nn.Module) -> list[nn.Module]:
    return [module for module in part.modules() if isinstance(module, nn.Linear | Conv1D)]


def _claim(folder: Path, record: dict[str, Any]) -> bool:
    """Take the folder for this run, and say whether the run has already finished there."""
    if not (folder / _RECORD).is_file():
        if folder.exists() and any(not path.name.startswith(".") for path in folder.iterdir()):
            raise FileExistsError(f"{folder} holds something else: train into a new or empty folder")
        _write_record(folder, record, finished=False)
        return False
    found = json.loads((folder / _RECORD).read_text(encoding="utf-8"))
    if changed := [key for key, value in record.items() if digest(found.get(key)) != digest(value)]:
        raise FileExistsError(f"{folder} holds a run with another {changed[0]!r}: delete it, or use another folder")
    return bool(found["finished"])


def _write_record(folder: Path, record: dict[str, Any], finished: bool) -> None:
    with replacing(folder / _RECORD) as scratch:
        scratch.write_text(json.dumps({**record, "finished": finished}, indent=1), encoding="utf-8")


def _checkpoint(path: Path, parameters: dict[str, Tensor], optimizer: torch.optim.Optimizer, step: int) -> None:
    tensors = {"step": torch.tensor(step)}
    for name, parameter in parameters.items():
        tensors[f"weight/{name}"] = parameter.detach().contiguous()
        tensors |= {f"{key}/{name}": value.contiguous() for key, value in optimizer.state[parameter].items()}
    with replacing(path) as scratch:
        save_file(tensors, scratch)


def _restore(path: Path, parameters: dict[str, Tensor], optimizer: torch.optim.Optimizer) -> int:
    """Load the checkpoint, if there is one, and return the number of steps already taken."""
    if not path.is_file():
        return 0
    tensors = load_file(path)
    state = optimizer.state_dict()
    for index, (name, parameter) in enumerate(parameters.items()):
        parameter.data.copy_(tensors[f"weight/{name}"])
        if f"step/{name}" in tensors:
            state["state"][index] = {key: tensors[f"{key}/{name}"].clone() for key in ("step", "exp_avg", "exp_avg_sq")}
    optimizer.load_state_dict(state)
    return int(tensors["step"])
