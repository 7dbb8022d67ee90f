"""Do work on a Ray cluster, a task a model. Ray does the scheduling, and retries a task whose worker died.

The original is measured first, and then each other checkpoint is one Ray task. If an analysis needs the original beside
each model, every task loads the original too. A task asks for a GPU if the cluster has any, or for all of a node's GPUs
with `device_map`. With `device="cuda"` it asks for one even before a GPU node is up. If its worker dies it is retried
three times, after which the model is `failed`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from vestige.activations.loading.checkpoints import Checkpoint
from vestige.activations.loading.devices import named_device
from vestige.activations.loading.faults import UnreadableModel
from vestige.activations.loading.models import Loader
from vestige.analyses.models.specs import ModelSpec

_RETRIES = 3
_WORKER_BYTES = 3 << 29  # the libraries, and the working arrays


def library() -> Any:
    try:
        import ray
    except ImportError as error:
        raise ValueError("a cluster needs the `ray` package: pip install ray") from error
    return ray


@dataclass(frozen=True)
class Cluster:
    ray: Any
    loader: Loader

    @contextmanager
    def running(
        self, work: Callable[[ModelSpec], Any], specs: Sequence[ModelSpec], beside: Sequence[ModelSpec] = ()
    ) -> Iterator[Iterator[tuple[ModelSpec, Callable[[], Any]]]]:
        """Start the work on each model. Yields each spec as it ends, with what returns its result or raises its error.

        `beside` are the models that every task loads as well.
        """
        shared = self.ray.put(work)
        remote = self.ray.remote(max_retries=_RETRIES)(_task)
        pending: dict[Any, ModelSpec] = {}

        def ended() -> Iterator[tuple[ModelSpec, Callable[[], Any]]]:
            while pending:
                (ready,), _ = self.ray.wait(list(pending))
                spec = pending.pop(ready)
                yield spec, partial(_result, self.ray, ready, spec)

        try:
            for spec in specs:
                checkpoints = [Checkpoint.named(str(one.source)) for one in (spec, *beside)]
                needs = _needs(self.ray.nodes(), self.loader, checkpoints)
                pending[remote.options(name=spec.name, **needs).remote(shared, spec.by_its_files())] = spec
            yield ended()
        finally:
            for left in pending:
                self.ray.cancel(left)


@contextmanager
def connected(address: str, loader: Loader) -> Iterator[Cluster]:
    """A connection that the caller already has is used, and left open."""
    ray = library()
    with ExitStack() as stack:
        if not ray.is_initialized():
            options = {"include_dashboard": False} if address == "local" else {}
            ray.init(address, logging_level="warning", **options)
            stack.callback(ray.shutdown)
        yield Cluster(ray, loader)


def _task(work: Callable[[ModelSpec], Any], spec: ModelSpec) -> Any:
    from transformers.utils import logging

    logging.disable_progress_bar()
    return work(spec)


def _result(ray: Any, ready: Any, spec: ModelSpec) -> Any:
    try:
        return ray.get(ready)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from error
    except ray.exceptions.RayError as error:
        raise UnreadableModel(f"the cluster could not run {spec.name!r}: {error}") from error


def _needs(nodes: list[dict[str, Any]], loader: Loader, checkpoints: Sequence[Checkpoint]) -> dict[str, Any]:
    """A GPU where there are any, or a node's all for a `device_map`; and memory for the weights in float32."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    with_gpus = [] if str(loader.device) == "cpu" else [node for node in resources if node.get("GPU")]
    gpus = min((node["GPU"] if loader.device_map else 1 for node in with_gpus), default=0)
    if loader.device is not None and named_device(loader.device).type == "cuda":
        gpus = 1  # a cluster that scales itself starts a GPU node only once a task asks for one
    files = [path for checkpoint in checkpoints for path in checkpoint.files()]
    weights = sum(path.stat().st_size for path in files if path.suffix == ".safetensors")
    most = max(node.get("memory", 0) for node in with_gpus or resources)
    memory = _WORKER_BYTES + (0 if gpus else 2 * weights)
    return {"num_cpus": 1, "num_gpus": gpus, "memory": min(most, memory) if most else memory}
