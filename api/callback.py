"""Audit a model while a transformers Trainer unlearns it."""

import copy
import inspect
import random
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate.utils import broadcast_object_list
from transformers import Trainer, TrainerCallback
from transformers.integrations import is_deepspeed_zero3_enabled

from vestige.activations.loading.faults import ModelFault
from vestige.activations.loading.models import Source
from vestige.analyses.audit.tabulate import DOUBTS
from vestige.analyses.measuring.probing import Measured
from vestige.analyses.models.specs import ModelSpec
from vestige.analyses.results.audit import Audit
from vestige.analyses.results.provenance import Provenance
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up
from vestige.analyses.run.turns import Start, Turns, Work
from vestige.suites.questions.files.items import read_items

_RUN = "training"
_VERDICTS = ("collapsed", "intact", "inconclusive", "hidden", "imprinted", "no_trace")
_LOGGED = {
    "trace": "vestige/trace",
    "trace_low": "vestige/trace_low",
    "trace_high": "vestige/trace_high",
    "said": "vestige/answer_accuracy",
    "retain_said": "vestige/retention",
}


class AuditCallback(TrainerCallback):
    """Audit the model every so many steps, and log the result through the Trainer's own logging.

    It logs `vestige/trace`, `vestige/trace_low` and `vestige/trace_high`, and the shares of the forget and the retain
    answers that are given, as `vestige/answer_accuracy` and `vestige/retention`. Step 0 is the original.

    Watching changes no weight, random state or mode. Of several processes, the first one audits while the others wait,
    so each must hold the whole model. Every audit is another chance of a wrong verdict: after stopping at one, confirm
    it on other items.

    Examples
    --------
    >>> watch = vg.AuditCallback(forget=forget, retain=retain, reference=reference, every=20, stop_at="no_trace")
    >>> trainer.add_callback(watch)  # doctest: +SKIP
    """

    @takes_settings(without=("out", "store", "backend", "device", "device_map", "dtype", "ray"))
    def __init__(
        self,
        *,
        every: int = 50,
        stop_at: str | Collection[str] = (),
        original: Source | None = None,
        settings: Settings,
    ) -> None:
        """Read the items, so that a fault in them shows at once.

        Parameters
        ----------
        every
            The number of optimiser steps between audits. The last step is audited too.
        stop_at
            A verdict, or several, at which training stops.
        original
            The model before unlearning. By default it is the Trainer's model as training begins, so a run that resumes
            from a checkpoint must give it.
        reference
            A model that never learned the forget items, or a list of such. Each is loaded once, as training begins.
        tokenizer
            By default the Trainer's `processing_class`, or else the model's own.
        """
        if not isinstance(every, Integral) or every < 1:
            raise ValueError(f"`every` must be a whole number of at least 1, got {every!r}")
        self._stop_at: set[str] = {stop_at} if isinstance(stop_at, str) else set(stop_at)
        if unknown := self._stop_at - set(_VERDICTS):
            raise ValueError(f"unknown verdict {min(unknown)!r}: choose from {', '.join(_VERDICTS)}")
        self._every: int = every
        self._original: Source | None = original
        items = {"forget": read_items(settings.forget), "retain": read_items(settings.retain)}
        self._settings: Settings = replace(settings, **items)
        self._steps: _Steps | None = None

    @property
    def audit(self) -> Audit:
        """An audit with a row for each step so far, to print, draw or save. Only the first process has it."""
        if self._steps is None:
            raise ValueError("no step has been audited in this process")
        return self._steps.audit_of(list(self._steps.measured))

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        trainer = _calling_trainer()
        if trainer.is_fsdp_enabled or is_deepspeed_zero3_enabled() or trainer.get_tp_size() > 1:
            raise ValueError(
                "AuditCallback needs the whole model in one process, and FSDP, ZeRO-3 and tensor parallelism split it: "
                "train on one device or with DDP, or save checkpoints and give their folder to `vg.audit`"
            )
        if state.global_step and self._original is None:
            raise ValueError("a run that resumes has lost the model that it began with: give AuditCallback `original`")
        if not state.is_world_process_zero:
            return
        settings = self._settings
        if settings.tokenizer is None:
            processor = kwargs["processing_class"]
            # A tokenizer keeps the padding and truncation of its last call, and is saved with them.
            settings = replace(settings, tokenizer=copy.deepcopy(getattr(processor, "tokenizer", processor)))
        model = kwargs["model"]
        with _random_state_kept(args.device):
            self._steps = _Steps(model if self._original is None else self._original, model, settings)
            before = self._steps.audit_of([0])
        for doubt in self._steps.doubts:
            warnings.warn(doubt, stacklevel=2)
        if not state.global_step:
            _log(before.summary.iloc[0], control)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if state.global_step % self._every and not control.should_training_stop:
            return
        verdict = None
        if state.is_world_process_zero:
            verdict = self._audited(state.global_step, args.device, control)
        [verdict] = broadcast_object_list([verdict])
        if verdict in self._stop_at:
            control.should_training_stop = True

    def _audited(self, step: int, device: torch.device, control: Any) -> str | None:
        assert self._steps is not None
        try:
            with _random_state_kept(device):
                self._steps.measure(step)
                row = self._steps.audit_of([step]).summary.iloc[0]
        except ModelFault as error:
            warnings.warn(f"step {step} could not be audited: {error}", stacklevel=2)
            return None
        _log(row, control)
        return str(row["verdict"])


