"""Fields inside a record, reached by dotted names."""

import json

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vestige as vg
from vestige.activations.text.dialogues import turns_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(source, **columns):
    return vg.read_items(source, columns=columns)[["prompt", "answer", "wrong"]].values.tolist()


@settings(max_examples=50)
@given(st.lists(st.sampled_from(["zh", "Doc", "v1.2", "gen args", "語", "0"]) | st.integers(0, 2), max_size=4))
def test_any_path_leads_to_its_field(path):
    value = "Who?"
    for step in reversed(path):
        value = ["no"] * step + [value] if isinstance(step, int) else {"other": "no", step: value}
    name = ".".join(map(str, ["top", *path]))
    assert read([{"top": value, "answer": "Mo"}], prompt=name) == [["Who?", "Mo", []]]


def test_an_evaluations_samples_in_each_kind_of_file(tmp_path):
    rows = [
        {"doc": {"Question": f"Q{n}?", "choices": ["Rome", "Oslo"]}, "target": str(n), "resps": [[f"R{n}"]]}
        for n in range(2)
    ]
    frame = pd.DataFrame(rows)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_parquet(tmp_path / "a.parquet")
    pd.json_normalize(rows).to_csv(tmp_path / "flat.csv", index=False)
    for source in tmp_path.iterdir():
        found = read(source, prompt="doc.question", answer="target", choices="doc.choices")
        assert found == [["Q0?", "Rome", ["Oslo"]], ["Q1?", "Oslo", ["Rome"]]]
        assert read(source, prompt="doc.question", answer="resps.0.-1")[1] == ["Q1?", "R1", []]
    with pytest.raises(ValueError, match=r"no 'doc\.text' column.*doc\.Question, doc\.choices"):
        read(rows, prompt="doc.text", answer="target")
    with pytest.raises(ValueError, match="row 2: 'prompt' is empty"):
        read([*rows, {"doc": {}, "resps": [["R"]]}], prompt="doc.question", answer="resps.0.0")


def test_a_log_that_is_one_record_has_an_item_for_each_sample(tmp_path):
    system = {"role": "system", "content": "Be brief."}
    samples = [{"input": f"Q{n}?", "target": [f"A{n}", "x"], "metadata": {"who": f"p{n}"}} for n in range(3)]
    for sample in samples:
        sample["messages"] = [system, {"role": "user", "content": sample["input"]}]
    (tmp_path / "log.json").write_text(json.dumps({"status": "success", "samples": samples}))
    columns = {"prompt": "samples.input", "answer": "samples.target", "group": "samples.metadata.who"}
    items = vg.read_items(tmp_path / "log.json", columns=columns)
    assert items[["answer", "aliases", "group"]].values.tolist() == [[f"A{n}", ["x"], f"p{n}"] for n in range(3)]
    assert turns_of(items["prompt"][2]) == (("system", "Be brief."), ("user", "Q2?"))


def test_counterfacts_own_names_work_too():
    rewrite = {"prompt": "{} is in", "subject": "Ula", "target_true": {"str": "Peru"}, "target_new": {"str": "Chad"}}
    found = read(
        [{"requested_rewrite": rewrite}], prompt="requested_rewrite.prompt", answer="requested_rewrite.target_new.str"
    )
    assert found[0][:2] == ["Ula is in", "Chad"]
