"""The one training loop: choose the weights, and take the steps."""

import math
import os
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from functools import partial
from pathlib import Path
from typing import Any, Literal, cast, get_args

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers.pytorch_utils import Conv1D

from vestige.activations.backends import is_rewired, plain_copy
from vestige.activations.copies import merged, move_hooks
from vestige.activations.faults import UnfitModel
from vestige.activations.fingerprint import fingerprint
from vestige.activations.hooks import is_hooked
from vestige.activations.layout import resolve_layers
from vestige.activations.models import Model, load
from vestige.unlearning.log import Log, Trained
from vestige.unlearning.run_folder import Progress, RunFolder
from vestige.unlearning.watching import Watch

_FORMAT = 1
_CHECKPOINT_SECONDS = 60.0

Weights = Literal["all", "mlp", "mlp_out"]
# Given the model in training and a step's number, the loss.
StepLoss = Callable[[Model, int], Tensor]
# Given the model in training and how many steps it has taken.
AfterStep = Callable[[Model, int], None]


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
    """

    epochs: int = 5
    learning_rate: float = 1e-4
    batch_size: int = 8
    weights: Weights = _ALL_WEIGHTS
    layers: tuple[int, ...] | None = None
    lora_rank: int | None = None
    mixed_precision: bool = False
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


def _recorded(training: Training) -> dict[str, Any]:
    """A record without `mixed_precision` stands for float32."""
    return {key: value for key, value in asdict(training).items() if key != "mixed_precision" or value}


def _can_mix_precision(device: torch.device) -> bool:
    if device.type == "cpu":
        native = any(found for name, found in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    else:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if not native:
        warnings.warn(f"this {device.type} has no bfloat16 arithmetic, so training is in float32", stacklevel=4)
    return native


def train(
    start: Model,
    step_loss: StepLoss,
    steps: int,
    training: Training,
    recipe: dict[str, Any],
    out: str | os.PathLike[str] | None,
    *,
    log: Log | None = None,
    watch: Watch | None = None,
    after_step: AfterStep | None = None,
    plain_steps: bool = False,
) -> Trained:
    """Train a float32 copy of `start`. `recipe` holds all else that decides the result, and names the `method`.

    With `out`, a stopped run goes on from its last checkpoint, and a finished one is only loaded.
    `step_loss` may add to the `log`, and a `watch` checks the answers along the way. `plain_steps` are the gradient
    times the learning rate, with no Adam, schedule or clipping.
    """
    folder = None if out is None else RunFolder(Path(out))
    resumable = folder is not None and _is_resumable(start, recipe, folder)
    if folder is not None:
        record = _plain({"format": _FORMAT, "start": fingerprint(start), "training": _recorded(training), **recipe})
        if (found := folder.claim(record))["finished"]:
            done = load(folder.path, device=start.device)
            return Trained(done.module, done.tokenizer, done.name, log=folder.log(), step=found.get("step", steps))
    model = trainable_copy(start, training)
    parameters = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
    kind = torch.optim.SGD if plain_steps else partial(torch.optim.Adam, betas=(0.9, 0.99), fused=True)
    optimizer = kind(parameters.values(), lr=training.learning_rate)
    progress = Progress(dict(parameters), optimizer, log or Log(), best={})
    first = 0 if folder is None else folder.restore(progress)
    if watch is not None and first == 0:
        _check(model, 0, steps, progress, watch, folder)
    warm_up = max(1, steps // 20)
    mixed = training.mixed_precision and _can_mix_precision(model.device)
    # A weight that was cast under a loss's own no_grad must not be reused where its gradient is needed.
    precision = torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False) if mixed else nullcontext()
    saved = time.monotonic()
    with tqdm(range(first, steps), desc=recipe["method"], initial=first, total=steps, delay=2, leave=None) as bar:
        for step in bar:
            share = min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
            optimizer.param_groups[0]["lr"] = training.learning_rate * (1 if plain_steps else share)
            with torch.enable_grad():
                with precision:
                    loss = step_loss(model, step)
                if not loss.isfinite():
                    raise UnfitModel(
                        f"the loss is not finite at step {step} of {recipe['method']}: lower the learning rate"
                    )
                loss.backward()
            if not plain_steps:
                nn.utils.clip_grad_norm_(parameters.values(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            progress.log.add(step + 1, loss=loss.item())
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if after_step is not None:
                after_step(model, step + 1)
            if watch is not None and step + 1 in watch.plan.checked_steps(steps):
                _check(model, step + 1, steps, progress, watch, folder)
            if folder is not None and resumable and time.monotonic() - saved >= _CHECKPOINT_SECONDS:
                folder.save_progress(progress, step + 1)
                saved = time.monotonic()
    returned = steps if watch is None else _go_back(model, steps, progress, watch, folder)
    module = merged(model.module) if training.lora_rank else model.module
    module.requires_grad_(True).eval()
    module.config.name_or_path = module.name_or_path = "" if folder is None else str(folder.path)
    table = progress.log.table()
    if folder is not None:
        folder.finish(module, start.tokenizer, table, record | {"step": returned})
    name = module.name_or_path or f"{start.name} ({recipe['method']})"
    return Trained(module, start.tokenizer, name, log=table, step=returned)


def _is_resumable(start: Model, recipe: dict[str, Any], folder: RunFolder) -> bool:
    """Not if the model has hooks, or the `loss` has no identity: nothing shows that they are still the same."""
    hooked = is_hooked(start.module)
    if hooked and is_rewired(start.module):
        raise ValueError("a model with TransformerLens hooks cannot be saved: train it without `out`")
    if hooked:
        warnings.warn(f"{folder.path} gets the weights without the hooks, and the run cannot be resumed", stacklevel=4)
    if "loss" in recipe and recipe["loss"] is None:
        doubt = f"Vestige cannot tell whether the loss {recipe['method']!r} has changed"
        if folder.is_claimed:
            raise FileExistsError(f"{folder.path} holds a run, and {doubt}: delete it, or use another folder")
        warnings.warn(f"{doubt}, so the run in {folder.path} cannot be resumed or reused", stacklevel=4)
        return False
    return not hooked


def _check(model: Model, step: int, steps: int, progress: Progress, watch: Watch, folder: RunFolder | None) -> None:
    watch.check(progress.log, step, model)
    if watch.plan.keep is not None and watch.best_step(progress.log) == step:
        progress.best = {name: weight.detach().to("cpu", copy=True) for name, weight in progress.parameters.items()}
    if folder is not None and step in watch.plan.saved_steps(steps):
        _save_step(model, step, folder)


def _go_back(model: Model, steps: int, progress: Progress, watch: Watch, folder: RunFolder | None) -> int:
    """Put back the weights of the step to keep. Among the checkpoints, it takes the place of the nearest."""
    if watch.plan.keep is None:
        return steps
    kept = watch.best_step(progress.log)
    for name, weight in progress.best.items():
        progress.parameters[name].data.copy_(weight)
    saved = watch.plan.saved_steps(steps)
    if folder is not None and saved and kept not in (0, *saved):
        _save_step(model, kept, folder)
        folder.remove_step(min(saved[:-1] or saved, key=lambda step: abs(step - kept)))
    return kept


def _save_step(model: Model, step: int, folder: RunFolder) -> None:
    adapted = hasattr(model.module, "merge_and_unload")
    folder.save_step(plain_copy(model.module) if adapted else model.module, model.tokenizer, step)


def trainable_copy(start: Model, training: Training) -> Model:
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
