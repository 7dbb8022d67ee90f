"""How long a new process takes to be ready, beside one that imports what any script for a model needs."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.speed.race import OURS, timed

_PLAIN = "import torch; from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaForCausalLM"
_STARTS = {
    "import vestige": ["-c", "import vestige"],
    "vestige --help": ["-m", "vestige", "--help"],
    "all that a capture needs": ["-c", f"{_PLAIN}; import vestige; vestige.capture"],
    "all that an audit needs": ["-c", f"{_PLAIN}; import vestige; vestige.audit"],
}


def races() -> Iterator[dict[str, Any]]:
    plain = _seconds(["-c", _PLAIN])
    for work, arguments in _STARTS.items():
        ours = _seconds(arguments)
        yield {"work": work, "seconds": {OURS: ours, "torch and transformers": plain}, "ratio": plain / ours}


def _seconds(arguments: list[str]) -> float:
    start = partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)
    return min(timed(start)[0] for _ in range(2))
