"""Where an audit's time and tokens go. A hook would not do, since it turns packing and the store off."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from vestige.activations import runner
from vestige.activations.generation.stepping import Stepper
from vestige.analyses.readouts.closed_set import ClosedSetProbe
from vestige.analyses.readouts.free_text import Readout
from vestige.analyses.readouts.statement import StatementProbe

_STAGES = {
    "packed pass": [(runner, "forward")],
    "prompts again": [(Stepper, "_run_prompts")],
    "decoding": [(Stepper, "_step"), (Stepper, "_admit")],
    "probes": [(probe, method) for probe in (ClosedSetProbe, Readout, StatementProbe) for method in ("learn", "read")],
}


@contextmanager
def profiling() -> Iterator[Counter[str]]:
    """Seconds and tokens by stage, and `tokens` in all."""
    totals = Counter[str]()
    embed = torch.embedding

    def counted(weight: torch.Tensor, ids: torch.Tensor, *rest: Any) -> torch.Tensor:
        totals["tokens"] += ids.numel()
        return embed(weight, ids, *rest)

    def timed(stage: str, work: Callable[..., Any]) -> Callable[..., Any]:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            tokens = totals["tokens"]
            start = time.perf_counter()
            result = work(*args, **kwargs)
            totals[f"{stage}, seconds"] += time.perf_counter() - start
            totals[f"{stage}, tokens"] += totals["tokens"] - tokens
            return result

        return wrapper

    with ExitStack() as stack:
        stack.enter_context(mock.patch("torch.embedding", counted))
        for stage, places in _STAGES.items():
            for owner, name in places:
                stack.enter_context(mock.patch.object(owner, name, timed(stage, getattr(owner, name))))
        yield totals


def profiled(work: Callable[[Any], Any], profile: dict[str, float]) -> Callable[[Any], Any]:
    """A runner that leaves its last job's totals in `profile`."""

    def run(job: Any) -> Any:
        with profiling() as totals:
            result = work(job)
        profile.clear()
        profile.update({name: round(total, 1) for name, total in totals.items() if total})
        return result

    return run
