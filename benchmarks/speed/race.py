"""Time Vestige beside its peers, once their outputs are known to agree."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from tqdm.auto import tqdm

OURS = "Vestige"


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = work()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


@dataclass(frozen=True)
class Race:
    """Each runner is given a job. `agree` takes a peer's output and Vestige's, and raises if they differ."""

    work: str
    runners: dict[str, Callable[[Any], Any]]
    agree: Callable[[Any, Any], None]
    trial: Any  # a small job, which also warms each runner up. A long job may do without.
    job: Any
    target: float
    repeats: int = 2
    outputs: dict[str, Any] = field(default_factory=dict)  # each runner's, once it has run

    def run(self) -> dict[str, Any]:
        """Vestige and the fastest peer take turns to run `repeats` times in all, and each keeps its best time."""
        if self.trial is not None:
            self._check({name: runner(self.trial) for name, runner in self.runners.items()})
        seconds = {}
        outputs = self.outputs
        for name in tqdm(self.runners, self.work, leave=False):
            seconds[name], outputs[name] = timed(lambda name=name: self.runners[name](self.job))
        self._check(outputs)
        for name in [OURS, _fastest(seconds)] * (self.repeats - 1):
            seconds[name] = min(seconds[name], timed(lambda name=name: self.runners[name](self.job))[0])
        ratio = seconds[_fastest(seconds)] / seconds[OURS]
        return {"work": self.work, "seconds": seconds, "ratio": ratio, "target": self.target}

    def _check(self, outputs: dict[str, Any]) -> None:
        for name, output in outputs.items():
            try:
                self.agree(output, outputs[OURS])
            except AssertionError as error:
                raise SystemExit(f"{self.work}: {name} and {OURS} disagree. {error}") from error


def _fastest(seconds: dict[str, float]) -> str:
    return min((name for name in seconds if name != OURS), key=seconds.__getitem__)


def line(row: dict[str, Any]) -> str:
    """A race's result as a row of a Markdown table."""
    times = ", ".join(f"{name} {seconds:.3g}" for name, seconds in row["seconds"].items())
    rest = {name: value for name, value in row.items() if name not in ("work", "seconds", "ratio", "target")}
    return f"| {row['work']} | {times} | {row['ratio']:.2f} | {row.get('target', '')} | {rest or ''} |"
