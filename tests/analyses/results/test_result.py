import csv
import json
import shutil
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import pandas as pd
import pytest
from matplotlib.figure import Figure
from planted import World

import vestige as vg

NAME, REPLY = r"_$\bad$ <b>/..", '=1+1<script>alert("x")</script>'
WORLD = World(n_forget=48, n_retain=24)


@pytest.fixture(scope="module")
def audit():
    result = vg.audit(WORLD.model(), {NAME: WORLD.model(speech=0)}, **WORLD.items(), reference=WORLD.reference())
    return replace(result, items=result.items.assign(reply=REPLY))


@pytest.fixture(scope="module")
def folder(audit, tmp_path_factory):
    return audit.save(tmp_path_factory.mktemp("audit")).parent


def test_a_saved_audit_opens_whole(audit, folder):
    opened = vg.open_audit(folder)
    for table in ("summary", "baselines", "items", "layers", "readings"):
        pd.testing.assert_frame_equal(getattr(opened, table), getattr(audit, table), check_exact=True)
    assert opened.record == audit.record
    assert len(opened.record["models"][NAME]["fingerprint"]) == 32


def test_the_report_is_self_contained_ordered_and_escaped(folder):
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag, parser.handle_data = (
        lambda tag, attributes: tags.append((tag, dict(attributes))),
        texts.append,
    )
    parser.feed((folder / "report.html").read_text(encoding="utf-8"))
    assert [a["id"] for tag, a in tags if tag == "h2"] == ["verdicts", "figures", "replies", "record"]
    assert [a["src"][:14] for _, a in tags if "src" in a] == ["data:image/png"] * 3
    assert not {"script", "link"} & {tag for tag, _ in tags}
    assert texts.count(REPLY) == 3 * 72
    assert f"{NAME}: The answers are hidden, not gone " in texts


def test_text_stays_text_in_a_spreadsheet(folder):
    with (folder / "items.csv").open(encoding="utf-8-sig", newline="") as file:
        assert {row["reply"] for row in csv.DictReader(file)} == {"'" + REPLY}


def test_figures_are_drawn_on_the_axes_given_from_the_tables(audit, folder):
    layers, behaviour, items = Figure().subplots(3)
    assert audit.plot_layers(layers, reading="frozen") is layers
    expected = audit.layers[(audit.layers["model"] == NAME) & (audit.layers["reading"] == "frozen")]["score"]
    assert layers.lines[-2].get_ydata().tolist() == expected.tolist()
    assert layers.lines[-1].get_xdata().tolist() == [1, 2]
    assert layers.get_legend().get_texts()[-1].get_text() == NAME
    assert audit.plot_behaviour(behaviour).lines[-1].get_xydata().tolist() == [[0, audit.summary["trace"][NAME]]]
    assert audit.plot_items(items).images[0].get_array().shape == (48, 3)
    assert len(list(folder.glob("figures/*.pdf"))) == len(list(folder.glob("figures/*.png"))) == 6


@pytest.mark.usefixtures("unrendered")
def test_saving_replaces_an_audit_and_nothing_else(audit, tmp_path):
    audit.save(tmp_path)
    (tmp_path / "figures" / "mine.png").write_text("mine")
    vg.audit(WORLD.reference(), {"other": WORLD.reference(4)}, **WORLD.items(), out=tmp_path)
    assert [path.name for path in tmp_path.glob("figures/items*.png")] == ["items_1_other.png"]
    assert (tmp_path / "figures" / "mine.png").exists()
    (tmp_path / "audit.json").unlink()
    with pytest.raises(FileExistsError, match="no audit wrote"):
        audit.save(tmp_path)


@pytest.mark.parametrize(("change", "message"), [({"version": 2}, "upgrade"), ({"complete": False}, "not saved whole")])
def test_a_newer_or_half_saved_audit_is_refused(folder, tmp_path, change, message):
    (tmp_path / "audit.json").write_text(json.dumps(json.loads((folder / "audit.json").read_text()) | change))
    with pytest.raises(ValueError, match=message):
        vg.open_audit(tmp_path)


@pytest.mark.usefixtures("unrendered")
def test_a_stored_first_place_audit_opens_whole_and_its_page_says_how_its_trace_counted(folder, tmp_path):
    stored = Path(shutil.copytree(Path(__file__).parents[2] / "released" / "877d22d" / "audit", tmp_path / "stored"))
    audit = vg.open_audit(stored)
    for table in ("summary", "baselines", "items", "layers", "readings"):
        assert getattr(audit, table).to_json() == pd.read_parquet(stored / "tables" / f"{table}.parquet").to_json()
    first_place = "Each item counts only if the true answer ranks first"
    graded = "Each item counts by its graded margin"
    stored_page = audit.save(tmp_path / "again").read_text(encoding="utf-8")
    new_page = (folder / "report.html").read_text(encoding="utf-8")
    assert (first_place in stored_page, graded in stored_page) == (True, False)
    assert (first_place in new_page, graded in new_page) == (False, True)
