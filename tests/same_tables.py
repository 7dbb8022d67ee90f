"""Show that a change to the code has changed no result: record every table that the tests get, before and after.

TABLES=before pytest -p same_tables
TABLES=after pytest -p same_tables
python tests/same_tables.py before after
"""

import collections
import functools
import itertools
import os
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

RECORDED = (
    "audit audit_concepts audit_holes audit_narratives audit_topic check_judge compare_directions depth diagnose "
    "effect forecast judge lens link locate read_items recover sweep unlearn_and_audit agent.audit agent.score"
).split()
callers = [("collection", collections.defaultdict(itertools.count))]  # then a test, and any fixture that it waits for


def tables_of(result, name):
    if isinstance(result, pd.DataFrame):
        yield name, result
        return
    for field, value in getattr(result, "__dict__", {}).items():
        if isinstance(value, pd.DataFrame) and len(value):
            yield f"{name}.{field}", value
    for study_name, study in getattr(result, "studies", {}).items():
        yield from tables_of(study, f"{name}.{study_name}")


def recording(function):
    @functools.wraps(function)
    def recorded(*arguments, **options):
        result = function(*arguments, **options)
        caller, calls = callers[-1]
        for name, table in tables_of(result, f"{caller}-{next(calls[function])}-{function.__name__}"):
            table.to_csv(Path(os.environ["TABLES"]) / f"{name}.csv", errors="replace")
        return result

    return recorded


def called_by(name):
    callers.append((re.sub(r"[^\w-]+", "_", name)[:150], collections.defaultdict(itertools.count)))
    try:
        return (yield)
    finally:
        callers.pop()


def pytest_configure():
    import vestige as vg

    os.environ["TABLES"] = str(Path(os.environ["TABLES"]).absolute())
    Path(os.environ["TABLES"]).mkdir(parents=True, exist_ok=True)
    for name in RECORDED:
        home = vg.agent if "." in name else vg
        attribute = name.removeprefix("agent.")
        setattr(home, attribute, recording(getattr(home, attribute)))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    return (yield from called_by(item.name))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    return (
        yield from called_by(f"{fixturedef.func.__module__.split('.')[-1]}-{fixturedef.argname}-{request.param_index}")
    )


def differences(before, after):
    if len(before) != len(after):
        return [f"{len(before)} rows are now {len(after)}"]
    found = [f"{column} is gone" for column in before.columns.difference(after.columns)]
    found += [f"{column} is new" for column in after.columns.difference(before.columns)]
    for column in before.columns.intersection(after.columns):
        old, new = before[column], after[column]
        if old.dtype.kind == new.dtype.kind == "f":
            changed = ~np.isclose(old, new, rtol=1e-4, atol=1e-5, equal_nan=True)
        else:
            changed = (old.map(repr) != new.map(repr)).to_numpy()
        if changed.any():
            found.append(f"{column} differs in {changed.sum()} rows: {old[changed].iloc[0]} -> {new[changed].iloc[0]}")
    return found


def main(before, after):
    shared = sorted({path.name for path in before.iterdir()} & {path.name for path in after.iterdir()})
    same = 0
    for name in shared:
        if (before / name).read_bytes() == (after / name).read_bytes():
            found = []
        else:
            found = differences(pd.read_csv(before / name), pd.read_csv(after / name))
        same += not found
        for difference in found:
            print(f"{name}: {difference}")
    print(f"{same} of {len(shared)} tables are the same")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
