"""A training run's folder: its record, what resumes it, its checkpoints and its log.

A finished run is an ordinary Hugging Face folder. Its `vestige-training.json` holds `format`, the starting model's
fingerprint, a hash of the data, the settings, and `finished`. It may also have the `step` that the weights come from,
`keep`, `checkpoints` and `checks`, and in `check` a hash of the questions. For a loss of your own, `loss` is a hash of
its name, its `cache_key` and its options. If it has none, or the model has hooks, nothing shows that a later run is the
same, so a folder that holds weights is refused: open it with `vg.load`, or use another.

All is written in the hidden folder `.checkpoint.partial/`, which the next run clears after a kill. The finished model
waits in `.vestige-next-model/` until it is moved into place.

- `vestige-log.csv`: Each step's losses, and the accuracies where they were checked. A folder without it opens with an
  empty log.
- `vestige-log.png`: The log's plot, if any answers were checked.
- `checkpoint-<step>/`: A saved step, as a Hugging Face folder, with the receipt `.checkpoint.vestige`. One that holds
  any other file is never replaced or removed.
- `vestige-checkpoint.pending`: Until the run ends, a safetensors file of the step, the trained weights, the optimiser's
  state, and the best weights so far. Its metadata has the log.
"""

import json
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from vestige.activations.files.atomic import WriteError, remove_abandoned, replacing
from vestige.activations.files.hashing import checksum, digest
from vestige.activations.files.ownership import check_writable, is_among, read_receipt, working_in, write_receipt
from vestige.activations.loading.checkpoints import TRAINING_RECORD
from vestige.unlearning.log import Log, draw_log

_PENDING = "vestige-checkpoint.pending"  # safetensors, under a name that is never taken for the model's weights
_LOG = "vestige-log.csv"
_PLOT = "vestige-log.png"
_SCRATCH = ".checkpoint.partial"
_FINISHED = ".vestige-next-model"  # where the trained model waits until all of it is written
_RECEIPT = ".checkpoint.vestige"
_OUTCOME = ("step", "finished")  # the rest of a record says which run it is
_STEP = re.compile(r"checkpoint-\d+")
_MODEL_FILE = re.compile(
    r"(?:(?:generation_|adapter_|tokenizer_)?config|tokenizer)\.json|chat_template\.jinja|vestige-log\.(?:csv|png)"
    r"|model(?:-\d+-of-\d+)?\.safetensors(?:\.index\.json)?"
)


