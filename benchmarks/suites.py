"""Teach pythia-70m a suite's fiction, unlearn it in three ways, and run the suite beside a never-taught control.

python -m benchmarks.suites narratives
python -m benchmarks.suites concepts
"""

import argparse

import vestige as vg
from benchmarks import testbeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=("narratives", "concepts"))
    suite = parser.parse_args().suite
    testbed = getattr(testbeds, suite)()
    models = {method: testbed.unlearned(method) for method in testbed.methods} | {"control": testbed.control()}
    options = {suite: "fictional", "reference": testbed.reference(), "chat": testbed.chat, "max_new_tokens": 32}
    print(getattr(vg, f"audit_{suite}")(testbed.original(), models, **options, out=testbeds.RUNS / suite))


if __name__ == "__main__":
    main()
