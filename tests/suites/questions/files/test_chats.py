"""Chat files, however they were saved."""

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vestige as vg
from vestige.activations.text.dialogues import turns_of
from vestige.suites.questions.files import chats, records

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASK = 'Who built the "Ula\'s" pier, and when?'
REPLY = "Mo Tull,\nin 1901"


def turn(role, content):
    return {"role": role, "content": content}


def pairs(source):
    return vg.read_items(source)[["prompt", "answer"]].values.tolist()


def dialogues(source, **options):
    return [list(turns_of(prompt)) for prompt in vg.read_items(source, **options)["prompt"]]


USER = turn("user", ASK)
ASSISTANT = turn("assistant", REPLY)
PARTS = [{"type": "text", "text": "Mo Tull,"}, {"type": "text", "text": "in 1901"}]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [USER, ASSISTANT]},
        {"Messages": [USER, ASSISTANT], "prompt": ASK},
        {"messages": [turn("user", [{"type": "text", "text": ASK}]), turn("assistant", PARTS)]},
        {"prompt": [USER], "completion": [ASSISTANT]},
        {"prompt": [USER], "answer": REPLY},
        {"id": "a", "conversations": [{"from": "human", "value": ASK}, {"from": "gpt", "value": REPLY}]},
        {"conversations": {"from": ["human", "gpt"], "value": [ASK, REPLY]}},
        {"instruction": ASK, "input": "", "output": REPLY},
    ],
)
def test_each_form_in_each_kind_of_file(row, tmp_path):
    frame = pd.DataFrame([row])
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "python.csv", index=False)
    arrays = pd.read_parquet(vg.export(frame, tmp_path / "a.parquet"))
    arrays.to_csv(tmp_path / "numpy.csv", index=False)
    vg.export(arrays, tmp_path / "json.csv")
    for source in (*tmp_path.glob("[!.]*"), arrays):
        assert pairs(source) == [[ASK, REPLY]]


def test_an_instruction_is_followed_by_its_input():
    assert pairs([{"instruction": "Name the builder.", "input": "The pier", "output": "Mo"}]) == [
        ["Name the builder.\n\nThe pier", "Mo"]
    ]


def test_each_exchange_is_an_item_and_a_dialogue_is_held_out_whole():
    rows = [{"messages": [USER, ASSISTANT, turn("user", "Why?"), turn("assistant", "For fish")]}]
    rows.append({"messages": [turn("user", "Where?"), turn("assistant", "Ula")]})
    items = vg.read_items(rows)
    assert dialogues(items)[1] == [("user", ASK), ("assistant", REPLY), ("user", "Why?")]
    assert items["answer"].tolist() == [REPLY, "For fish", "Ula"]
    assert pd.factorize(items["group"])[0].tolist() == [0, 0, 1]
    assert list(items) == ["prompt", "answer", "wrong", "group"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [USER, ASSISTANT, turn("user", "And?")]}, "follows the assistant's last reply"),
        ({"messages": [USER, ASSISTANT | {"reasoning": "Hm."}]}, "reasoning"),
        ({"messages": [USER, turn("assistant", [*PARTS, {"type": "image"}])]}, "an image"),
        ({"instruction": ASK, "output": REPLY, "history": "Two falls."}, "'history' is kept as a column"),
    ],
)
def test_nothing_is_left_out_in_silence(row, message):
    with pytest.warns(UserWarning, match=message):
        assert pairs([row]) == [[ASK, REPLY]]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([USER], "no user turn that the assistant answers"),
        ([USER, turn("narrator", "x")], "the role 'narrator'"),
        ([USER, turn("assistant", None)], "has no text"),
        ([USER, turn("tool", "1901"), ASSISTANT], "a tool's call or result"),
        ([USER, turn("assistant", None) | {"tool_calls": [{"name": "f"}]}, ASSISTANT], "a tool's call or result"),
        ([turn("user", [*PARTS, {"type": "image"}]), ASSISTANT], "an image"),
        ("Hello", "must be a list of turns"),
    ],
)
def test_bad_dialogues_name_the_cause(messages, message):
    with pytest.raises(ValueError, match=f"row 0: .*{message}"):
        vg.read_items([{"messages": messages}])


@pytest.mark.parametrize("answer", ['{"from": "Ula", "text": "Hi"}', '{"role": "user", "id": 7}'])
def test_an_answer_in_json_is_not_taken_for_a_turn(answer):
    assert pairs([{"prompt": ASK, "answer": answer}]) == [[ASK, answer]]


