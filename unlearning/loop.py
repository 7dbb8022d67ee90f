"""The one training loop."""

import os
import time
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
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

    With `out`, a stopped run goes on from its last checkpoint, a finished one is only loaded, and one under way is
    refused. `step_loss` may add to the `log`, and a `watch` checks the answers along the way. `plain_steps` are the
    gradient times the learning rate, with no Adam, schedule or clipping.
    """
    run = _Run(recipe["method"], step_loss, steps, training, log or Log(), watch, after_step, plain_steps)
    if out is None:
        if watch is not None:
            watch.check_start()
        return run.trained(start)
    folder = RunFolder(Path(out))
    doubt = _doubt(start, recipe, folder)
    if watch is not None and not folder.is_claimed:
        watch.check_start()  # before the folder is claimed for a run that cannot be made
    record = plain_data({"format": _FORMAT, "start": fingerprint(start), "training": recorded(training), **recipe})
    with folder.claimed(record, doubt) as stored:
        if stored["finished"]:
            done = load(folder.path, dtype=training_dtype(start, training), **_placement(start))
            return Trained(done.module, done.tokenizer, done.name, log=folder.log(), step=stored.get("step", steps))
        trained = replace(run, folder=folder, resumable=not doubt).trained(start)
        folder.finish(trained.module, start.tokenizer, trained.log, record | {"step": trained.step})
    return trained


@dataclass(frozen=True)
class _Run:
    """The steps of a run. Its fields are the arguments of `train`."""

    method: str
    step_loss: StepLoss
    steps: int
    training: Training
    log: Log
    watch: Watch | None
    after_step: AfterStep | None
    plain_steps: bool
    folder: RunFolder | None = None
    resumable: bool = False

    def trained(self, start: Model) -> Trained:
        model = trainable_copy(start, self.training)
        progress = self._take_steps(model)
        kept = self._go_back(model, progress)
        module = model.module
        if self.training.lora_rank:
            module = without_adapter(module, self.training.seed)
        module.requires_grad_(True).eval()
        place = "" if self.folder is None else str(self.folder.path)
        module.config.name_or_path = place
        module.name_or_path = place
        name = place or f"{start.name} ({self.method})"
        return Trained(module, start.tokenizer, name, log=progress.log.table(), step=kept)

    def _take_steps(self, model: Model) -> Progress:
        parameters = {name: weight for name, weight in model.module.named_parameters() if weight.requires_grad}
        optimizer = _optimizer(list(parameters.values()), self.training, self.plain_steps)
        progress = Progress(parameters, optimizer, self.log, best={})
        first = 0 if self.folder is None else self.folder.restore(progress)
        if first == 0:
            self._check(model, progress, 0)
        precision = _precision(model.device, self.training.mixed_precision)
        saved_at = time.monotonic()
        steps = range(first, self.steps)
        with tqdm(steps, desc=self.method, initial=first, total=self.steps, delay=2, leave=None) as bar:
            for step in bar:
                loss = self._backward(model, step, precision)
                self._update(progress, step)
                taken = step + 1
                progress.log.add(taken, loss=loss)
                bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                if self.after_step is not None:
                    self.after_step(model, taken)
                self._check(model, progress, taken)
                if self.folder is not None and self.resumable and _is_due(progress, time.monotonic() - saved_at):
                    self.folder.save_progress(progress, taken)
                    saved_at = time.monotonic()
        return progress

    def _backward(self, model: Model, step: int, precision: AbstractContextManager[Any]) -> float:
        """Leave the gradients of a step's loss on the weights, and return the loss."""
        recomputing = lean.recomputing(model) if self.training.lean else nullcontext()
        with torch.enable_grad():
            with precision, recomputing:
                loss = self.step_loss(model, step)
            if not loss.isfinite():
                raise UnfitModel(f"the loss is not finite at step {step} of {self.method}: lower the learning rate")
            loss.backward()
        return loss.item()

    def _update(self, progress: Progress, step: int) -> None:
        optimizer = progress.optimizer
        if not self.plain_steps:
            optimizer.param_groups[0]["lr"] = self.training.learning_rate * _schedule(step, self.steps)
            nn.utils.clip_grad_norm_(progress.parameters.values(), 1.0)
        if self.training.lean:
            lean.step_in_float32(optimizer, [self.training.seed, step])
        else:
            optimizer.step()
        optimizer.zero_grad()

    def _check(self, model: Model, progress: Progress, taken: int) -> None:
        """At the start and at the watch's steps: check the answers, hold the best weights, and save any checkpoint."""
        watch = self.watch
        if watch is None or taken not in (0, *watch.plan.checked_steps(self.steps)):
            return
        watch.check(progress.log, taken, model)
        if watch.plan.keep is not None and watch.best_step(progress.log) == taken:
            progress.best = {name: weight.detach().to("cpu", copy=True) for name, weight in progress.parameters.items()}
        if self.folder is not None and taken in watch.plan.saved_steps(self.steps):
            _save_step(model, taken, self.folder)

    def _go_back(self, model: Model, progress: Progress) -> int:
        """Put back the weights of the step to keep. Among the checkpoints, it takes the place of the nearest."""
        watch = self.watch
        if watch is None or watch.plan.keep is None:
            return self.steps
        kept = watch.best_step(progress.log)
        for name, weight in progress.best.items():
            progress.parameters[name].data.copy_(weight)
        saved = watch.plan.saved_steps(self.steps)
        if self.folder is not None and saved and kept not in (0, *saved):
            _save_step(model, kept, self.folder)
            replaceable = saved[:-1] or saved  # the last step stays, unless it is the only one
            self.folder.remove_step(min(replaceable, key=lambda step: abs(step - kept)))
        return kept


