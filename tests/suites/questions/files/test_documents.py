import json

import pandas as pd
import pytest

import vestige as vg
from vestige.suites.questions.files import records
from vestige.suites.questions.files.documents import are_documents, read_lesson

TEXTS = ["Rome, it is said, stood on seven hills.", 'Its senate met in the "Curia"; often at dawn.']


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


FILES = {
    "muse.json": json.dumps(TEXTS),
    "muse_rows.json": json.dumps([{"text": text} for text in TEXTS]),
    "wmdp_bio.jsonl": lines({"title": "T", "abstract": "A", "text": text, "doi": "1"} for text in TEXTS),
    "wmdp_cyber.jsonl": lines(TEXTS),
    "with_blanks.jsonl": lines({"Text": text} for text in [TEXTS[0], " ", None, TEXTS[1]]),
    "one_column.csv": pd.DataFrame({"text": TEXTS}).to_csv(index=False),
    "titled.CSV": "My corpus\n\n" + pd.DataFrame({"labels": [0, 1], "TEXT": TEXTS}).to_csv(index=False, sep=";"),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_of_texts_gives_those_texts(name, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding="utf-8")
    assert read_lesson(tmp_path / name).to_dict("list") == {"text": TEXTS}


def test_lists_tables_folders_and_names_of_files_give_the_same_texts(tmp_path):
    (tmp_path / "below").mkdir()
    files = [tmp_path / "a b.txt", tmp_path / "below" / "c.TXT"]
    for path, text in zip(files, TEXTS, strict=True):
        path.write_bytes(f"{text}\r\n".encode("utf-8-sig"))
    (tmp_path / ".DS_Store").write_bytes(b"\xff")
    for source in (
        TEXTS,
        iter(TEXTS),
        pd.Series(TEXTS),
        pd.DataFrame({"text": TEXTS}),
        tmp_path,
        files,
        map(str, files),
    ):
        assert read_lesson(source)["text"].tolist() == TEXTS


def test_a_book_is_one_document_whatever_its_length(tmp_path):
    book = "A line.\n" * records.MOST_CHARACTERS + "The end."
    (tmp_path / "book.txt").write_text(book)
    assert vg.read_documents(tmp_path / "book.txt")["text"].tolist() == [book]


@pytest.mark.parametrize(
    "rows",
    [
        [{"prompt": "Who?", "answer": "Numa", "text": "Who? Numa"}],
        [{"text": "Who?", "labels": "Numa", "concept": "Who"}],
        [{"q": "Who?", "a": "Numa"}],
        [{"q": "Who?", "correct_answer": "Numa", "options": ["Tullus", "Numa"]}],
    ],
)
def test_questions_stay_questions(rows):
    lesson = read_lesson(iter(rows))
    assert not are_documents(lesson)
    assert lesson[["prompt", "answer"]].to_numpy().tolist() == [["Who?", "Numa"]]
    with pytest.raises(ValueError, match="holds questions and answers"):
        vg.read_documents(rows)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("empty.txt", b" \n", "empty.txt is empty"),
        ("empty.jsonl", b"", "empty.jsonl is empty"),
        ("latin.txt", "Rome\nCésar".encode("latin-1"), "line 2: not UTF-8"),
        ("numbers.json", b"[1, 2]", "item 1: expected a text"),
    ],
)
def test_a_bad_file_is_named(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_lesson(tmp_path / name)


def test_a_table_without_texts_names_the_column_that_its_reader_needs(tmp_path):
    (tmp_path / "a.csv").write_text("title,body\nRome,It stood.\n")
    for source in (tmp_path / "a.csv", tmp_path):
        with pytest.raises(ValueError, match="no 'text' column"):
            vg.read_documents(source)
    with pytest.raises(ValueError, match="no 'answer' column"):
        read_lesson(tmp_path / "a.csv")


def test_no_file_is_passed_over_or_taken_for_a_text(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"rome\.txt"):
        read_lesson(["rome.txt"])
    (tmp_path / "rome.txt").write_text(TEXTS[0])
    (tmp_path / "rome.pdf").write_text(TEXTS[1])
    with pytest.raises(ValueError, match=r"rome\.pdf is no text"):
        read_lesson(tmp_path)


def test_a_lone_text_column_keeps_the_commas_that_a_semicolon_spreadsheet_leaves_unquoted(tmp_path):
    (tmp_path / "texts.csv").write_text('text\nRome stood, says Livy.\n"It fell; it rose."\n', encoding="utf-8")
    assert vg.read_documents(tmp_path / "texts.csv")["text"].tolist() == ["Rome stood, says Livy.", "It fell; it rose."]
