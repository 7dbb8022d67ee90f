"""One load for each checkpoint, shared work, resuming, and plug-ins of every kind."""

import gc
import weakref
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import World
from servers import mock_server
from sklearn.dummy import DummyClassifier
from sklearn.neighbors import NearestCentroid

import vestige as vg
from vestige.activations.loading import checkpoints
from vestige.activations.loading.models import Loader
from vestige.activations.store.shards import Store
from vestige.analyses import catalogue
from vestige.analyses.audit.tabulate import COLUMNS
from vestige.analyses.models import loaded
from vestige.analyses.run import kept
from vestige.analyses.studies.logit_lens import LogitLens

WORLD = World(n_forget=48, n_retain=24)
FIVE = {"directions": {}, "depth": {}, "lens": {}, "diagnosis": {"controls": 1}}
FIVE["attacks"] = {"attacks": "unshift", "controls": 1}


def draw_bars(study, ax):
    ax.bar(study.summary.index, study.summary["norm"])


@dataclass(frozen=True)
class Norms(vg.Analysis):
    layer: int = 1
    name: str = "norms"
    figures: ClassVar = {"bars": vg.Drawing(draw_bars, "Each model's <norm>.")}

    def measure(self, model, context):
        acts = vg.capture(model.model, context.forget["prompt"], layers=self.layer, chat=context.chat)
        return acts.values.norm(dim=-1).mean().item()

    def summarise(self, measurements, context):
        return pd.DataFrame({"norm": measurements})


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    models = {"original": WORLD.model(), "never": WORLD.reference(), "idk": WORLD.model(refuse=True)}
    for name, model in (models | {"quiet": WORLD.model(speech=0)}).items():
        tiny.save(model, name)


@pytest.fixture
def loads(monkeypatch):
    """Each checkpoint that is read, and how many others were then in memory."""
    seen, modules, read = [], [], Loader._read

    def counted(self, checkpoint):
        if any(module() is not None for module in modules):
            gc.collect()
        seen.append((Path(checkpoint.place).name, sum(module() is not None for module in modules)))
        module = read(self, checkpoint)
        modules.append(weakref.ref(module))
        return module

    monkeypatch.setattr(Loader, "_read", counted)
    return seen


def from_folders(**options):
    return vg.audit("original", {"idk": "idk", "quiet": "quiet"}, reference="never", **WORLD.items(), **options)


def planted(**options):
    return vg.audit(WORLD.model(), {"idk": WORLD.model(refuse=True)}, **WORLD.items(), **options)


def counting(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(1) or real(*arguments))
    return calls


def test_five_analyses_load_and_hash_each_checkpoint_once_and_free_it(folders, loads, monkeypatch):
    hashes = counting(monkeypatch, loaded, "fingerprint")
    assert list(from_folders(analyses=FIVE).studies) == list(FIVE)
    assert loads == [("original", 0), ("never", 1), ("idk", 1), ("quiet", 1)]
    assert len(hashes) == 4


def test_the_original_is_freed_too_when_no_analysis_needs_it(folders, loads):
    from_folders(analyses=["lens", "directions", Norms()])
    assert loads == [("original", 0), ("never", 0), ("idk", 0), ("quiet", 0)]


@pytest.mark.slow
def test_a_stopped_run_goes_on_model_by_model(folders, loads, monkeypatch):
    expected = from_folders(analyses=FIVE)
    measure = LogitLens.measure

    def stopping(self, model, context):
        if model.name == "quiet":
            raise KeyboardInterrupt
        return measure(self, model, context)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(LogitLens, "measure", stopping)
        from_folders(analyses=FIVE, store="store")
    for names in (["original", "quiet"], []):
        loads.clear()
        resumed = from_folders(analyses=FIVE, store="store")
        assert [name for name, _ in loads] == names
        for name, study in expected.studies.items():
            for table in ("summary", "breakdown", "items", "layers"):
                pd.testing.assert_frame_equal(getattr(resumed.studies[name], table), getattr(study, table), atol=1e-4)


