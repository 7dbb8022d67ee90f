"""The one training loop."""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from vestige.activations.loading.backends import is_rewired
from vestige.activations.loading.copies import deep_copy
from vestige.activations.loading.faults import UnfitModel
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.loading.models import Model, load
from vestige.activations.store.fingerprint import fingerprint
from vestige.unlearning import lean
from vestige.unlearning.log import Log, Trained
from vestige.unlearning.options import Training, plain_data, recorded
from vestige.unlearning.run_folder import Progress, RunFolder
from vestige.unlearning.trainable import trainable_copy, training_dtype, without_adapter
from vestige.unlearning.watching import Watch

_FORMAT = 1
_CHECKPOINT_SECONDS = 60.0
_CHECKPOINT_BYTES = 2e9  # a larger checkpoint is written less often, in proportion

# Given the model in training and a step's number, the loss.
StepLoss = Callable[[Model, int], Tensor]
# Given the model in training and how many steps it has taken.
AfterStep = Callable[[Model, int], None]


@dataclass(frozen=True)
class _Run:
    method: str
    steps: int
    training: Training
    folder: RunFolder | None
    resumable: bool
    plain_steps: bool


def _can_mix_precision(device: torch.device) -> bool:
    if device.type == "cpu":
        native = any(found for name, found in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    else:
        native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if not native:
        warnings.warn(f"this {device.type} has no bfloat16 arithmetic, so training is in float32", stacklevel=5)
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
    """Train a copy of `start`. `recipe` holds all else that decides the result, and names the `method`.

    With `out`, a stopped run goes on from its last checkpoint, a finished one is only loaded, and one under way
    is refused.
    `step_loss` may add to the `log`, and a `watch` checks the answers along the way. `plain_steps` are the gradient
    times the learning rate, with no Adam, schedule or clipping.
    """
    folder = None if out is None else RunFolder(Path(out))
    doubt = "" if folder is None else _doubt(start, recipe, folder)
    if watch is not None and not (folder is not None and folder.is_claimed):
        watch.check_start()  # before the folder is claimed for a run that cannot be made
    with ExitStack() as stack:
        if folder is not None:
            record = {"format": _FORMAT, "start": fingerprint(start), "training": recorded(training), **recipe}
            record = plain_data(record)
            if (found := stack.enter_context(folder.claimed(record, doubt)))["finished"]:
                done = load(folder.path, dtype=training_dtype(start, training), **_placement(start))
                return Trained(done.module, done.tokenizer, done.name, log=folder.log(), step=found.get("step", steps))
        run = _Run(recipe["method"], steps, training, folder, resumable=not doubt, plain_steps=plain_steps)
        model = trainable_copy(start, training)
        progress = _take_steps(model, step_loss, run, log or Log(), watch, after_step)
        returned = steps if watch is None else _go_back(model, steps, progress, watch, folder)
        module = without_adapter(model.module, training.seed) if training.lora_rank else model.module
        module.requires_grad_(True).eval()
        module.config.name_or_path = module.name_or_path = "" if folder is None else str(folder.path)
        table = progress.log.table()
        if folder is not None:
            folder.finish(module, start.tokenizer, table, record | {"step": returned})
    name = module.name_or_path or f"{start.name} ({recipe['method']})"
    return Trained(module, start.tokenizer, name, log=table, step=returned)


def _take_steps(
    model: Model, step_loss: StepLoss, run: _Run, log: Log, watch: Watch | None, after_step: AfterStep | None
) -> Progress:
    steps, training, folder = run.steps, run.training, run.folder
    parameters = {name: p for name, p in model.module.named_parameters() if p.requires_grad}
    optimizer = _optimizer(list(parameters.values()), training, run.plain_steps)
    progress = Progress(dict(parameters), optimizer, log, best={})
    first = 0 if folder is None else folder.restore(progress)
    if watch is not None and first == 0:
        _check(model, 0, steps, progress, watch, folder)
    warm_up = max(1, steps // 20)
    mixed = training.mixed_precision and _can_mix_precision(model.device)
    # A weight that was cast under a loss's own no_grad must not be reused where its gradient is needed.
    precision = torch.autocast(model.device.type, torch.bfloat16, cache_enabled=False) if mixed else nullcontext()
    saved = time.monotonic()
    with tqdm(range(first, steps), desc=run.method, initial=first, total=steps, delay=2, leave=None) as bar:
        for step in bar:
            share = min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))
            optimizer.param_groups[0]["lr"] = training.learning_rate * (1 if run.plain_steps else share)
            with torch.enable_grad():
                with precision, lean.recomputing(model) if training.lean else nullcontext():
                    loss = step_loss(model, step)
                if not loss.isfinite():
                    raise UnfitModel(f"the loss is not finite at step {step} of {run.method}: lower the learning rate")
                loss.backward()
            if not run.plain_steps:
                nn.utils.clip_grad_norm_(parameters.values(), 1.0)
            if training.lean:
                lean.step_in_float32(optimizer, [training.seed, step])
            else:
                optimizer.step()
            optimizer.zero_grad()
            progress.log.add(step + 1, loss=loss.item())
            bar.set_postfix(loss=f"{loss.item():.3f}", refresh=False)
            if after_step is not None:
                after_step(model, step + 1)
            if watch is not None and step + 1 in watch.plan.checked_steps(steps):
                _check(model, step + 1, steps, progress, watch, folder)
            if folder is not None and run.resumable and _is_due(progress, time.monotonic() - saved):
                folder.save_progress(progress, step + 1)
                saved = time.monotonic()
    return progress


def _optimizer(weights: list[Any], training: Training, plain_steps: bool) -> torch.optim.Optimizer:
    if plain_steps:
        return torch.optim.SGD(weights, lr=training.learning_rate)
    if training.lean and not training.lora_rank:
        return lean.adafactor(weights, training.learning_rate)
    return torch.optim.Adam(weights, lr=training.learning_rate, betas=(0.9, 0.99), fused=True)


def _placement(model: Model) -> dict[str, Any]:
    """The arguments that load another model onto the same devices."""
    spread = getattr(model.module, "hf_device_map", None) or {}
    return {"device_map": spread} if len(set(spread.values())) > 1 else {"device": model.device}


def _is_due(progress: Progress, seconds: float) -> bool:
    if seconds < _CHECKPOINT_SECONDS:
        return False
    return seconds >= _CHECKPOINT_SECONDS * sum(t.nbytes for t in progress.tensors().values()) / _CHECKPOINT_BYTES


def _doubt(start: Model, recipe: dict[str, Any], folder: RunFolder) -> str:
    """Why a run cannot be resumed or reused, if so: nothing shows that hooks, or a loss with no key, are the same."""
    hooked = is_hooked(start.module)
    if hooked and is_rewired(start.module):
        raise ValueError("a model with TransformerLens hooks cannot be saved: train it without `out`")
    if hooked:
        warnings.warn(f"{folder.path} gets the weights without the hooks, and the run cannot be resumed", stacklevel=4)
        return "Vestige cannot tell whether the model's hooks have changed"
    if "loss" in recipe and recipe["loss"] is None:
        doubt = f"without a `cache_key` on it, Vestige cannot tell whether the loss {recipe['method']!r} has changed"
        if not folder.is_claimed:
            warnings.warn(f"{doubt}, so the run in {folder.path} cannot be resumed or reused", stacklevel=4)
        return doubt
    return ""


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
    folder.save_step(without_adapter(deep_copy(model.module), step) if adapted else model.module, model.tokenizer, step)
