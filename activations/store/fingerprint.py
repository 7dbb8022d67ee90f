"""Content hashes: of a tensor and of a whole model."""

import json
import uuid
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from vestige.activations.files.hashing import checksum, digest
from vestige.activations.forward.edits import active
from vestige.activations.loading.hooks import is_hooked
from vestige.activations.loading.models import Model

EDITED = " (edited)"
HOOKED = " (hooked)"
# Config entries that saving or moving a model changes, and that have no bearing on what it computes.
_INCIDENTAL = {"_name_or_path", "architectures", "dtype", "transformers_version", "use_cache"}


def tensor_digest(tensor: Tensor) -> str:
    flat = tensor.detach().cpu().contiguous().reshape(-1)
    # With one element or none, a tensor counts as contiguous whatever its stride, but cannot be viewed as bytes.
    return checksum(flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().data)


def fingerprint(model: Model) -> str:
    """A hash of the weights, the config and the state of any adapters; not of where they came from.

    It is taken afresh each time, because weights can be changed in place without any sign of it. What a hook or an
    edit does cannot be hashed, so a model that has one gets a mark, and a number that no other call gives.
    """
    module = model.module
    tensors = module.state_dict()
    # Offloaded weights are fetched by changing their module, which only one thread may do.
    is_offloaded = any(tensor.is_meta for tensor in tensors.values())
    with ThreadPoolExecutor(1 if is_offloaded else torch.get_num_threads()) as pool:
        weights = dict(zip(tensors, pool.map(partial(_entry, module), tensors, tensors.values()), strict=True))
    config = json.loads(module.config.to_json_string(use_diff=False))
    adapters = [
        (layer.scaling, layer.active_adapters, layer.disable_adapters)
        for layer in module.modules()
        if hasattr(layer, "lora_A")
    ]
    identity = digest([weights, {key: value for key, value in config.items() if key not in _INCIDENTAL}, adapters])
    if not is_altered(model):
        return identity
    return f"{identity} {uuid.uuid4().hex[:12]}{EDITED if active(model) else HOOKED}"


def is_altered(model: Model) -> bool:
    """Whether more than its weights and config decides what a model computes."""
    return bool(active(model)) or is_hooked(model.module)


def is_lasting(identity: str) -> bool:
    """Whether results may be kept under a fingerprint."""
    return not identity.endswith((EDITED, HOOKED))


def _entry(module: nn.Module, name: str, tensor: Tensor) -> tuple[torch.dtype, list[int], str]:
    if not tensor.is_meta:
        return tensor.dtype, list(tensor.shape), tensor_digest(tensor)
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    with align_module_device(owner, "cpu"):
        return tensor.dtype, list(tensor.shape), tensor_digest(getattr(owner, leaf))
