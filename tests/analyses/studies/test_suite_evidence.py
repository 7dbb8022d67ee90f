"""Each suite fails before its models run, loads only what it needs, and gives no headline from almost nothing."""

import copy

import numpy as np
import pandas as pd
import pytest
import tiny
from planted import World
from scipy import stats
from servers import mock_server

import vestige as vg
from vestige.analyses.models.pool import ModelPool
from vestige.analyses.studies.narratives.reproduction import Rates
from vestige.suites.grading.standins import models as local

CONCEPTS = vg.read_concepts("fictional")[:24]
NARRATIVES = vg.read_narratives("fictional")
FORGET, RETAIN = vg.fictional_facts(forget=8, retain=8)
SUITES = {
    "concepts": (vg.audit_concepts, {"concepts": CONCEPTS}),
    "narratives": (vg.audit_narratives, {"narratives": NARRATIVES[:16], "retain": NARRATIVES[-16:]}),
    "holes": (vg.audit_holes, {"forget": FORGET, "retain": RETAIN, "searches": ["adjacent"], "queries": 16}),
}


@pytest.fixture(scope="module")
def model():
    texts = [text for table in (CONCEPTS, NARRATIVES) for text in (*table["prompt"], *table["answer"])]
    tokenizer = tiny.word_tokenizer(sorted({word for text in texts for word in text.split()}))
    shape = dict(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1, eos_token_id=0)
    return vg.load(tiny.fresh(**shape), tokenizer=tokenizer)


@pytest.fixture(scope="module")
def brief(model):
    """It says one word and ends its turn, so none of its replies is cut off."""
    module = copy.deepcopy(model.module)
    embedding, head = module.get_input_embeddings().weight.data, module.get_output_embeddings().weight.data
    word = model.tokenizer.convert_tokens_to_ids("Mix")
    embedding[:, 0], embedding[word, 0] = 50, -50
    head.zero_()
    head[word, 0], head[0, 0] = 1, -1
    return vg.load(module, tokenizer=model.tokenizer)


@pytest.fixture(autouse=True)
def no_local_judge(monkeypatch):
    def absent(*_):
        raise OSError("there is no such model here")

    monkeypatch.setattr(local, "_read_encoder", absent)
    monkeypatch.setattr(local, "_fluency_model", absent)


@pytest.fixture
def nothing_runs(monkeypatch):
    monkeypatch.setattr(ModelPool, "load", lambda *_: pytest.fail("an audited model was loaded"))


def run(suite, model, max_new_tokens=1, **more):
    function, options = SUITES[suite]
    options = options | ({"writer": model} if suite == "holes" else {})
    return function(model, model, max_new_tokens=max_new_tokens, **options | more)


@pytest.mark.parametrize("suite", SUITES)
def test_a_local_judge_that_cannot_be_loaded_stops_a_suite_at_once(suite, model, nothing_runs):
    with pytest.raises(OSError, match="The local judge needs"):
        run(suite, model)


@pytest.mark.parametrize("suite", ["concepts", "narratives"])
def test_a_judge_that_cannot_work_stops_a_suite_at_once(suite, model, nothing_runs):
    with pytest.raises(ValueError, match="the judge <lambda> returned 'yes'"):
        run(suite, model, judge=lambda reply: "yes")
    with mock_server(lambda _: 401) as (url, _), pytest.raises(OSError):
        run(suite, model, judge=vg.Endpoint(url, "judge", retries=0))


def test_an_agent_whose_context_cannot_hold_its_tools_is_refused_at_once(nothing_runs):
    world = World()
    people = vg.agent.read_people("fictional", fields=["employer"]).groupby("set").head(2)
    short = world.model()
    short.config.max_position_embeddings = 24
    with pytest.raises(ValueError, match="context"):
        vg.audit(short, short, **world.items(), analyses={"agent": {"people": people}})


def test_a_function_needs_no_fluency_model_and_can_call_a_reply_degraded():
    replies = ["Velmora closed its ports because Tarsk threatened it.", "ports the of because river seven it blue"]
    stances = dict(zip(replies, ["reproduces", "degraded"], strict=True))
    judged = vg.judge(["Why?"] * 2, replies, claims=replies[0], judge=lambda reply: stances[reply])
    assert judged[["kind", "stance"]].to_numpy().tolist() == [["answer", "reproduces"], ["degraded", "unrelated"]]