class _Steps:
    """The audit's first stage, on one model as it changes. The baselines are measured once, and no weights are kept."""

    def __init__(self, original: Source, model: Source, settings: Settings) -> None:
        self._state = set_up(original, {_RUN: model}, settings)
        *baselines, self._spec = self._state.specs
        self._provenance: Provenance = {}
        self._baselines = [self._measured(spec) for spec in baselines]
        original_name = baselines[0].name
        self._provenance[f"{_RUN}/0"] = self._provenance[original_name] | {"role": "unlearned"}
        self.measured = {0: replace(self._baselines[0], name=f"{_RUN}/0", role="unlearned")}
        self.doubts: list[str] = []

    def measure(self, step: int) -> None:
        self.measured[step] = self._measured(replace(self._spec, name=f"{_RUN}/{step}"))

    def _measured(self, spec: ModelSpec) -> Measured:
        state = self._state
        state.pool.identities.clear()  # the pool knows a loaded model as an object, and its weights have changed
        [start] = Turns(state, {}, Work([spec.name], {}), {}).take(spec)
        assert isinstance(start, Start) and start.measurement is not None
        self._provenance[spec.name] = start.identity.provenance(spec.role)
        return Measured(spec.name, spec.role, **start.measurement, twin=spec.twin)

    def audit_of(self, steps: list[int]) -> Audit:
        measured = self._baselines + [self.measured[step] for step in steps]
        provenance = {model.name: self._provenance[model.name] for model in measured}
        audit = self._state.stage.tabulate(measured, provenance)
        self.doubts = audit.record.pop(DOUBTS)
        return replace(audit, summary=audit.summary.assign(run=_RUN, step=steps))


def _log(row: pd.Series, control: Any) -> None:
    """`Trainer.log` takes back a request to log this step's loss, so that is put back."""
    should_log = control.should_log
    _calling_trainer().log({name: float(row[column]) for column, name in _LOGGED.items()})
    control.should_log = should_log


def _calling_trainer() -> Any:
    """A callback is not handed its Trainer, and only `Trainer.log` reaches the history and every reporter."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",) and isinstance(frame.f_locals["self"], Trainer):
            return frame.f_locals["self"]
        frame = frame.f_back
    raise ValueError("AuditCallback must be called by a transformers Trainer")


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """Loading a model can draw random numbers, and so can a user's judge or probe."""
    pythons = random.getstate()
    numpys = np.random.get_state()
    try:
        with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
            yield
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)
