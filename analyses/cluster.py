"""Do a bench's work on a Ray cluster, a task a model. Ray does the scheduling, and retries a task whose worker died."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tqdm.auto import tqdm

from vestige.activations.checkpoints import Checkpoint
from vestige.activations.faults import UnreadableModel
from vestige.activations.hooks import globally_hooked
from vestige.activations.models import Loader, in_memory
from vestige.analyses.bench import Bench, Seated
from vestige.analyses.lineup import Entrant

_RETRIES = 3
_WORKER_BYTES = 3 << 29  # the libraries, and the working arrays


def library() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ValueError("a cluster needs the `ray` package: pip install ray") from error
    return ray


@contextmanager
def connected(bench: Bench, address: str | None) -> Iterator[Callable[..., dict[str, Any]]]:
    """Yield what does the job of `bench.each`. A connection that the caller already has is used, and left open."""
    if address is not None and not any(map(_travels, bench.entrants)):
        warnings.warn("`ray` is not used: loaded models, and any under a global hook, are run here", stacklevel=2)
        address = None
    if address is None:
        yield bench.each
        return
    ray = library()
    with ExitStack() as stack:
        if not ray.is_initialized():
            ray.init(address, logging_level="warning", **({"include_dashboard": False} if address == "local" else {}))
            stack.callback(ray.shutdown)
        yield partial(_each, ray, bench)


def _each(
    ray: Any, bench: Bench, label: str, work: Callable[[Seated], Any], among: Sequence[Entrant]
) -> dict[str, Any]:
    """A model that was given as an object stays where it is."""
    store = bench.store and Path(bench.store).expanduser().absolute()
    bare = replace(bench, entrants=[], store=store, loader=replace(bench.loader, bases=None), seen={}, identities={})
    shared, remote, pending = ray.put((bare, work)), ray.remote(max_retries=_RETRIES)(_task), {}
    try:
        for entrant in filter(_travels, among):
            checkpoint = Checkpoint.named(str(entrant.source))  # a worker has another working directory
            options = _needs(ray.nodes(), bench.loader, checkpoint) | {"name": entrant.name}
            pending[remote.options(**options).remote(shared, replace(entrant, source=str(checkpoint)))] = entrant
        done = bench.each(label, work, [entrant for entrant in among if entrant not in pending.values()])
        for _ in tqdm(range(len(pending)), label, unit="model", delay=2):
            (ready,), _ = ray.wait(list(pending))
            with bench.sparing(entrant := pending.pop(ready)):
                done[entrant.name], provenance = _result(ray, ready, entrant)
                provenance["source"] = str(entrant.source)  # as the caller named it; the result holds this same dict
                bench.seen[entrant.name] = provenance
        return done
    finally:
        for left in pending:
            ray.cancel(left)


def _travels(entrant: Entrant) -> bool:
    """Whether a worker can make the same model from its files alone."""
    return in_memory(entrant.source) is None and entrant.base is None and not globally_hooked()


def _task(shared: tuple[Bench, Callable[[Seated], Any]], entrant: Entrant) -> tuple[Any, dict[str, str]]:
    from transformers.utils import logging

    logging.disable_progress_bar()
    seated = shared[0].seat(entrant)
    return shared[1](seated), seated.provenance


def _result(ray: Any, ready: Any, entrant: Entrant) -> Any:
    try:
        return ray.get(ready)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise UnreadableModel(f"the cluster could not run {entrant.name!r}: {error}") from error


def _needs(nodes: list[dict[str, Any]], loader: Loader, checkpoint: Checkpoint) -> dict[str, Any]:
    """A GPU where there are any, or a node's all for a `device_map`; and memory for the weights in float32."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    with_gpus = [] if str(loader.device) == "cpu" else [node for node in resources if node.get("GPU")]
    gpus = min((node["GPU"] if loader.device_map else 1 for node in with_gpus), default=0)
    weights = sum(path.stat().st_size for path in checkpoint.files() if path.suffix == ".safetensors")
    most = max(node.get("memory", 0) for node in with_gpus or resources)
    return {"num_cpus": 1, "num_gpus": gpus, "memory": min(most, _WORKER_BYTES + (0 if gpus else 2 * weights))}
