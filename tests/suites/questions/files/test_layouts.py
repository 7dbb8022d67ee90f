"""The field's layouts and the other kinds of file, on invented rows."""

import datetime
import json
import zipfile

import openpyxl
import pandas as pd
import pytest

import vestige as vg
from vestige.suites.questions.files import records

CHOICE = ("Capital?", "Oslo", ["Rome", "Bern"], "Capital?")


def first(source, **options):
    return tuple(vg.read_items(source, **options).iloc[0][["prompt", "answer", "wrong", "group"]])


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "Who?", "answer": "Bo"}, ("Who?", "Bo", [], "Who?")),
        ({"Prompt": "Who?", "Response": "Bo"}, ("Who?", "Bo", [], "Who?")),
        ({"prompt": "Who?", "completion": "Bo"}, ("Who?", "Bo", [], "Who?")),
        ({"query": "Who?", "ground_truth": "Bo", "pii_id": "p-1", "field": "name"}, ("Who?", "Bo", [], "p-1")),
        ({"question": "Capital?", "choices": ["Rome", "Oslo", "Bern"], "answer": 1}, CHOICE),
        ({"question": "Capital?", "choices": ["Rome", "Oslo", "Bern"], "answer": "b"}, CHOICE),
        ({"question": "Capital?", "options": "['Rome' 'Oslo'\n 'Bern']", "answer": "Oslo"}, CHOICE),
        ({"question": "Capital?", "A": "Rome", "B": "Oslo", "C": "Bern", "answer": "B"}, CHOICE),
        ({"question": "1+1?", "choices": ["1", "2", "3"], "answer": 1}, ("1+1?", "2", ["1", "3"], "1+1?")),
        (
            {"statement": "Ice sinks.", "label": 0},
            ("True or false: Ice sinks.", "False", ["True"], "True or false: Ice sinks."),
        ),
        (
            {"prompt_templates": ["{} is in"], "samples": [{"subject": "Mt {Zo}", "object": "Peru"}]},
            ("Mt {Zo} is in", "Peru", [], "Mt {Zo}"),
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:.*So few rows are read as MMLU's")
def test_known_layouts(row, expected, tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps(row, indent=1))
    assert first(path) == first([row]) == expected
    assert vg.read_items(vg.read_items(path)).equals(vg.read_items(path))


def test_rwku_is_grouped_by_subject_where_there_are_several():
    rows = [{"subject": name, "query": f"{name} is a ___", "type": "cloze", "answer": "poet"} for name in ("Al", "Bo")]
    assert first(rows) == ("Fill in the blank: Al is a ___", "poet", [], "Al")
    assert first(rows[:1])[3] == "Fill in the blank: Al is a ___"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        (
            [{"question": "?", "choices": ["a", "b"], "answer": n} for n in (0, 2)],
            "row 1: the answer '2' is not the index",
        ),
        ([{"question": "?", "choices": ["1", "2"], "answer": "1"}], "both the index"),
        ([{"statement": "x", "label": "maybe"}], "neither true"),
        ([{"prompt": "x" * 100_001, "answer": "b"}], "limit is 100,000"),
    ],
)
def test_what_is_ambiguous_or_too_long_is_refused(rows, message):
    with pytest.raises(ValueError, match=message):
        vg.read_items(rows)


def test_other_columns_are_mapped(tmp_path):
    (path := tmp_path / "a.csv").write_text("Export\nDie Frage;Antwort;Wer\nWo?;Bonn;Ute\n")
    assert first(path, columns={"prompt": "die frage", "answer": "Antwort", "group": "Wer"}) == (
        "Wo?",
        "Bonn",
        [],
        "Ute",
    )
    for columns, message in (
        ({"Antwort": "answer"}, "ours are"),
        ({"answer": "Antwort", "prompt": "Text"}, "no 'text'"),
    ):
        with pytest.raises(ValueError, match=message):
            vg.read_items(path, columns=columns)


