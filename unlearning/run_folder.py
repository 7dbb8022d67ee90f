"""A training run's folder: its record, what resumes it, its checkpoints and its log. See docs/formats.md."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from vestige.activations.checkpoints import TRAINING_RECORD
from vestige.activations.files import replacing
from vestige.activations.hashing import digest
from vestige.unlearning.log import Log, draw_log

_PENDING = "vestige-checkpoint.pending"  # safetensors, under a name that is never taken for the model's weights
_LOG = "vestige-log.csv"
_PLOT = "vestige-log.png"


@dataclass
class Progress:
    """All that changes as a run goes on. `best` holds the trained weights of the step that is to be kept."""

    parameters: dict[str, Tensor]
    optimizer: torch.optim.Optimizer
    log: Log
    best: dict[str, Tensor]

    def tensors(self) -> dict[str, Tensor]:
        found = {f"best/{name}": weight for name, weight in self.best.items()}
        for name, parameter in self.parameters.items():
            found[f"weight/{name}"] = parameter.detach()
            found |= {f"{key}/{name}": torch.as_tensor(value) for key, value in self.optimizer.state[parameter].items()}
        return found


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def is_claimed(self) -> bool:
        return (self.path / TRAINING_RECORD).is_file()

    def claim(self, record: dict[str, Any]) -> dict[str, Any]:
        """Take the folder for this run, and return its record, which says whether the run has `finished`."""
        if not self.is_claimed:
            if self.path.exists() and any(not path.name.startswith(".") for path in self.path.iterdir()):
                raise FileExistsError(f"{self.path} holds something else: train into a new or empty folder")
            self._write_record(record | {"finished": False})
        found = json.loads((self.path / TRAINING_RECORD).read_text(encoding="utf-8"))
        for key in (*record, "keep", "check", "checkpoints", "checks"):
            if digest(found.get(key)) != digest(record.get(key)):
                raise FileExistsError(f"{self.path} holds a run with another {key!r}: delete it, or use another folder")
        return found

    def finish(self, module: Any, tokenizer: Any, log: pd.DataFrame, record: dict[str, Any]) -> None:
        module.save_pretrained(self.path)
        tokenizer.save_pretrained(self.path)
        with replacing(self.path / _LOG) as scratch:
            log.to_csv(scratch, index=False)
        if "forget_accuracy" in log:
            from matplotlib.figure import Figure

            figure = Figure(layout="constrained")
            draw_log(figure, log, record["step"])
            with replacing(self.path / _PLOT) as scratch:
                figure.savefig(scratch, format="png", dpi=300)
        self._write_record(record | {"finished": True})
        (self.path / _PENDING).unlink(missing_ok=True)

    def log(self) -> pd.DataFrame:
        path = self.path / _LOG
        return pd.read_csv(path, engine="pyarrow") if path.is_file() else pd.DataFrame()

    def save_step(self, module: Any, tokenizer: Any, step: int) -> None:
        """It is written under a hidden name, so that an audit never meets half a checkpoint."""
        scratch = self.path / ".checkpoint.partial"
        shutil.rmtree(scratch, ignore_errors=True)
        module.save_pretrained(scratch)
        tokenizer.save_pretrained(scratch)
        self.remove_step(step)
        scratch.rename(self.path / f"checkpoint-{step}")

    def remove_step(self, step: int) -> None:
        shutil.rmtree(self.path / f"checkpoint-{step}", ignore_errors=True)

    def save_progress(self, progress: Progress, step: int) -> None:
        tensors = {name: tensor.contiguous() for name, tensor in progress.tensors().items()}
        tensors["step"] = torch.tensor(step)
        with replacing(self.path / _PENDING) as scratch:
            save_file(tensors, scratch, metadata={"log": json.dumps(progress.log.rows)})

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

    def _write_record(self, record: dict[str, Any]) -> None:
        with replacing(self.path / TRAINING_RECORD) as scratch:
            scratch.write_text(json.dumps(record, indent=1), encoding="utf-8")