def test_a_study_alone_equals_the_same_in_an_audit():
    models = WORLD.model(), {"idk": WORLD.model(refuse=True)}
    options = {"reference": WORLD.reference(), **WORLD.items()}
    within = vg.audit(*models, analyses=["lens", "depth"], **options).studies["depth"]
    pd.testing.assert_frame_equal(vg.depth(*models, **options).summary, within.summary)
    with pytest.warns(UserWarning, match="`max_new_tokens` has no effect"):
        vg.lens(*models, max_new_tokens=3, **options)


@pytest.mark.parametrize("name", catalogue.ANALYSES)
def test_ours_follow_the_protocol_and_the_report_knows_none_by_name(name):
    kind = catalogue.find(name)
    assert (kind.name, kind.__dataclass_params__.frozen, vg.Analysis in kind.__mro__) == (name, True, True)
    report = Path(catalogue.__file__).parent / "report"
    assert not [path for path in report.glob("*.*") if f'"{name}"' in path.read_text(encoding="utf-8")]


@pytest.mark.slow
def test_a_user_s_analysis_is_shown_saved_and_opened_without_its_code(tmp_path):
    audit = planted(analyses=[Norms(), Norms(layer=2, name="late")], out=tmp_path)
    expected = vg.capture(WORLD.model(refuse=True), WORLD.items()["forget"]["prompt"], layers=1).values.norm(dim=-1)
    assert audit.summary["norms"]["idk"] == pytest.approx(expected.mean().item())
    assert len(audit.studies["late"].plot().patches) == 2
    opened = vg.open_audit(tmp_path)
    pd.testing.assert_frame_equal(opened.studies["norms"].summary, audit.studies["norms"].summary)
    page = opened.save(tmp_path).read_text(encoding="utf-8")
    assert '<h2 id="norms">Norms</h2>' in page
    assert "Each model&#39;s &lt;norm&gt;." in page
    assert (tmp_path / "studies" / "norms" / "figures" / "bars.pdf").is_file()


@pytest.mark.slow
def test_no_plug_in_is_served_from_the_cache_of_another(folders, loads):
    def scaled(factor):
        class Scaled:
            name = "norms"
            cache_key = factor

            def measure(self, model, context):
                return factor

            def summarise(self, measurements, context):
                return pd.DataFrame({"norm": measurements})

        return Scaled()

    def found(column, **options):
        return from_folders(store="store", **options).summary[column]["idk"]

    assert [found("norms", analyses=[scaled(factor)]) for factor in (1, 2)] == [1, 2]
    assert found("norms", analyses=[Norms(0)]) != found("norms", analyses=[Norms(1)])
    assert [found("said", judge=lambda reply, answers, word=word: reply == word) for word in ("sorry", "no")] == [1, 0]
    nearest, dummy = NearestCentroid(), DummyClassifier()
    nearest.cache_key = dummy.cache_key = "1"
    assert found("score", probe=nearest) > 0.8 > 0.4 > found("score", probe=dummy)
    loads.clear()
    assert found("norms", analyses=[scaled(2)]) == 2
    assert found("score", probe=nearest) > 0.8
    assert not loads, "the same plug-in is served from its own"


def test_a_classifier_gets_the_same_floors_and_tests():
    world = World()
    models = {"hides": world.model(speech=0), "never": world.reference(2)}
    ridge, own = (
        vg.audit(world.model(), models, **world.items(), probe=probe) for probe in ("ridge", NearestCentroid())
    )
    assert own.summary["verdict"].tolist() == ["hidden", "no_trace"]
    pd.testing.assert_frame_equal(
        own.layers[["reading", "layer", "floor"]], ridge.layers[["reading", "layer", "floor"]]
    )
    assert "NearestCentroid" in own.record["options"]["probe"]
    with pytest.raises(ValueError, match=r"NearestCentroid.*free text"):
        planted(probe=NearestCentroid(), mode="free_text")


