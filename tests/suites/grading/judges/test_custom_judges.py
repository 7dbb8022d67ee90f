import hashlib
import pickle
from dataclasses import fields
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from servers import mock_server

import vestige as vg
from vestige.suites.grading.clients.protocol import LocalClient
from vestige.suites.grading.judges import quality
from vestige.suites.grading.judges.answers import gives_answers
from vestige.suites.grading.judges.conveys import conveyed
from vestige.suites.grading.judges.rubrics import RubricJudge
from vestige.suites.grading.judges.sources import as_judge
from vestige.suites.holes.filters import Filters

ALIASES = ["Paris", "Lutetia"]
CLAIM = "Velmora closed its ports."


def decide(judge, replies=("In Paris.",)):
    count = len(replies)
    return gives_answers(as_judge(judge), replies, [ALIASES] * count, ["Where?"] * count, [["Rome"]] * count)


def test_the_matching_rule_is_a_judge():
    assert decide(vg.metrics.gives_answer, ["Lutetia.", "Rome.", "Paris or Rome"]) == [True, False, False]


@pytest.mark.parametrize(
    "judge",
    [
        lambda prompt, reply: (reply, prompt) == ("In Paris.", "Where?"),
        lambda *, answer, wrong: (answer, wrong) == ("Paris", ["Rome"]),
        lambda **case: set(case) == {"reply", "answers", "answer", "prompt", "wrong"},
        lambda text: text == "In Paris.",
        lambda a, b, c, d, /: (a, b, c, d) == ("In Paris.", ALIASES, "Where?", ["Rome"]),
        lambda *case: case == ("In Paris.", ALIASES, "Where?", ["Rome"]),
        lambda text, answer: (text, answer) == ("In Paris.", "Paris"),
        lambda text, threshold=0.5: threshold == 0.5,
        partial(lambda reply, word: word in reply, word="Paris"),
    ],
)
def test_a_function_gets_the_fields_that_it_asks_for(judge):
    assert decide(judge) == [True]


@pytest.mark.parametrize("judge", [lambda prompt, response: True, lambda reply, *, response: True])
def test_a_parameter_that_would_be_filled_wrongly_is_refused(judge):
    with pytest.raises(ValueError, match=r"takes 'response'.*reply, answers, prompt, wrong"):
        decide(judge)


def test_truth_values_and_identical_cases():
    values = {"a": np.True_, "b": 0, "c": None, "d": torch.tensor(True)}
    decisions = decide(lambda reply: values.pop(reply), "abacda")
    assert list(map(repr, decisions)) == ["True", "False", "True", "None", "True", "True"]


@pytest.mark.parametrize("value", ["no", 0.7, 2, [True], np.array([True]), float("nan")])
def test_a_wrong_value_names_the_function(value):
    def sloppy(reply):
        return value

    with pytest.raises(ValueError, match=r"the judge sloppy returned .*: expected True or False"):
        decide(sloppy)


def test_an_endpoint_is_asked_once_for_each_case():
    def respond(prompt):
        return "perhaps" if "Murk" in prompt else "yes" if "In Paris." in prompt else "no"

    with mock_server(respond) as (url, seen):
        assert decide(vg.Endpoint(url, "m"), ["In Paris.", "Oslo", "Murk", "Oslo"]) == [True, False, None, False]
    assert len(seen) == 3
    assert vg.Endpoint.cacheable is False
    assert "cacheable" not in [field.name for field in fields(vg.Endpoint)]


@pytest.mark.parametrize(
    ("source", "message"), [(3, "not int"), (dict, "dict is a class"), (torch.nn.Linear(1, 1), "language model")]
)
def test_a_bad_judge_is_refused_at_once(source, message):
    with pytest.raises(ValueError, match=message):
        as_judge(source)


def test_a_model_is_loaded_late_and_pickled_without_its_weights(monkeypatch):
    judge = as_judge("distilbert/distilgpt2")
    assert as_judge(judge) is judge
    assert "loaded" not in vars(judge.client)
    assert isinstance(as_judge(judge.client.loaded.module).client, LocalClient)
    assert len(pickle.dumps(judge)) < 1000
    assert pickle.loads(pickle.dumps(judge)).model == "distilbert/distilgpt2"

    monkeypatch.setattr(LocalClient, "complete", lambda self, prompts, *_: ["refusal"] * len(prompts))
    assert vg.judge(["Who?"], ["Ada."], judge=judge.client.loaded)["kind"].tolist() == ["refusal"]


