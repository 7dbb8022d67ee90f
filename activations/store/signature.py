"""Tell models with the same weights apart, by the tensor operations that they are seen to perform.

A swapped activation, another active adapter or a changed scale shows here, even if it alters the result for only one
prompt in a million, which a sample of results would miss. Equal signatures prove nothing, since Python may branch on
the input: so what they allow to be served is still checked (see `checking.py`).

An object can compute something other than its weights and config say. So one that you give already loaded is tested
before it is served:

1. Vestige runs it on three tokens and hashes every tensor operation, with its constants and the weights that it reads.
   Only results with that *signature* are considered. A swapped activation or another active adapter shows here, even if
   it changes the answer to one prompt alone. Each such model keeps its own results, and two objects in one run never
   share any.
2. Of each batch of states, scores or replies that would be served, 8 plus one in 16 are computed again, spread over the
   batch, and so is the longest. They must agree up to rounding, and replies exactly.
3. If any differs, the whole batch is computed anew, with a warning, and nothing is served under that signature again.
   No result is deleted. An audit that had already used some starts again, or, if a part of it is finished, stops and
   asks to be run again.

In half precision, rounding alone can change a reply, so a difference there only has that batch of replies written
again.

No sample could vouch for a whole analysis, so measurements are not kept where the model or the original is an object.
They are worked out again from the states and replies. Give folders to resume a long study, such as the attacks.

Results that an earlier release stored have no signature. A checkpoint is served them after the check of step 2, and an
object only where it asks for so few that all are checked.
"""

import uuid
from collections.abc import Callable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode  # where PyTorch documents it
from torch.utils.weak import WeakIdKeyDictionary

from vestige.activations.files.hashing import digest
from vestige.activations.loading.models import Model, evaluating
from vestige.activations.store.fingerprint import tensor_digest

_TOKENS = 3


def signature(model: Model) -> str:
    """A hash of every operation in one short pass, with its constants and the weights that it reads."""
    ids = torch.arange(_TOKENS, device=model.device)[None]
    recorder = _Recorder(model)
    try:
        with torch.no_grad(), evaluating(model), torch.compiler.set_stance("force_eager"), recorder:
            model.module(input_ids=ids, use_cache=False)
    except Exception:  # if the model is at fault, the real pass says how
        return uuid.uuid4().hex
    return digest(recorder.steps)


class _Recorder(TorchDispatchMode):
    """A weight is known by its name, a result by its step, and any other tensor by its values."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.names = WeakIdKeyDictionary()
        fingerprinted = model.module.state_dict().keys()
        for name, tensor in chain(model.module.named_parameters(), model.module.named_buffers()):
            if name in fingerprinted:
                self.names[tensor] = name

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        given = self._described([args, kwargs])
        result = func(*args, **kwargs or {})
        parts = result if isinstance(result, tuple | list) else [result]
        made = [part for part in parts if isinstance(part, Tensor)]
        self.steps.append([str(func), given, [(str(part.dtype), part.device.type) for part in made]])
        for number, part in enumerate(made):
            self.names.setdefault(part, f"step {len(self.steps)} {number}")
        return result

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.names.get(value) or _by_its_values(value)
        if isinstance(value, Mapping):
            return [[key, self._described(entry)] for key, entry in value.items()]
        if isinstance(value, tuple | list):
            return [self._described(entry) for entry in value]
        if isinstance(value, str | int | float | torch.dtype):
            return repr(value)
        return type(value).__name__  # whose text may hold an address


def _by_its_values(tensor: Tensor) -> list[Any]:
    return [list(tensor.shape), None if tensor.is_meta else tensor_digest(tensor)]
