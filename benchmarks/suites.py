"""Teach SmolLM2 a suite's bundled fiction, unlearn it in three ways, and run the suite beside a never-taught control.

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
    options = {suite: "fictional", "reference": testbed.reference(), "max_new_tokens": 32, "out": testbeds.RUNS / suite}
    print(getattr(vg, f"audit_{suite}")(testbed.original(), models, **options))


if __name__ == "__main__":
    main()
