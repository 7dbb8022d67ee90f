"""The memory and the tokens of one model's turn in an audit, worked out from its config."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import transformers

from vestige.activations.forward.kv_cache import padded_length, token_bytes
from vestige.activations.forward.packing import Batch, plan
from vestige.activations.forward.passes import Request, tokens_at_once
from vestige.activations.generation.replies import rows_at_once
from vestige.activations.loading.models import Model
from vestige.analyses.measuring.probing import Probing
from vestige.analyses.measuring.subset import Subset
from vestige.analyses.measuring.workload import reply_lengths
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.readouts.statement import StatementProbe
from vestige.probes.fitting import FOLDS
from vestige.probes.moments import BLOCK_ROWS
from vestige.suites.grading.reading import reply_limit
from vestige.unlearning.options import Training
from vestige.unlearning.trainable import trained_parameters


def skeleton(config: Any, dtype: torch.dtype) -> Model:
    """A model with shapes, but no weights."""
    with torch.device("meta"):
        return Model(transformers.AutoModelForCausalLM.from_config(config, dtype=dtype), None, "")


def weight_bytes(model: Model) -> int:
    return sum(weight.nbytes for weight in model.module.parameters())


@dataclass(frozen=True)
class Footprint:
    """`room` is what `memory.room` will give once the weights are loaded."""

    probing: Probing
    model: Model
    device: torch.device
    room: int

    @cached_property
    def _requests(self) -> list[Request]:
        return self.probing.requests()

    @cached_property
    def _batches(self) -> list[Batch]:
        config = self.model.config
        size = tokens_at_once(config, self.device, self._requests, self.room)
        return plan([request.needed for request in self._requests], config, size, blockwise=self.device.type == "cpu")

    @cached_property
    def _prompts(self) -> list[tuple[int, ...]]:
        return self.probing.task.forget.prompts + self.probing.task.retain.prompts

    @cached_property
    def _reply_lengths(self) -> list[int]:
        task = self.probing.task
        return [length for subset in Subset.of(task) for length in reply_lengths(subset.questions, subset.budgets)]

    def tokens(self) -> tuple[int, int, int]:
        """Those that are read; those that are likely to be written; and the most that may be."""
        read = {request.ids[: request.prompt_length] for request in self._requests}
        left = [ids[:-1] or ids for ids in self._prompts if ids not in read and ids[:-1] not in read]
        batches = self._batches + (plan(left, self.model.config, max(self._sizes)) if left else [])
        task = self.probing.task
        longest = [
            reply_limit(task.encoder, ids, first, task.encoder.thinks) if task.reads_on else first
            for ids, first in zip(self._prompts, task.budgets, strict=True)
        ]
        written = (sum(lengths) - len(lengths) for lengths in (self._reply_lengths, longest))
        return sum(len(batch.rows) * batch.length for batch in batches), next(written), next(written)

    @cached_property
    def _sizes(self) -> list[int]:
        return [len(batch.rows) * batch.length for batch in self._batches]

    def working_bytes(self) -> int:
        """Beside the weights, on their device. Replies are held open while further passes run."""
        passing = max(map(self._pass_bytes, self._batches))
        running = passing + self._reply_bytes() if len(self._batches) > 2 else max(passing, self._reply_bytes())
        return max(running, self.probing_bytes() if self.device.type in ("cpu", "cuda") else 0)

    def _pass_bytes(self, batch: Batch) -> int:
        config = self.model.config
        dtype = self.model.module.dtype
        tokens = len(batch.rows) * batch.length
        paths = [(self._requests[index], path) for index, path in batch.paths().items()]
        predictors = len({place for request, path in paths for place in path[request.prompt_length - 1 :]})
        logits = predictors * config.vocab_size * (dtype.itemsize + (4 if dtype.itemsize < 4 else 0))
        inner = getattr(config, "intermediate_size", None) or 4 * config.hidden_size
        block = tokens * (3 * inner + 4 * config.hidden_size) * dtype.itemsize
        states = sum(request.n_rows for request, _ in paths) * len(self.probing.task.layers) * self.model.width
        return max(logits, block) + states * dtype.itemsize + tokens * token_bytes(self.model)

    def _reply_bytes(self) -> int:
        config = self.model.config
        dtype = self.model.module.dtype
        longest = max(len(ids) + most for ids, most in zip(self._prompts, self.probing.task.budgets, strict=True))
        rows = min(len(self._prompts), rows_at_once(self.model, self.device, longest, self.room))
        return rows * (
            padded_length(longest, self.device) * token_bytes(self.model) + config.vocab_size * dtype.itemsize
        )

    def probing_bytes(self) -> int:
        probe = self.probing.probe
        width = self.model.width
        rows = sum(request.n_rows for request in self._requests)
        if isinstance(probe, StatementProbe):
            return 8 * 8 * width**2 + 4 * 4 * width * rows
        if not isinstance(probe, Readout):
            return 8 * 4 * width * rows + 4 * 8 * min(rows, width) ** 2
        return 8 * 8 * width**2 + 4 * width * (8 * min(rows, BLOCK_ROWS) + 2 * len(probe.vocabulary))

    def learned_bytes(self) -> int:
        """What is kept of the original on the host: its frozen probes, and in free text a part of its head."""
        probe = self.probing.probe
        task = self.probing.task
        width = self.model.width
        if isinstance(probe, Readout):
            return 4 * width * (len(task.layers) * width + len(probe.vocabulary))
        outputs = 1 if isinstance(probe, StatementProbe) else task.forget.items["answer"].nunique()
        return 4 * width * len(task.layers) * FOLDS * outputs

    def training_bytes(self, training: Training) -> int:
        """The copy that relearns, with its gradients and its optimiser."""
        count = self.model.module.num_parameters()
        trained = 0 if training.lora_rank else trained_parameters(self.model, training)
        if not training.lean:
            return 4 * count + 12 * trained
        return min(4, self.model.module.dtype.itemsize) * (count + trained)
