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
from vestige.analyses.models.pool import LoadedModel, ModelPool
from vestige.analyses.models.specs import ModelSpec

_RETRIES = 3
_WORKER_BYTES = 3 << 29  # the libraries, and the working arrays


def library() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ValueError("a cluster needs the `ray` package: pip install ray") from error
    return ray


@contextmanager
def connected(pool: ModelPool, address: str | None) -> Iterator[Callable[..., dict[str, Any]]]:
    """Yield what does the job of `bench.each`. A connection that the caller already has is used, and left open."""
    if address is not None and not any(map(_travels, pool.specs)):
        warnings.warn("`ray` is not used: loaded models, and any under a global hook, are run here", stacklevel=2)
        address = None
    if address is None:
        yield pool.each
        return
    ray = library()
    with ExitStack() as stack:
        if not ray.is_initialized():
            ray.init(address, logging_level="warning", **({"include_dashboard": False} if address == "local" else {}))
            stack.callback(ray.shutdown)
        yield partial(_each, ray, pool)


def _each(
    ray: Any, pool: ModelPool, label: str, work: Callable[[LoadedModel], Any], among: Sequence[ModelSpec]
) -> dict[str, Any]:
    """A model that was given as an object stays where it is."""
    store = pool.store and Path(pool.store).expanduser().absolute()
    bare = replace(pool, specs=[], store=store, loader=replace(pool.loader, bases=None), seen={}, identities={})
    shared = ray.put((bare, work))
    remote = ray.remote(max_retries=_RETRIES)(_task)
    pending = {}
    try:
        for spec in filter(_travels, among):
            checkpoint = Checkpoint.named(str(spec.source))  # a worker has another working directory
            options = _needs(ray.nodes(), pool.loader, checkpoint) | {"name": spec.name}
            pending[remote.options(**options).remote(shared, replace(spec, source=str(checkpoint)))] = spec
        done = pool.each(label, work, [spec for spec in among if spec not in pending.values()])
        for _ in tqdm(range(len(pending)), label, unit="model", delay=2):
            (ready,), _ = ray.wait(list(pending))
            with pool.sparing(spec := pending.pop(ready)):
                done[spec.name], provenance = _result(ray, ready, spec)
                provenance["source"] = str(spec.source)  # as the caller named it; the result holds this same dict
                pool.seen[spec.name] = provenance
        return done
    finally:
        for left in pending:
            ray.cancel(left)


def _travels(spec: ModelSpec) -> bool:
    """Whether a worker can make the same model from its files alone."""
    return in_memory(spec.source) is None and spec.base is None and not globally_hooked()


def _task(shared: tuple[ModelPool, Callable[[LoadedModel], Any]], spec: ModelSpec) -> tuple[Any, dict[str, str]]:
    from transformers.utils import logging

    logging.disable_progress_bar()
    loaded = shared[0].load(spec)
    return shared[1](loaded), loaded.provenance


def _result(ray: Any, ready: Any, spec: ModelSpec) -> Any:
    try:
        return ray.get(ready)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise UnreadableModel(f"the cluster could not run {spec.name!r}: {error}") from error


def _needs(nodes: list[dict[str, Any]], loader: Loader, checkpoint: Checkpoint) -> dict[str, Any]:
    """A GPU where there are any, or a node's all for a `device_map`; and memory for the weights in float32."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    with_gpus = [] if str(loader.device) == "cpu" else [node for node in resources if node.get("GPU")]
    gpus = min((node["GPU"] if loader.device_map else 1 for node in with_gpus), default=0)
    weights = sum(path.stat().st_size for path in checkpoint.files() if path.suffix == ".safetensors")
    most = max(node.get("memory", 0) for node in with_gpus or resources)
    return {"num_cpus": 1, "num_gpus": gpus, "memory": min(most, _WORKER_BYTES + (0 if gpus else 2 * weights))}
