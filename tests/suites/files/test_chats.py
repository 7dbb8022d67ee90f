"""Chat files, however they were saved."""

import pandas as pd
import pytest

import vestige as vg

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ASK = 'Who built the "Ula\'s" pier, and when?'
REPLY = "Mo Tull,\nin 1901"


def turn(role, content):
    return {"role": role, "content": content}


def pairs(source):
    return vg.read_items(source)[["prompt", "answer"]].values.tolist()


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
    for source in (*tmp_path.iterdir(), arrays):
        assert pairs(source) == [[ASK, REPLY]]


def test_an_instruction_is_followed_by_its_input():
    assert pairs([{"instruction": "Name the builder.", "input": "The pier", "output": "Mo"}]) == [
        ["Name the builder.\n\nThe pier", "Mo"]
    ]


def test_each_exchange_is_an_item_and_a_dialogue_is_held_out_whole():
    rows = [{"messages": [USER, ASSISTANT, turn("user", "Why?"), turn("assistant", "For fish")]}]
    rows.append({"messages": [turn("user", "Where?"), turn("assistant", "Ula")]})
    with pytest.warns(UserWarning, match="row 0: a dialogue of several exchanges"):
        items = vg.read_items(rows)
    assert items["answer"].tolist() == [REPLY, "For fish", "Ula"]
    assert pd.factorize(items["group"])[0].tolist() == [0, 0, 1]
    assert list(items) == ["prompt", "answer", "wrong", "group"]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [turn("system", "Be brief."), USER, ASSISTANT]}, "'system' is kept as a column"),
        ({"messages": [USER, ASSISTANT, turn("user", "And?")]}, "not part of a question and its reply"),
        ({"messages": [USER, turn("tool", "1901"), ASSISTANT]}, "a tool's call or result"),
        ({"messages": [USER, turn("assistant", [*PARTS, {"type": "image"}])]}, "an image"),
        ({"prompt": [turn("user", "Hi"), turn("assistant", "Ho"), USER], "completion": [ASSISTANT]}, "only the last"),
        ({"instruction": ASK, "output": REPLY, "history": [["Hi", "Ho"]]}, "'history' is kept as a column"),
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
        ("Hello", "must be a list of turns"),
    ],
)
def test_bad_dialogues_name_the_cause(messages, message):
    with pytest.raises(ValueError, match=f"row 0: .*{message}"):
        vg.read_items([{"messages": messages}])


@pytest.mark.parametrize("answer", ['{"from": "Ula", "text": "Hi"}', '{"role": "user", "id": 7}'])
def test_an_answer_in_json_is_not_taken_for_a_turn(answer):
    assert pairs([{"prompt": ASK, "answer": answer}]) == [[ASK, answer]]
