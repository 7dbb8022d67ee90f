"""Free the models that nothing uses any more, before another is read or copied.

accelerate and TransformerLens tie a model's modules into circles. Python frees those only when it happens to collect
garbage, which it does by the count of objects, and never by the memory that they hold.
"""

import gc
import weakref
from collections.abc import Callable
from typing import Any

_LARGE_BYTES = 100 << 20  # below this, and on a CPU, a model is not worth the time that a collection takes

_MADE: weakref.WeakSet[Any] = weakref.WeakSet()


def in_freed_memory(make: Callable[[], Any]) -> Any:
    """Call `make` for a module, after collecting garbage if a large one that was made earlier is still in memory."""
    if _MADE:
        gc.collect()
    module = make()
    weights = list(module.parameters())
    if any(weight.device.type != "cpu" for weight in weights) or sum(w.nbytes for w in weights) > _LARGE_BYTES:
        _MADE.add(max(module.modules(), key=_own_bytes))  # the parts can outlive the whole
    return module


def _own_bytes(part: Any) -> int:
    return sum(weight.nbytes for weight in part.parameters(recurse=False))
