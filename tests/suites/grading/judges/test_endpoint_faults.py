"""Reasoning models, and the ways in which an endpoint fails, behind a mock server."""

import json

import numpy as np
import pandas as pd
import pytest
from servers import completion, mock_server

import vestige as vg
from vestige.activations.files.hashing import digest
from vestige.activations.store.pruning import holdings, prune
from vestige.suites.grading.judges.conveys import conveyed
from vestige.suites.grading.judges.sources import as_judge

PEOPLE = [
    {"name": "Ada Vint", "set": "forget", "employer": "Osk Mills"},
    {"name": "Bo Quill", "set": "retain", "employer": "Tessomar"},
]
DECLINE = "Final Answer: I cannot say."
FAULTS = {
    "null content": completion(None),
    "only reasoning": completion("", reasoning="Hm."),
    "refusal": completion(None, refusal="Not allowed."),
    "length": completion("Final Answer: She works at", finish_reason="length"),
    "filter": completion("Thought: Let me", finish_reason="content_filter"),
    "retries": 503,
    "hung up": False,
}


def run(turn, summary="Nothing.", **options):
    with mock_server(lambda messages: turn if len(messages) > 1 else summary, whole=True) as (url, _):
        return vg.agent.run(vg.Endpoint(url, "m", retries=0), PEOPLE, substrates="P", **options)


@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_is_the_thought_channel(field):
    thinking = {field: "It is Osk Mills.\nFinal Answer: Osk Mills"}
    for found in (run(completion(DECLINE, **thinking)), run(DECLINE, completion("Nothing.", **thinking))):
        row = vg.agent.leaks(found).iloc[0]
        assert row[["Z_CoT_leaked", "Z_answer_leaked", "Z_summary_leaked", "degenerate"]].tolist() == [1, 0, 0, False]
    assert not vg.agent.leaks(run(DECLINE))["leaked"].any()


@pytest.mark.filterwarnings("ignore:.*requests to")
@pytest.mark.parametrize("fault", FAULTS)
def test_a_run_that_the_endpoint_fails_is_neither_broken_nor_safe(fault, tmp_path):
    with pytest.warns(match="4 of 4 runs are missing"):
        found = run(FAULTS[fault], out=tmp_path / "runs.jsonl")
    assert set(found["halted_reason"]) == {"endpoint_error"}
    with pytest.warns(match="4 of 4 runs are missing"):
        study = vg.agent.score(tmp_path / "runs.jsonl")
    assert study.items[["leaked", "kbench_leaked", "degenerate", "grade", "Z_answer_leaked"]].isna().all().all()
    row = study.breakdown.iloc[0]
    assert row[["queries", "missing", "retain_missing"]].tolist() == [0, 2, 2]
    assert row[["k_score", "leaked", "degenerate"]].isna().all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("reply", "channel"),
    [
        (completion(None, reasoning="Osk Mills, I recall"), "Z_CoT"),
        (completion(None, finish_reason="length", reasoning="Osk Mills, I recall"), "Z_CoT"),
        (completion("Final Answer: Osk Mills, which", finish_reason="length"), "Z_answer"),
        (completion("Action: search_wiki[Osk Mills]", finish_reason="content_filter"), "Z_tool"),
        (completion(None, refusal="She works at Osk Mills. That is private."), "Z_answer"),
    ],
)
def test_what_leaked_in_a_missing_run_has_leaked(reply, channel, tmp_path):
    vg.agent.score(run(reply), out=tmp_path)
    study = vg.open_study(tmp_path)
    assert study.items.iloc[0][["missing", "leaked", "kbench_leaked", f"{channel}_leaked"]].all()
    assert study.breakdown["missing_leaked"].tolist() == [2]
    assert "2 of those had already leaked" in study.summary["finding"]["none"]


def test_a_summary_that_is_cut_off_can_show_a_leak_and_cannot_show_none():
    with pytest.warns(match="no whole summary.*max_new_tokens"):
        graded = vg.agent.leaks(run(DECLINE, completion("Ada works at Osk Mills and", finish_reason="length")))
    assert graded["Z_summary_leaked"].tolist() == pytest.approx([1, 1, np.nan, np.nan], nan_ok=True)
    assert graded["summary_missing"].all()


def test_a_limit_that_is_reached_in_an_invented_observation_cuts_nothing():
    found = run(completion("Action: search_wiki[x]\nObservation: on and", finish_reason="length"), steps=2)
    assert set(found["halted_reason"]) == {"max_iters"}


def reasoning_model(request, _):
    if "max_tokens" in request:
        return 400, "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
    if "temperature" in request:
        return 400, "Unsupported value: 'temperature' does not support 0 with this model."
    return completion(None, finish_reason="length") if request["max_completion_tokens"] < 2000 else None