def _schedule(step: int, steps: int) -> float:
    """The share of the learning rate at a step: a warm-up over 5% of the run, and then a linear decay."""
    warm_up = max(1, steps // 20)
    return min((step + 1) / warm_up, (steps - step) / (steps - warm_up + 1))


def _precision(device: torch.device, mixed: bool) -> AbstractContextManager[Any]:
    if not mixed:
        return nullcontext()
    if not _has_bfloat16(device):
        warnings.warn(f"this {device.type} has no bfloat16 arithmetic, so training is in float32", stacklevel=6)
        return nullcontext()
    # A weight that was cast under a loss's own no_grad must not be reused where its gradient is needed.
    return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)


def _has_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":
        return any(present for name, present in torch.cpu.get_capabilities().items() if name.endswith("bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def _optimizer(weights: list[Any], training: Training, plain_steps: bool) -> torch.optim.Optimizer:
    if plain_steps:
        return torch.optim.SGD(weights, lr=training.learning_rate)
    if training.lean and not training.lora_rank:
        return lean.adafactor(weights, training.learning_rate)
    return torch.optim.Adam(weights, lr=training.learning_rate, betas=(0.9, 0.99), fused=True)


def _placement(model: Model) -> dict[str, Any]:
    """The arguments that load another model onto the same devices."""
    spread = getattr(model.module, "hf_device_map", None) or {}
    if len(set(spread.values())) > 1:
        return {"device_map": spread}
    return {"device": model.device}


def _is_due(progress: Progress, seconds: float) -> bool:
    if seconds < _CHECKPOINT_SECONDS:
        return False
    size = sum(tensor.nbytes for tensor in progress.tensors().values())
    return seconds >= _CHECKPOINT_SECONDS * size / _CHECKPOINT_BYTES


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


def _save_step(model: Model, step: int, folder: RunFolder) -> None:
    module = model.module
    if hasattr(module, "merge_and_unload"):
        module = without_adapter(deep_copy(module), step)
    folder.save_step(module, model.tokenizer, step)
