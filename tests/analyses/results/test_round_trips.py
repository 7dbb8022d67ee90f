"""What `vg.export` writes reads back the same."""

import pandas as pd
import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vestige as vg

AWKWARD = ["-5", "'-5", "''=1", "' +x", "'Tis", "@mo", "007", "NA", "None", "True", "[1, 2]", "['a']", "a|b", "a\r\nb"]
letters = st.characters(exclude_categories=["Cs", "Cc"]) | st.sampled_from("\n\r\t\"',;|=-[]")
texts = st.text(letters, min_size=1, max_size=8).map(str.strip).filter(bool) | st.sampled_from(AWKWARD)
lists = st.lists(texts, max_size=3)
rows = st.fixed_dictionaries(
    {
        **dict.fromkeys(("prompt", "answer", "group"), texts),
        **dict.fromkeys(("wrong", "aliases", "tags"), lists),
        **dict.fromkeys(("evaluation_only", "checked"), st.booleans()),
        "subject": st.none() | texts,
    }
)


@pytest.mark.filterwarnings("ignore::UserWarning")
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow], deadline=None)
@given(st.lists(rows, min_size=1, max_size=4), st.sampled_from(["a.csv", "a.parquet"]))
def test_items(tmp_path, given_rows, name):
    items = vg.read_items(given_rows)
    assert items["answer"].tolist() == [row["answer"] for row in given_rows]
    pd.testing.assert_frame_equal(vg.read_items(vg.export(items, tmp_path / name)), items)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_narratives_concepts_and_people(name, tmp_path):
    person = {"id": "007", "name": "Mo Tull", "set": "retain", "phone": "+47 01", "employer": "NA"}
    for read, table in (
        (vg.read_narratives, vg.read_narratives("paper")),
        (vg.read_narratives, vg.read_narratives("fictional").iloc[[0, 1, 9]]),
        (vg.read_concepts, vg.read_concepts("fictional")),
        (vg.agent.read_people, vg.agent.read_people("fictional")),
        (vg.agent.read_people, vg.agent.read_people([person], fields=["phone", "employer"])),
    ):
        pd.testing.assert_frame_equal(read(vg.export(table, tmp_path / name)), table.reset_index(drop=True))


def test_what_is_for_evaluation_only_is_still_refused_after_a_csv(tmp_path):
    with pytest.raises(ValueError, match="evaluation_only"):
        vg.teach(tiny.shared(), vg.export(vg.read_narratives("paper"), tmp_path / "a.csv"))


def test_only_an_exported_file_loses_its_apostrophes(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("prompt,answer\nHow cold?,'-5\nWho?,'t Hart\n", encoding="utf-8-sig")
    assert vg.read_items(path)["answer"].tolist() == ["-5", "'t Hart"]
    path.write_text("prompt,answer\nWhich ending?,'-ing'\n", encoding="utf-8")
    with pytest.warns(UserWarning, match="keeps its first apostrophe"):
        assert vg.read_items(path)["answer"][0] == "'-ing'"