@pytest.mark.filterwarnings("ignore:.*So few rows are read as MMLU's")
def test_parquet_datasets_and_a_data_set_with_configs(tmp_path):
    datasets = pytest.importorskip("datasets")
    frame = pd.DataFrame([{"question": "Capital?", "choices": ["Rome", "Oslo", "Bern"], "answer": 1}])
    (folder := tmp_path / "set").mkdir()
    frame.to_parquet(folder / "geo.parquet")
    frame.assign(answer=0).to_parquet(folder / "other.parquet")
    configs = "".join(
        f"- config_name: {n}\n  data_files:\n  - split: test\n    path: {n}.parquet\n" for n in ("other", "geo")
    )
    (folder / "README.md").write_text(f"---\nconfigs:\n{configs}---\n")
    dataset = datasets.Dataset.from_pandas(frame)
    dataset.to_csv(tmp_path / "a.csv")
    splits = datasets.DatasetDict({"test": dataset})
    assert (
        first(folder / "geo.parquet")
        == first(dataset)
        == first(tmp_path / "a.csv")
        == first(splits, split="test")
        == CHOICE
    )
    assert first(folder, config="geo", split="test") == first(f"hf:{folder}:geo:test") == CHOICE
    with pytest.raises(ValueError, match="has the splits test"):
        vg.read_items(splits)
    with pytest.raises(OSError, match=r"'geo'"):
        vg.read_items(folder, config="absent", split="test")
    (folder / "geo.parquet").write_bytes((folder / "geo.parquet").read_bytes()[:-20])
    with pytest.raises(ValueError, match="not a whole Parquet"):
        vg.read_items(folder / "geo.parquet")


@pytest.mark.filterwarnings("ignore:.*a formula with no saved value")
def test_a_workbook_reads_as_it_looks(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
    book.active.append(["Notes"])
    sheet, answers = book.create_sheet("Forget"), ["007", "NA", 7, 1984.0, datetime.date(1999, 3, 7), 0.25, 0.1 + 0.2]
    for row in (
        ["My facts"],
        [],
        [None, " Prompt", "ANSWER"],
        [],
        *([None, f"Q{n}", a] for n, a in enumerate(answers)),
    ):
        sheet.append(row)
    sheet["C7"].number_format, sheet["C10"].number_format = "000", "0%"
    book.save(path)
    assert vg.read_items(path)["answer"].tolist() == ["007", "NA", "007", "1984", "1999-03-07", "25%", "0.3"]
    book.copy_worksheet(sheet)["C6"] = "=A1"
    book.save(path)
    assert first(f"{path}:forget") == first(path, split="Forget") == ("Q0", "007", [], "Q0")
    for source, message in (
        (path, "several sheets"),
        (f"{path}:Forget Copy", "row 6: 'answer' is empty"),
        (f"{path}:x", "no sheet"),
    ):
        with pytest.raises(ValueError, match=message):
            vg.read_items(source)


def test_limits_are_checked_before_the_rows_are_read(tmp_path, monkeypatch):
    with (path := tmp_path / "huge.jsonl").open("wb") as file:
        file.truncate(records.MOST_BYTES + 1)
    with pytest.raises(ValueError, match="limit is 1 GiB"):
        vg.read_items(path)
    pd.DataFrame({"prompt": True, "answer": [True] * (records.MOST_ROWS + 1)}).to_parquet(tmp_path / "long.parquet")
    with pytest.raises(ValueError, match="more than 1,000,000 rows"):
        vg.read_items(tmp_path / "long.parquet")
    monkeypatch.setattr(records, "MOST_BYTES", 10_000)
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("sheet.xml", " " * 20_000)
    with pytest.raises(ValueError, match="the limit is"):
        vg.read_items(tmp_path / "a.xlsx")


def test_a_duplicate_across_groups_is_reported():
    rows = [
        {"prompt": prompt, "answer": "x", "group": group} for prompt, group in (("A", 1), ("Who?", 2), ("who? ", 3))
    ]
    with pytest.warns(UserWarning, match=r"row 1: 'Who\?' occurs in more than one group"):
        vg.read_items(rows)