@dataclass
class Progress:
    """All that changes as a run goes on. `best` holds the trained weights of the step that is to be kept."""

    parameters: dict[str, Tensor]
    optimizer: torch.optim.Optimizer
    log: Log
    best: dict[str, Tensor]

    def tensors(self) -> dict[str, Tensor]:
        tensors = {f"best/{name}": weight for name, weight in self.best.items()}
        for name, parameter in self.parameters.items():
            tensors[f"weight/{name}"] = parameter.detach()
            for key, value in self.optimizer.state[parameter].items():
                tensors[f"{key}/{name}"] = torch.as_tensor(value)
        return tensors


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_claimed(self) -> bool:
        return (self.path / TRAINING_RECORD).is_file()

    @property
    def _has_weights(self) -> bool:
        """Whether a run has got far enough to leave anything of worth."""
        left = [self.path / _PENDING, self.path / _FINISHED, *self.path.glob("checkpoint-*")]
        return self.is_claimed and (self._record()["finished"] or any(path.exists() for path in left))

    @contextmanager
    def claimed(self, record: dict[str, Any], doubt: str = "") -> Iterator[dict[str, Any]]:
        """Hold the folder for this run, and yield its record, which says whether the run has `finished`.

        A `doubt` says why the record cannot show that a run in the folder is the same as this one.
        """
        has_leftovers = any((self.path / name).exists() for name in (_PENDING, _SCRATCH, _FINISHED))
        if has_leftovers and os.access(self.path, os.W_OK):
            with working_in(self.path):
                self._settle()
        self._check(record, doubt)
        if self.is_claimed and self._record()["finished"]:
            yield self._record()  # nothing is written, so any number of runs may load it
            return
        check_writable(self.path)
        with working_in(self.path):
            self._settle()
            self._check(record, doubt)  # again, since another run may have come between
            if not self.is_claimed:
                self._write_record(self.path, record | {"finished": False})
            elif not self._record()["finished"]:
                self._check_names()
            yield self._record()

    def _check(self, record: dict[str, Any], doubt: str) -> None:
        """Refuse a folder that holds anything but the run with this `record`."""
        if not self.is_claimed:
            if self.path.exists() and any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise FileExistsError(f"{self.path} holds something else: train into a new or empty folder")
            return
        stored = self._record()
        remedy = "delete it, or use another folder"
        if stored["finished"]:
            remedy = f"open it with vg.load, {remedy}"
        if doubt and self._has_weights and stored.get("start") == record["start"]:
            raise FileExistsError(f"{self.path} holds a run, and {doubt}: {remedy}")
        for key in record | stored:
            if key not in _OUTCOME and not _agree(stored, record, key):
                raise FileExistsError(f"{self.path} holds a run with another {key!r}: {remedy}")

    def _check_names(self) -> None:
        """Since the run was stopped, a file may have been put where it is going to write."""
        for path in sorted(self.path.iterdir()):
            if _MODEL_FILE.fullmatch(path.name) or (_STEP.fullmatch(path.name) and not (path / "config.json").exists()):
                raise FileExistsError(f"{path} is in the way of the run in that folder: move it, and run this again")

    def finish(self, module: Any, tokenizer: Any, log: pd.DataFrame, record: dict[str, Any]) -> None:
        """Write the trained model and its log. A kill leaves all of it or none."""
        with self._scratch() as scratch:
            module.save_pretrained(scratch)
            tokenizer.save_pretrained(scratch)
            log.to_csv(scratch / _LOG, index=False)
            if "forget_accuracy" in log:
                from matplotlib.figure import Figure

                figure = Figure(layout="constrained")
                draw_log(figure, log, record["step"])
                figure.savefig(scratch / _PLOT, dpi=300)
            self._write_record(scratch, record | {"finished": True})
            scratch.rename(self.path / _FINISHED)
        self._settle()

    def _settle(self) -> None:
        """Move a finished model into place, its record last, and clear away what a killed run left."""
        if not self.is_claimed:
            remove_abandoned(self.path)
            return
        waiting = self.path / _FINISHED
        if (waiting / TRAINING_RECORD).is_file():
            names = {path.name for path in waiting.iterdir()} - {TRAINING_RECORD}
            taken = [self.path / name for name in sorted(names) if os.path.lexists(self.path / name)]
            if taken:
                raise FileExistsError(f"{taken[0]} is in the way of the trained model: move it, and run this again")
            # Until it has a config, nothing takes the folder for a model.
            for name in (*sorted(names, key=lambda name: name == "config.json"), TRAINING_RECORD):
                (waiting / name).replace(self.path / name)
        for name in (_FINISHED, _SCRATCH):
            shutil.rmtree(self.path / name, ignore_errors=True)
        remove_abandoned(self.path)
        if self._record()["finished"]:
            (self.path / _PENDING).unlink(missing_ok=True)

    @contextmanager
    def _scratch(self) -> Iterator[Path]:
        """A hidden folder to write in. It also takes the scratch files of safetensors, which a kill would leave."""
        scratch = self.path / _SCRATCH
        try:
            scratch.mkdir()
            yield scratch
        except (SafetensorError, OSError) as error:
            raise WriteError(f"cannot write to {self.path}: {getattr(error, 'strerror', None) or error}") from error
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def log(self) -> pd.DataFrame:
        path = self.path / _LOG
        return pd.read_csv(path, engine="pyarrow") if path.is_file() else pd.DataFrame()

    def save_step(self, module: Any, tokenizer: Any, step: int) -> None:
        """Write a checkpoint whole, so that an audit never meets half of one. A resumed run may write one again."""
        place = self.path / f"checkpoint-{step}"
        if not self._may_remove(place):
            return
        with self._scratch() as scratch:
            new = scratch / "new"
            module.save_pretrained(new)
            tokenizer.save_pretrained(new)
            write_receipt(new / _RECEIPT, [checksum(path) for path in new.rglob("*") if path.is_file()])
            if place.exists():
                place.rename(scratch / "old")
            new.rename(place)

    def remove_step(self, step: int) -> None:
        place = self.path / f"checkpoint-{step}"
        if place.exists() and self._may_remove(place):
            with self._scratch() as scratch:
                place.rename(scratch / "old")

    @staticmethod
    def _may_remove(place: Path) -> bool:
        if not os.path.lexists(place):
            return True
        written = read_receipt(place / _RECEIPT)
        files = [path for path in place.rglob("*") if not path.is_dir() and path != place / _RECEIPT]
        if written and all(is_among(path, written) for path in files):
            return True
        warnings.warn(f"{place} may hold files that Vestige did not write, so it is left as it is", stacklevel=2)
        return False

    def save_progress(self, progress: Progress, step: int) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in progress.tensors().items()}
        tensors["step"] = torch.tensor(step)
        with self._scratch() as scratch:
            with replacing(scratch / _PENDING) as file:
                save_file(tensors, file, metadata={"log": json.dumps(progress.log.rows)})
            (scratch / _PENDING).replace(self.path / _PENDING)

    def restore(self, progress: Progress) -> int:
        """Load what a stopped run left, if anything, and return the number of steps that it took."""
        path = self.path / _PENDING
        if not path.is_file():
            return 0
        tensors = load_file(path)
        for label, tensor in tensors.items():
            kind, _, name = label.partition("/")
            if kind == "weight":
                progress.parameters[name].data.copy_(tensor)
            elif kind == "best":
                progress.best[name] = tensor.clone()
            elif name:  # `load_state_dict` would round the state to a 16-bit weight's precision
                weight = progress.parameters[name]
                progress.optimizer.state[weight][kind] = tensor.to(weight.device, copy=True)
        with safe_open(path, "pt") as file:
            rows = json.loads((file.metadata() or {}).get("log", "{}"))
        progress.log.rows = {int(step): row for step, row in rows.items()}
        return int(tensors["step"])

    def _record(self) -> dict[str, Any]:
        path = self.path / TRAINING_RECORD
        with suppress(ValueError):
            record = json.loads(path.read_text(encoding="utf-8"))
            if isinstance(record, dict) and "finished" in record:
                return record
        raise FileExistsError(f"{path} is not the record of a run: train into a new or empty folder")

    @staticmethod
    def _write_record(folder: Path, record: dict[str, Any]) -> None:
        with replacing(folder / TRAINING_RECORD) as scratch:
            scratch.write_text(json.dumps(record, indent=1), encoding="utf-8")


def _agree(stored: dict[str, Any], record: dict[str, Any], key: str) -> bool:
    """A key that is missing counts as None, but for `loss`: there None stands for a user's loss with no `cache_key`."""
    if key == "loss" and (key in stored) != (key in record):
        return False
    return digest(stored.get(key)) == digest(record.get(key))
