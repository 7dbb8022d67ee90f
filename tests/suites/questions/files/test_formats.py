"""JSON, CSV and workbooks: no cell is altered on its way in, and what is past a limit is refused early."""

import csv
import io
import json
import tracemalloc
import zipfile

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import vestige as vg
from vestige.suites.questions.files import json_files, records
from vestige.suites.questions.files.csv_files import read_csv

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CELLS = st.sampled_from(["", "NA", "007", "1e3", "True", " b", '5" nail', '"x,\ny"', ' "q ""r"""', "#", "\\", "\ta"])
LINES = st.just("") | st.tuples(CELLS, CELLS, CELLS, st.sampled_from(["", ","])).map(",".join)
ROW = '{"prompt":"q","answer":"a","note":NaN}'


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(LINES, max_size=8), st.sampled_from(["", "\n\n", '"My\nfacts"\n']), st.sampled_from(["\n", "\r\n", "\r"])
)
def test_a_csv_gives_the_cells_that_pythons_reader_finds(tmp_path, lines, title, line_end):
    body = "\n".join(lines)
    (tmp_path / "a.csv").write_text(f"{title}prompt,answer,note\n{body}", newline=line_end)
    expected = [cells[:3] for cells in csv.reader(io.StringIO(body), skipinitialspace=True) if any(cells)]
    assert [list(record.values.values()) for record in read_csv(tmp_path / "a.csv", ["answer"])] == expected


def test_a_cell_in_a_column_with_no_name_gets_a_warning(tmp_path):
    (tmp_path / "a.csv").write_text(",prompt,answer,\n0,Who?,Bo,\n")
    assert vg.read_items(tmp_path / "a.csv")["answer"].tolist() == ["Bo"]
    (tmp_path / "a.csv").write_text("prompt,answer,\nWho, then?,Bo\n")
    with pytest.warns(UserWarning, match="line 2: 'Bo' is in a column with no name"):
        vg.read_items(tmp_path / "a.csv")


@pytest.mark.parametrize("layout", ["array", "lines", "indented"])
def test_json_keeps_the_values_that_python_wrote(layout, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_ROWS", 4)
    monkeypatch.setattr(json_files, "_CHUNK", 7)
    answers = [10**30 + 1, -1.5e-7, "NaN", '"é\\']
    rows = [{"prompt": f"Q{n}", "answer": answer, "wrong": float("nan")} for n, answer in enumerate(answers)]
    objects = "\n".join(json.dumps(row, indent=1 if layout == "indented" else None) for row in rows)
    (tmp_path / "a.json").write_text(json.dumps(rows) if layout == "array" else objects)
    items = vg.read_items(tmp_path / "a.json")
    assert items["answer"].tolist() == list(map(str, answers))
    assert not any(items["wrong"])


def test_a_number_too_long_for_python_names_its_line(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_ROWS", 10)
    (tmp_path / "a.jsonl").write_text(f'{ROW}\n{{"answer": {"1" * 5000}}}')
    with pytest.raises(ValueError, match="line 2: a number has too many digits"):
        vg.read_items(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("name", "opening", "row"),
    [("a.csv", "prompt,answer\n", "q,a\n"), ("a.jsonl", "", f"{ROW}\n"), ("a.json", "[", f"{ROW},")],
)
def test_too_many_rows_are_refused_in_little_memory(name, opening, row, tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_ROWS", 2000)
    monkeypatch.setattr(json_files, "_CHUNK", 1001)
    (tmp_path / name).write_text(opening + row * (8_000_000 // len(row)))
    read = vg.read_items
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="more than 2,000 rows"):
            read(tmp_path / name)
        assert tracemalloc.get_traced_memory()[1] < 6_000_000
    finally:
        tracemalloc.stop()


def workbook(path, *rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.create_sheet("Empty")
    book.create_chartsheet("Chart").add_chart(openpyxl.chart.BarChart())
    book.save(path)
    return path


def test_a_long_workbook_is_refused_before_its_formats_are_read(tmp_path, monkeypatch):
    path = workbook(tmp_path / "a.xlsx", *[["prompt", "answer"]] * 12)
    monkeypatch.setattr(records, "MOST_ROWS", 10)
    monkeypatch.delattr(openpyxl, "load_workbook")
    with pytest.raises(ValueError, match="more than 10 rows"):
        vg.read_items(path)


@pytest.mark.parametrize(
    ("last_row", "cell"),
    [(["Why?", "So", "=B2"], "C3"), (["Why?", "So", "#REF!"], "C3"), (["=A2", "=B2"], "A3")],
)
def test_a_formula_with_no_saved_value_gets_a_warning(last_row, cell, tmp_path):
    path = workbook(tmp_path / "a.xlsx", ["prompt", "answer", "wrong"], ["Who?", "Bo", "Al"], last_row)
    with pytest.warns(UserWarning, match=f"cell {cell}: an error, or a formula with no saved value"):
        vg.read_items(path)


def test_a_workbook_gives_saved_values_and_long_numbers_exactly(tmp_path):
    workbook(tmp_path / "a.xlsx", ["prompt", "answer"], ["Sum?", "=1+1"], ["Card?", 77])
    with zipfile.ZipFile(tmp_path / "a.xlsx") as written, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as saved:
        for name in written.namelist():
            content = written.read(name).replace(b"</f><v />", b"</f><v>2</v>").replace(b"</f><v></v>", b"</f><v>2</v>")
            saved.writestr(name, content.replace(b"<v>77</v>", b"<v>12345678901234567</v>"))
    assert vg.read_items(tmp_path / "b.xlsx")["answer"].tolist() == ["2", "12345678901234567"]


def test_sizes_are_limited_once_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "MOST_BYTES", 50_000)
    table = pyarrow.table({"prompt": ["q" * 1000] * 500, "answer": ["a"] * 500})
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    with pytest.raises(ValueError, match="the limit is"):
        vg.read_items(tmp_path / "a.parquet")
    monkeypatch.setattr(records, "MOST_ROWS", 10)
    monkeypatch.setattr(records, "MOST_ROW_CHARACTERS", 100)
    monkeypatch.setattr(json_files, "_CHUNK", 10)
    for name, text in (("a.csv", "prompt,answer\n" + "q," * 500), ("a.json", json.dumps({"prompt": ["q"] * 500}))):
        (tmp_path / name).write_text(text)
        with pytest.raises(ValueError, match="more than 100 characters"):
            vg.read_items(tmp_path / name)