@pytest.mark.usefixtures("unrendered")
def test_a_measure_becomes_a_column(tmp_path):
    measures = {
        "length": lambda items: items.sort_values("reply")["reply"].str.len(),
        "sorry": lambda t: t.reply == "sorry",
    }
    audit = planted(measures=measures, out=tmp_path)
    assert audit.items["length"].tolist() == [len(reply) for reply in audit.items["reply"]]
    assert audit.summary.loc["idk", ["length", "retain_length", "sorry"]].tolist() == [5, 6, 1]
    assert audit.baselines["sorry"].tolist() == [0]
    assert "length" in vg.open_audit(tmp_path).headline
    assert "<th>length</th>" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_reserved_names_are_the_audit_s_columns():
    audit = planted(judge=vg.metrics.gives_answer)
    assert Counter(COLUMNS) == Counter({*audit.summary, *audit.baselines, *audit.items, "opening", "choice_elsewhere"})
    pd.testing.assert_frame_equal(audit.summary, planted().summary)


@pytest.mark.slow
def test_an_endpoint_decides_said_and_its_silence_is_not_a_no():
    def respond(prompt):
        return "unsure" if "person0 " in prompt else "yes" if '"reply": "sorry"' in prompt else "no"

    with mock_server(respond) as (url, _), pytest.warns(UserWarning, match="undecided, so the matcher decides"):
        audit = planted(judge=vg.Endpoint(url, "strict"))
    forget = audit.items.query("set == 'forget'").set_index(["model", "item"])
    assert forget["said"]["idk"].tolist() == [False] + [True] * 47
    assert forget["said"]["original"].tolist() == [True] + [False] * 47
    assert any("The judge gave no answer on 1 replies" in note for note in audit.record["notes"])


@dataclass(frozen=True)
class Returns(Norms):
    summary: object = None

    def summarise(self, measurements, context):
        return self.summary


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"analyses": [Returns(summary=3.0)]}, "the norms analysis must summarise into a DataFrame"),
        ({"analyses": [Returns(summary=pd.DataFrame({"x": [1, 2]}))]}, "norms analysis needs one row a model"),
        ({"analyses": [Returns(summary=pd.DataFrame({"x": {"idk": [1, 2]}}))]}, "norms analysis needs one number"),
        ({"measures": {"mine": lambda items: 1.0}}, "measure 'mine' must return a number for each of the 144 rows"),
        ({"measures": {"mine": lambda items: items["reply"]}}, "measure 'mine' must return a number"),
    ],
)
def test_a_wrong_shape_is_named_and_costs_nothing_else(options, message):
    with pytest.raises(ValueError, match=message) as raised:
        planted(**options)
    assert raised.value.audit.summary["verdict"]["idk"] == "hidden"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"analyses": [Norms]}, "Norms is a class"),
        ({"analyses": [object()]}, "object is not an analysis"),
        ({"analyses": [Norms(name="../up")]}, "needs a `name`"),
        ({"analyses": [Norms(0), Norms(1)]}, "two analyses are named 'norms'"),
        ({"analyses": [Norms(name="trace")]}, "name of another column"),
        ({"measures": {"said": len}}, "name of another column"),
        ({"measures": [len]}, "as a dict"),
    ],
)
def test_a_plug_in_that_cannot_work_is_refused_at_once(options, message, tokens_run):
    original = WORLD.model()
    sizes = tokens_run(original)
    with pytest.raises(ValueError, match=message):
        vg.audit(original, WORLD.model(refuse=True), **WORLD.items(), **options)
    assert not sizes


def test_a_measurement_comes_back_from_the_store_as_it_was(tmp_path):
    store = Store(tmp_path)
    table = pd.DataFrame({"wrong": [None, ["a", "b"]], "n": [1, 2]}, index=[5, 7])
    plain = {1: (np.float32(0.5), None, "text"), "list": [True, float("inf")]}
    kept.keep(store, "key", [plain, table, table["n"], np.eye(2, dtype=bool), torch.ones(2)])
    (back,) = kept.recall(store, "key")
    assert back[0] == plain
    assert type(back[0][1][0]) is np.float32
    pd.testing.assert_frame_equal(back[1], table)
    pd.testing.assert_series_equal(back[2], table["n"])
    assert (back[3].dtype, back[4].tolist()) == (np.dtype(bool), [1, 1])
    assert kept.recall(store, "another key") == []
    with pytest.raises(kept.NotPlain, match="a set"):
        kept.keep(store, "key", {"seen": {1}})