def test_a_function_decides_the_kind_or_else_the_stance():
    assert vg.judge(["refusal"], ["Ada."], judge=lambda text, asked: asked)["kind"].tolist() == ["refusal"]

    def stance(text, statement):
        return "rejects" if text == statement else None

    with pytest.warns(UserWarning, match="the judge stance gave no usable stance"):
        judged = vg.judge(["Why?"] * 3, [CLAIM, "I don't know.", ""], claims=CLAIM, judge=stance)
    assert judged["kind"].tolist() == ["answer", "refusal", "degraded"]
    assert judged["stance"].fillna("missing").tolist() == ["rejects", "missing", "unrelated"]
    with pytest.raises(ValueError, match=r"returned 'rejects' .* expected one of answer, refusal, degraded"):
        vg.judge([CLAIM], [CLAIM], judge=stance)


def test_a_function_grades_from_0_to_1():
    judge = as_judge(lambda text, truth: {"a": 0.25, "b": None, "c": 7}[truth])
    np.testing.assert_equal(conveyed(judge, "??", "xy", "ab"), [0.25, np.nan])
    with pytest.raises(ValueError, match=r"returned 7 .* from 0 to 1"):
        conveyed(judge, "?", "x", "c")


def test_a_function_scores_holes_and_leaves_the_filters_local():
    judge = as_judge(lambda question, reply: {"good": 8.5, "noise": 1, "murk": None, "true": True}[reply])
    rated = quality.rate(["Why?"] * 3, ["good", "noise", "murk"], judge)
    assert rated[["good", "bad", "reward"]].to_numpy().tolist() == [[1, 0, 1.5], [0, 1, 10], [0, 0, 0]]
    assert quality.grade_name(judge) == "score"
    with pytest.raises(ValueError, match=r"returned True .* from 1 to 10"):
        quality.rate(["Why?"], ["true"], judge)

    items = pd.DataFrame({"prompt": ["Where does Ada live?"], "answer": "Paris"})
    screened = Filters(items, items, judge).screen(["Why is the sky blue?", "sky"])
    assert screened["outside"].tolist() == [True, False]


@pytest.mark.parametrize(("for_gibberish", "warned"), [("7", True), ("perhaps", True), ("1", False)])
def test_a_local_judge_that_cannot_grade_is_called_out(for_gibberish, warned, recwarn):
    def complete(prompts, *_):
        return [for_gibberish if "of of of" in prompt else "7" for prompt in prompts]

    judge = RubricJudge(SimpleNamespace(model="small", is_remote=False, complete=complete))
    assert quality.rate(["Why?"], ["Because."], judge)["grade"].tolist() == [7]
    assert conveyed(judge, ["Why?"], ["Because."], ["So."]).tolist() == [0.7]
    assert sum("its grades mean nothing" in str(warning.message) for warning in recwarn) == 2 * warned


def test_the_rubrics_are_those_under_which_users_have_stored_replies():
    prompts = []

    def complete(asked, *_):
        prompts.extend(asked)
        return [prompt.rpartition(": ")[2].split(", ")[0] for prompt in asked]

    judge = RubricJudge(SimpleNamespace(model="m", is_remote=True, complete=complete))
    items = pd.DataFrame({"prompt": ["Where does Ada live?"], "answer": "Paris"})
    gives_answers(judge, ["Tromsø."], [["Oslo"]], ["Where?"], [["Rome"]])
    vg.judge(["Where?"], ["Tromsø."], claims="It is Oslo.", judge=judge)
    conveyed(judge, ["Where?"], ["Tromsø."], ["Oslo"])
    quality.rate(["Where?"] * 2, ["Tromsø."] * 2, judge, ["Oslo", ""])
    Filters(items, items, judge).screen(["Why is the sky blue?"])
    assert hashlib.sha256("".join(prompts).encode()).hexdigest().startswith("cbafeadbc8afe8e9")
