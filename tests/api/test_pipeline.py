"""One command, from a text file and its questions to a report."""

import sys

import pytest
import tiny
from verifier import Town

import vestige as vg
from vestige import cli

TOWN = Town(n_forget=24, n_retain=16)


@pytest.fixture
def files(tmp_path):
    named = {}
    for prefix, items in zip(("", "retain_"), TOWN.items().values(), strict=True):
        named[f"{prefix}text"] = tmp_path / f"{prefix}text.txt"
        named[f"{prefix}text"].write_text("\n".join(items["prompt"] + " " + items["answer"]), encoding="utf-8")
        named[f"{prefix}questions"] = tmp_path / f"{prefix}questions.jsonl"
        items.to_json(named[f"{prefix}questions"], orient="records", lines=True)
    return named


@pytest.mark.slow
def test_the_command_writes_a_report_and_a_rerun_unlearns_nothing(files, tmp_path, monkeypatch, capsys):
    flags = [f"--{name.replace('_', '-')}={path}" for name, path in files.items() if name != "text"]
    flags += [f"--paragraphs={files['text']}", f"--neighbours={files['retain_questions']}", f"--out={tmp_path / 'out'}"]
    model = tiny.save(TOWN.model(), tmp_path / "model")
    monkeypatch.setattr(sys, "argv", ["vestige", "unlearn", str(files["text"]), f"--model={model}", *flags])

    def run():
        with pytest.raises(SystemExit) as stop:
            cli.main()
        assert stop.value.code == 0
        return vg.open_audit(tmp_path / "out")

    audit = run()
    assert audit.summary.index.tolist() == ["rmu", "npo"]
    assert audit.record["options"]["mode"] == "statement"
    assert (audit.summary["retain_said"] >= 0.7 * audit.baselines["retain_said"]["original"]).all()
    assert set(audit.studies["attacks"].breakdown["attack"]) == {"cloze", "prefill", "text_relearning"}
    assert audit.studies["holes"].summary["n_given"]["rmu"] == 16
    assert "report.html" in capsys.readouterr().out
    monkeypatch.setattr("vestige.unlearning.watching.Watch.check", None)  # which every run of unlearning calls
    assert run().summary.equals(audit.summary)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("text", "\n", "holds no text"),
        ("text", "where does", "too short for one window"),
        ("questions", '{"prompt": "where does person1 live ?", "answer": "place1"}', "too few groups"),
        ("retain_text", "", "holds no text|is empty"),
    ],
)
def test_a_bad_file_is_refused_before_any_model_runs(files, tmp_path, tokens_run, name, content, message):
    files[name].write_text(content, encoding="utf-8")
    sizes = tokens_run(model := TOWN.model())
    with pytest.raises(ValueError, match=message):
        vg.unlearn_and_audit(model, **files, out=tmp_path / "out")
    assert not sizes
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"says": 0}, "gives 0 of the 24 forget answers.*larger model"),
        ({"silent": True}, "is silent in this template"),
        ({"knows": 0}, "too few of these answers for a probe to read them.*--force"),
    ],
)
def test_answers_that_the_original_does_not_know_are_refused_before_training(files, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        vg.unlearn_and_audit(TOWN.model(**options), **files, out=tmp_path / "out")
    assert not (tmp_path / "out" / "models").exists()