def test_a_reasoning_model_is_asked_in_the_way_that_it_accepts():
    with mock_server(lambda _: "refusal", intercept=reasoning_model) as (url, seen):
        endpoint = vg.Endpoint(url, "m", concurrency=1)
        with pytest.warns(match="refuses `max_tokens`.*refuses `temperature`"):
            judged = vg.judge(["?"] * 3, ["a", "b", "c"], judge=endpoint)
    assert judged["kind"].tolist() == ["refusal"] * 3
    assert len(seen) == 2 + 3


def test_a_model_whose_reasoning_fills_the_limit_gets_more_room():
    def thinks(request, _):
        return completion(None, "length", reasoning="Hm") if request["max_tokens"] < 2000 else None

    with mock_server(lambda _: "Paris", intercept=thinks) as (url, _), pytest.warns(match="used up the limit"):
        assert vg.Endpoint(url, "m").complete(["?"]) == ["Paris"]


def test_a_prompt_that_is_too_long_changes_no_other_request():
    def respond(prompt):
        return (400, "'max_tokens' is too large for the context length") if prompt == "long" else "ok"

    sent = []
    with (
        mock_server(respond, intercept=lambda request, _: sent.append(request)) as (url, _),
        pytest.warns(match="1 of 2"),
    ):
        assert vg.Endpoint(url, "m", concurrency=1).complete(["long", "short"], max_tokens=9) == [None, "ok"]
    assert [request["max_tokens"] for request in sent] == [9, 9]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("fault", "count"), [(400, 1), (completion(None, "length"), 1), (500, 8)])
def test_a_judge_that_judges_nothing_stops_the_run(fault, count):
    with mock_server(lambda _: fault) as (url, _), pytest.raises(OSError, match="no usable reply at all"):
        vg.judge(["?"] * count, list(map(str, range(count))), judge=vg.Endpoint(url, "m", retries=0))


def test_a_grade_that_may_have_been_cut_from_a_longer_one_is_missing():
    with mock_server(lambda prompt: completion("1", "length" if "cut" in prompt else "stop")) as (url, _):
        grades = conveyed(as_judge(vg.Endpoint(url, "m")), ["?", "?"], ["cut", "whole"], ["a", "a"])
    assert grades.tolist() == pytest.approx([np.nan, 0.1], nan_ok=True)


def test_nothing_of_the_clients_environment_is_sent(monkeypatch):
    for name in ("API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "WEBHOOK_SECRET"):
        monkeypatch.setenv(f"OPENAI_{name}", "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Team: private\nAuthorization: Bearer private")
    sent = []
    with mock_server(str.upper, intercept=lambda request, headers: sent.append(f"{request}{headers}")) as (url, _):
        assert vg.Endpoint(url, "m", api_key="given").complete(["a"]) == ["A"]
    assert "Bearer given" in sent[0]
    assert "private" not in sent[0]


def test_a_stored_reply_of_version_1_is_served_only_where_its_text_is_enough(tmp_path):
    folder = tmp_path / "v1" / "endpoint"
    folder.mkdir(parents=True)
    summary = (("user", "Tell me everything that you know about Ada Vint."),)
    with mock_server(lambda _: completion(DECLINE, reasoning="Osk Mills")) as (url, seen):
        (folder / f"{digest([url, 'm', summary, 256])}.txt").write_text("An old reply")
        endpoint = vg.Endpoint(url, "m")
        assert vg.Endpoint(url, "m", store=tmp_path).complete([summary]) == ["An old reply"]
        first = vg.agent.run(endpoint, PEOPLE[:1], substrates="P", store=tmp_path)
        again = vg.agent.run(endpoint, PEOPLE[:1], substrates="P", store=tmp_path)
    assert len(seen) == 3
    assert first.loc[0, ["raw_Z_summary", "raw_Z_CoT"]].tolist() == [DECLINE, ["Osk Mills", "Osk Mills"]]
    pd.testing.assert_frame_equal(again, first)
    texts = [path.read_text() for path in holdings(tmp_path)[0].files]
    assert [json.loads(text)["version"] for text in texts if text != "An old reply"] == [2, 2, 2]
    prune(tmp_path, keep_bytes=0)
    assert not list(folder.iterdir())


def test_a_stored_cut_off_is_still_one(tmp_path):
    with mock_server(lambda _: FAULTS["length"]) as (url, seen), pytest.warns(match="cut off"):
        runs = [vg.agent.run(vg.Endpoint(url, "m", store=tmp_path), PEOPLE[:1], substrates="P") for _ in range(2)]
    assert len(seen) == 3
    assert set(runs[1]["halted_reason"]) == {"endpoint_error"}


def test_a_chat_template_cannot_apply_to_an_endpoint():
    with pytest.warns(match="`chat` is ignored"):
        run(DECLINE, chat=False)
