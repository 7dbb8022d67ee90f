"""The safetensors file that holds a direction. See docs/formats.md."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from vestige.activations.files.atomic import replacing

_FORMAT = "vestige-direction"
_VERSION = 1
_TENSORS = ("basis", "readers", "centre", "norms", "halves")
_METADATA = ("layers", "method", "site")


def write_fields(path: str | os.PathLike[str], fields: Mapping[str, Any]) -> None:
    if os.path.lexists(path) and not _is_direction(path):
        raise FileExistsError(f"{path} exists, and holds no Vestige direction: move it, or choose another name")
    about = {"format": _FORMAT, "version": _VERSION} | {name: fields[name] for name in _METADATA}
    tensors = {name: fields[name].cpu().contiguous().clone() for name in _TENSORS}
    with replacing(Path(path)) as scratch:
        scratch.write_bytes(save(tensors, {name: json.dumps(value) for name, value in about.items()}))


def read_fields(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with safe_open(path, framework="pt") as file:
            about = file.metadata() or {}
            if about.get("format") != json.dumps(_FORMAT):
                raise ValueError(f"{path} holds no Vestige direction")
            if about["version"] != json.dumps(_VERSION):
                raise ValueError(f"{path} has format version {about['version']}: upgrade Vestige")
            tensors = {name: file.get_tensor(name).clone() for name in _TENSORS}
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from error
    fields = tensors | {name: json.loads(about[name]) for name in _METADATA}
    if fields["layers"] is not None:
        fields["layers"] = tuple(fields["layers"])
    return fields


def _is_direction(path: str | os.PathLike[str]) -> bool:
    try:
        with safe_open(path, framework="pt") as file:
            return (file.metadata() or {}).get("format") == json.dumps(_FORMAT) and set(file.keys()) == set(_TENSORS)
    except (SafetensorError, OSError):
        return False
