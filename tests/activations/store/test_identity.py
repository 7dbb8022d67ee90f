"""A user's plug-in is reused only under a key that it declares."""

from dataclasses import dataclass
from functools import partial, wraps

import pandas as pd
import pytest
import tiny
from sklearn.linear_model import LogisticRegression

import vestige as vg
from vestige.activations.loading import checkpoints
from vestige.activations.store.identity import identity, plugin_name
from vestige.analyses.studies.attacks.analysis import Attacks
from vestige.analyses.studies.holes.analysis import Holes
from vestige.analyses.studies.logit_lens import LogitLens
from vestige.suites.grading.judges.sources import as_judge


def keyed(key):
    def judge(reply, word="yes"):
        return reply == word

    judge.cache_key = key
    return judge


class Says:
    cache_key = "1"

    def __init__(self, word):
        self.word = word

    def judge(self, reply):
        return reply == self.word


def test_nothing_of_a_users_has_a_key_unless_it_declares_one():
    @dataclass(frozen=True)
    class Derived(LogitLens):
        pass

    def wrapping(function):
        return wraps(function)(lambda reply: not function(reply))

    values = [keyed(None), partial(keyed(None)), as_judge(keyed(None)), [1, len], LogisticRegression(), Derived()]
    values += [wrapping(keyed("1")), wrapping(vg.metrics.gives_answer), Holes(judge=keyed(None))]
    values += [tiny.shared(), as_judge(tiny.shared()), vg.Endpoint("http://localhost:8000/v1", "judge")]
    assert list(map(identity, values)) == [None] * len(values)
    with pytest.warns(UserWarning, match="must be a text or a number"):
        assert identity(keyed(object())) is None


def test_a_key_lasts_and_differs_with_the_declaration_and_the_options():
    def values():
        yield from (keyed("1"), keyed("2"), keyed(1), as_judge(keyed("1")), Holes(judge=keyed("1")))
        yield from (partial(keyed("1"), word="a"), partial(keyed("1"), word="b"))
        yield from (Says("a"), Says("b"), Says("a").judge, Says("b").judge)
        yield from (LogitLens(), Holes(), Holes(queries=64), Attacks(relearning=vg.Training()), vg.metrics.gives_answer)

    keys = list(map(identity, values()))
    assert len(set(keys) - {None}) == len(keys)
    assert list(map(identity, values())) == keys


def test_a_built_in_analysis_counts_by_what_its_files_hold(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 0)
    path = tmp_path / "items.csv"
    keys = []
    for seed, answer in enumerate(["Paris", "Rome"]):
        path.write_text(f"prompt,answer\nWhere?,{answer}\n")
        judge = tiny.save(tiny.fresh(seed=seed), tmp_path / "judge")
        keys += [identity(Holes(given=path)), identity(Holes(judge=judge)), identity(Holes(writer=str(judge)))]
    assert len(set(keys) - {None}) == len(keys)


def test_names():
    values = [keyed, lambda: 0, partial(keyed), LogisticRegression(), pd.Series([1]).abs]
    assert list(map(plugin_name, values)) == ["keyed", "lambda", "keyed", "LogisticRegression", "Series.abs"]
