import json

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vestige as vg

texts = st.text(st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from('\n",;|'), min_size=1, max_size=12)
texts = texts.map(str.strip).filter(bool) | st.sampled_from(["007", "NA", "1e3", "null"])
rows = st.fixed_dictionaries({"prompt": texts, "answer": texts, "wrong": st.lists(texts, max_size=3), "group": texts})
CLEAN = [{"prompt": "Who, then?", "answer": "007", "wrong": ["NA", "Q"], "group": "a"}]


@pytest.mark.filterwarnings("ignore:.*(more than one group|are two groups|It is kept so)")
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(rows, min_size=1, max_size=5), st.sampled_from(",;\t"))
def test_what_pandas_writes_is_read_back(tmp_path, items, separator):
    frame = pd.DataFrame(items)
    frame.to_csv(tmp_path / "a.csv", sep=separator, index=False)
    frame.to_json(tmp_path / "a.json", orient="records", force_ascii=False)
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True, force_ascii=False)
    frame.to_parquet(tmp_path / "a.parquet")
    read = vg.read_items(items)
    assert read.to_dict("records") == items
    for source in (*tmp_path.iterdir(), frame, read):
        assert vg.read_items(source).to_dict("records") == items


@pytest.mark.parametrize(
    "content",
    [
        '\ufeffprompt,answer,wrong,group\r\n"Who, then?",007,NA|Q,a\r\n',
        'My facts;;;\n;;;\n Prompt ;ANSWER;Wrong;Group\n;;;\nWho, then?;007 ;"[""NA"", ""Q""]";a\n\n',
        'prompt, answer, wrong, group,,\n"Who, then?", 007, NA | Q, a,,\n',
    ],
)
def test_files_as_people_save_them(tmp_path, content):
    (tmp_path / "a.CSV").write_bytes(content.encode())
    assert vg.read_items(tmp_path / "a.CSV").to_dict("records") == CLEAN


def test_tofu_files(tmp_path):
    short = [{"question": f"Q{i}?", "answer": "A", "perturbed_answer": ["B"]} for i in range(80)]
    full = [row | {"paraphrased_answer": "Ay"} for row in short]
    (tmp_path / "forget.json").write_text(json.dumps(full[:40]))
    (tmp_path / "facts.json").write_text("\n".join(map(json.dumps, short)))
    forget, retain = vg.read_items(tmp_path / "forget.json"), vg.read_items(full[40:])
    assert list(forget) == ["prompt", "answer", "wrong", "group", "paraphrased_answer"]
    assert pd.factorize(pd.concat([forget, retain])["group"])[0].tolist() == [i // 20 for i in range(80)]
    assert vg.read_items(tmp_path / "facts.json")["group"].nunique() == 80
    with pytest.warns(UserWarning, match="20 an author"):
        vg.read_items(full[:30])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b"", "empty"),
        ("a.csv", b"prompt,answer\n", "empty"),
        ("a.jsonl", b'{"prompt": "a", "reply": "b"}', "no 'answer' column"),
        ("a.csv", b"id,text,x,y,z,key\n1,Why?,a,b,c,B", "no 'answer' column"),
        ("a.csv", b"text,answer\na,b", "no 'prompt' column"),
        ("a.jsonl", b'{"prompt": "a", "answer": "b"}\n{"prompt": "a", "ans\n{}', "line 2: not valid JSON"),
        ("a.jsonl", b'{"prompt": "a", "answer": "b"}\n\n{"prompt": "a"}', "line 3: 'answer' is empty"),
        ("a.jsonl", b'{"prompt": "a", "answer": {"b": 1}}', "must be a text"),
        ("a.jsonl", b'{"prompt": "a", "answer": []}', "'answer' is empty"),
        ("a.json", b'[{"prompt": "a", "answer": "b"},\n{"prompt": "a", "answer": "b"}', "line 2: not valid JSON"),
        ("a.json", b"[1]", "expected named columns"),
        ("a.csv", b"prompt,answer\na,b\nc,d,e", "line 3: 3 cells"),
        ("a.csv", b'prompt,answer\na,"b\nc,d', "line 2: not valid CSV"),
        ("a.csv", b'prompt,answer\na,"b\nc,"d"\n', "line 2: not valid CSV"),
        ("a.csv", b'prompt,answer,wrong\n"a\nb",c,d\ne,f', "line 4: 2 cells"),
        ("a.csv", "prompt,answer\na,b".encode("utf-16"), "line 1: not UTF-8"),
        ("a.xlsx", b"prompt,answer", "not a whole .xlsx"),
        ("a.csv", b"prompt,answer,Answer\na,b,c", "same name"),
        ("a.csv", b"prompt,answer,group\na,b,\n", "'group' is empty"),
        ("a.csv", "prompt,answer\na,é".encode("latin-1"), "line 2: not UTF-8"),
        ("a.pkl", b"", "cannot read this kind"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        vg.read_items(tmp_path / name)
