"""Set Vestige beside its peers, in one run, and print the speed tables of docs/performance.md.

    pip install -e ".[bench]"
    python -m benchmarks.speed DATA

DATA holds ember/, kbench/, tofu/ and statements/. The models are trained in runs/ when they are first needed.
"""

import argparse
import json
import platform
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed import auditing, capturing, free_text, probing, starting, statements, watching
from benchmarks.speed.race import line
from vestige.flags import quiet_libraries

_PEERS = ("torch", "transformers", "transformer-lens", "nnsight", "lmprobe", "scikit-learn", "himalaya", "probelab")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument(
        "--only", choices=["capture", "probe", "audit", "free-text", "statement", "callback", "start"], action="append"
    )
    parser.add_argument("--demo", type=Path, default=Path("runs/demo"), help="where the demo's models are, or will be")
    arguments = parser.parse_args()
    quiet_libraries()
    parts = {
        "capture": capturing.races(arguments.data),
        "probe": probing.races(arguments.data),
        "audit": auditing.races(arguments.demo),
        "free-text": free_text.races(arguments.data),
        "statement": statements.races(arguments.data),
        "callback": watching.races(arguments.demo),
        "start": starting.races(),
    }
    print(f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads")
    print(json.dumps({name: version(name) for name in _PEERS}))
    for name in arguments.only or parts:
        for row in parts[name]:
            print(line(row), flush=True)


if __name__ == "__main__":
    main()