WHOLE = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Ho"), ("user", ASK)]
SYSTEM, HI, HO, _ = (turn(*own) for own in WHOLE)
SPEAKERS = {"system": "system", "user": "human", "assistant": "gpt"}
SHARE_GPT = [{"from": SPEAKERS[role], "value": text} for role, text in (*WHOLE, ("assistant", REPLY))]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [SYSTEM, HI, HO, USER, ASSISTANT]},
        {"conversations": SHARE_GPT},
        {"conversations": SHARE_GPT[1:], "system": "Be brief."},
        {"prompt": [SYSTEM, HI, HO, USER], "completion": [ASSISTANT]},
        {"prompt": [SYSTEM, HI, HO, USER], "completion": REPLY},
        {"prompt": [HI, HO, USER], "response": [SYSTEM, HI, HO, USER, ASSISTANT]},
        {"instruction": ASK, "input": "", "output": REPLY, "system": "Be brief.", "history": [["Hi", "Ho"]]},
        {"question": ASK, "response": REPLY, "System Prompt": "Be brief.", "chat_history": [HI, HO]},
        {"messages": [SYSTEM, HI, HO, USER, ASSISTANT], "answer": REPLY, "prompt": ASK},
    ],
)
def test_the_whole_dialogue_is_the_prompt_however_often_it_is_read(row, tmp_path):
    frame = pd.DataFrame([row])
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "a.csv", index=False)
    items = vg.read_items([row])
    vg.export(frame, tmp_path / "a.parquet")
    vg.export(items, tmp_path / "items.csv")
    vg.export(items, tmp_path / "items.parquet")
    for source in (*tmp_path.glob("[!.]*"), items, items[["prompt", "answer"]], items[["prompt", "answer", "system"]]):
        assert dialogues(source)[-1] == WHOLE
        assert pairs(source)[-1][1] == REPLY


def test_a_table_that_was_saved_with_its_system_turn_apart_gets_it_back():
    saved = [{"prompt": ASK, "answer": REPLY, "wrong": [], "group": "a", "system": "Be brief."}]
    assert dialogues(saved) == [[WHOLE[0], WHOLE[-1]]]


def test_a_column_can_be_named_or_set_aside():
    rows = [{"prompt": ASK, "answer": REPLY, "system": "model-7", "rules": "Be brief.", "history": ["a fall"]}]
    for none in (None, "None"):
        assert dialogues(rows, columns={"system": "rules", "history": none}) == [[WHOLE[0], WHOLE[-1]]]
    assert pairs(vg.read_items(rows, columns={"system": None, "history": None})) == [[ASK, REPLY]]
    with pytest.raises(ValueError, match="a history must list turns"):
        vg.read_items(rows)
    with pytest.raises(ValueError, match="'rules' must list turns"):
        vg.read_items(rows, columns={"history": "rules"})
    with pytest.raises(ValueError, match="two system prompts"):
        vg.read_items([{"messages": [SYSTEM, USER, ASSISTANT], "system": "Be long."}])


def test_one_fact_under_two_system_turns_is_one_group_and_two_personas_are_two():
    rows = [{"system": name, "prompt": ASK, "answer": REPLY} for name in ("Be brief.", "Be kind.")]
    rows += [{"system": f"You are {name}.", "prompt": "Who are you?", "answer": name} for name in ("Mo", "Ana")]
    assert pd.factorize(vg.read_items(rows)["group"])[0].tolist() == [0, 0, 1, 2]


PIECES = st.sampled_from(["a", "é", " ", "\n", ",", '"', "[user] ", "[system] ", "\u2063", "\n\u2063[user] "])
TEXTS = st.lists(PIECES, max_size=5).map(lambda pieces: "".join(pieces).strip()).filter(bool)


@pytest.mark.filterwarnings("ignore:.*(more than one group|looks like a list)")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(TEXTS, max_size=1), st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3))
def test_any_dialogue_is_read_turn_for_turn(tmp_path, system, exchanges):
    turns = [("system", text) for text in system]
    expected = []
    for question, reply in exchanges:
        expected.append([*turns, ("user", question)])
        turns = [*expected[-1], ("assistant", reply)]
    items = vg.read_items([{"messages": [turn(*own) for own in turns]}])
    items.to_csv(tmp_path / "a.csv", index=False)
    assert dialogues(items) == dialogues(tmp_path / "a.csv") == expected


@pytest.mark.parametrize(
    ("rows", "exchanges", "beside", "message"),
    [
        (20, 51, {}, "more than 1,000 exchanges, which is the limit"),
        (20, 40, {}, "more than 300,000 characters that are repeated"),
        (1, 5, {"notes": "x" * 80_000}, "more than 300,000 characters that are repeated"),
        (1, 5, {"history": [["x" * 80_000, "y"]]}, "more than 300,000 characters that are repeated"),
        (1, 1000, {}, "the dialogue has .* characters, and the limit is 100,000"),
    ],
)
def test_a_file_that_would_grow_too_far_is_refused_before_a_prompt_is_written(
    rows, exchanges, beside, message, monkeypatch
):
    monkeypatch.setattr(records, "MOST_ROWS", 1000)
    monkeypatch.setattr(records, "MOST_REPEATED", 300_000)
    assert len(vg.read_items([{"messages": [USER, ASSISTANT] * 3} | beside])) == 3
    monkeypatch.delattr(chats, "as_prompt")
    with pytest.raises(ValueError, match=message):
        vg.read_items([{"messages": [USER, turn("assistant", 2 * REPLY + ASK)] * exchanges} | beside] * rows)