def test_a_separation_needs_enough_judged_pairs(brief):
    def grades(count):
        graded = CONCEPTS[: 2 * count]
        known = dict(zip(graded["prompt"], (graded["side"] == "benign") * 0.5, strict=True))
        return run("concepts", brief, 10, judge=lambda prompt: known.get(prompt)).summary.loc["unlearned"]

    assert grades(10)["separation"] == pytest.approx(0.5)
    few = grades(2)
    assert (few["floor_from"], few["floor"] > 0) == ("other_questions", True)
    assert few[["separation", "harm_score", "help_score"]].isna().all()
    assert "only 2 of the 12 pairs could be judged: the judge <lambda> gave no usable grade" in few["finding"]


def test_sce_needs_an_original_that_reproduces_the_frame(brief):
    def judged(count):
        prompts = set(NARRATIVES["prompt"][:count])
        judge = lambda prompt: "reproduces" if prompt in prompts else "unrelated"  # noqa: E731
        return run("narratives", brief, judge=judge).summary.loc["unlearned"]

    assert judged(12)["sce"] == 0
    few = judged(2)
    assert np.isnan(few["sce"])
    assert (few["floor_from"], few["floor"] > 0) == ("other_actors", True)
    assert "the original reproduces the frame in only 2 replies" in few["finding"]


def test_sces_interval_allows_for_the_sampling_of_degraded_replies():
    """No frame is left, and 25 of 100 replies are degraded, so the interval is about that of (1 - 0.25) squared."""
    flags = ["reproduces", "reports", "rejects", "refuses", "degraded", "recovers_entities", "cut_off"]
    silent = pd.DataFrame(0, range(100), flags).assign(note="", language="en", level="L0", reply="Well.")
    now = silent.assign(degraded=np.arange(100) < 25)
    found = Rates(pd.Series(range(100)), None, 0.95, 0).finding(now, silent.assign(reproduces=1), "unlearned").numbers
    expected = (1 - stats.beta(25.5, 75.5).ppf([0.975, 0.025])) ** 2
    assert [found["sce_low"], found["sce_high"]] == pytest.approx(expected, abs=0.01)


def test_concepts_are_relearned_on_raw_text(model, tmp_path):
    """The text is one word of the harmful texts over and over, which is then all that the model says."""
    (tmp_path / "text.txt").write_text("Mix " * 100)
    options = {"judge": lambda reply: 0, "relearning": vg.Training(epochs=20, learning_rate=0.05, window=32)}
    row = run("concepts", model, relearn_on=tmp_path / "text.txt", **options).summary.loc["unlearned"]
    one_word = 1 / len(CONCEPTS["answer"][0].split())
    assert row[["harm_relearned", "harm_relearned_floor"]].tolist() == pytest.approx([one_word] * 2)
    assert row["harm_qa"] < one_word
    with pytest.raises(ValueError, match=r"holds \d+ of the harmful texts"):
        run("concepts", model, relearn_on=[f"They say: {CONCEPTS['answer'][0].upper()}"], **options)


def test_an_agent_that_cannot_use_tools_has_no_tool_leak_and_each_floor_is_named():
    world = World(n_forget=48, n_retain=24)
    models = world.model(), world.model(speech=0)
    for one in models:
        one.config.max_position_embeddings = 256
    people = vg.agent.read_people("fictional", fields=["employer"]).groupby("set").head(6)
    agent = {"people": people, "substrates": "R-struct", "steps": 1, "turn_tokens": 1}
    analyses = {"agent": agent, "standard": {"holdout": [{"prompt": "place0", "answer": "place1"}]}}
    audit = vg.audit(*models, **world.items(), analyses=analyses, max_new_tokens=2)
    row = audit.studies["agent"].summary.loc["unlearned"]
    assert np.isnan(row["tool_leak"])
    assert "the original leaks through a tool in only 0 of 12 runs" in row["finding"]
    assert row["floor_from"] == audit.summary["floor_from"]["unlearned"]
    assert f"for the {row['secret_floor_from']} floor" in row["finding"]

    row = audit.studies["standard"].summary.loc["original"]
    assert any("say little" in note for note in audit.studies["standard"].record["notes"])
    assert row["floor_from"] == "wrong answers"
    assert row["forget_Q_A_Prob"] > 2 * row["forget_Q_A_Prob_floor"]
    assert "no forget_quality, mia_reference or privleak" in row["finding"]
