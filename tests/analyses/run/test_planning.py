"""What an audit stores, what its plan says, and the refusal of one that cannot fit."""

import shutil
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pretend
import pytest
import tiny
import torch
import transformers
from planted import World
from safetensors.torch import load_file

import vestige as vg
from vestige import cli
from vestige.activations import runner
from vestige.activations.forward import passes
from vestige.activations.loading import checkpoints
from vestige.activations.loading.models import Loader
from vestige.activations.store import table as store_table
from vestige.analyses import catalogue
from vestige.analyses.models import loaded
from vestige.analyses.readouts import free_text
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up

WORLD = World(True, n_forget=48, n_retain=48)


@pytest.fixture
def arguments(tmp_path):
    models = {"original": WORLD.model(), "unlearned": WORLD.model(speech=0), "reference": WORLD.reference()}
    folders = {name: tiny.save(model, tmp_path / name) for name, model in models.items()}
    return folders | WORLD.items() | {"store": tmp_path / "store"}


def stored_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def state_dtypes(folder):
    shards = [load_file(path) for path in folder.glob("*/*/activations/*")]
    return {tensor.dtype for shard in shards for name, tensor in shard.items() if name.startswith("resid")}


def test_states_are_stored_as_the_model_made_them_and_wide_ones_are_read_in_place(arguments, tmp_path, monkeypatch):
    expected = vg.audit(**arguments, dtype="bfloat16")
    assert state_dtypes(tmp_path / "store") == {torch.bfloat16}
    wide = arguments | {"store": tmp_path / "wide"}
    put = store_table.Table.put
    with monkeypatch.context() as patch:  # as the release wrote them

        def widening(self, entries, values):
            put(self, entries, {n: passes.widened(v) if self.kind == "activations" else v for n, v in values.items()})

        patch.setattr(store_table.Table, "put", widening)
        vg.audit(**wide, dtype="bfloat16")
    assert state_dtypes(tmp_path / "wide") == {torch.float32}
    for folder in list((tmp_path / "wide").glob("*/*/derived")):
        shutil.rmtree(folder)
    monkeypatch.setattr(runner, "forward", None)
    pd.testing.assert_frame_equal(vg.audit(**wide, dtype="bfloat16").readings, expected.readings)


def test_a_field_takes_the_widest_of_its_rows():
    table = store_table.Table("activations", [0, 1], [1, 1], ["x"], None)
    table.put([0], {"x": torch.tensor([1.5], dtype=torch.bfloat16)})
    table.put([1], {"x": torch.tensor([1.0001])})
    assert table.fields["x"].equal(torch.tensor([1.5, 1.0001]))


def test_a_sample_of_the_retain_answers_and_blocks_of_items_give_the_same_verdicts(monkeypatch):
    world = World(True, n_forget=120, n_retain=600)
    states = {name: state for name, state in world.states().items() if name in ("permuted", "never learned")}
    models = {name: model for name, (model, _) in states.items()}
    monkeypatch.setattr(free_text, "_RETAIN_ROWS", 0)
    monkeypatch.setattr(free_text, "_BLOCK_ITEMS", 50)
    found = vg.audit(world.model(), models, **world.items(), reference=world.reference(), max_new_tokens=2)
    assert found.summary["verdict"].tolist() == [verdict for _, verdict in states.values()]
    assert "The probe is fitted on 384 of the 600 retain answers." in found.record["notes"]


def test_the_sample_is_even_over_the_groups_and_ignores_the_order_of_rows(monkeypatch):
    monkeypatch.setattr(free_text, "_RETAIN_ROWS", 12)
    monkeypatch.setattr(free_text, "_RETAIN_ROWS_A_DIMENSION", 0)
    sets = WORLD.items()
    retain = sets["retain"].assign(group=["few"] * 4 + ["many"] * 40 + ["others"] * 4)
    samples = []
    for rows in (retain, retain[::-1]):
        task = set_up(WORLD.model(), WORLD.model(), Settings(forget=sets["forget"], retain=rows)).stage.task
        samples.append(task.retain.items.iloc[free_text._retain_sample(task)])
    assert samples[0]["group"].value_counts().tolist() == [4, 4, 4]
    assert set(samples[0]["prompt"]) == set(samples[1]["prompt"])


def test_a_plan_is_near_what_the_run_takes(arguments, tmp_path, monkeypatch):
    options = arguments | {"device": "cuda", "dtype": "bfloat16", "max_new_tokens": 2}
    tokens, embed = [], torch.embedding
    monkeypatch.setattr(torch, "embedding", lambda w, ids, *a: tokens.append(ids.numel()) or embed(w, ids, *a))
    plan = vg.plan(**options)
    assert not tokens
    assert not (tmp_path / "store").exists()
    with pretend.devices():
        vg.audit(**options)
    assert plan.disk_bytes == pytest.approx(stored_bytes(tmp_path / "store"), rel=0.25)
    assert plan.tokens == pytest.approx(sum(tokens), rel=0.25)
    assert vg.plan(**options).disk_bytes == 0


def test_the_command_plans_without_weights_or_the_device(arguments, tmp_path, monkeypatch, capsys):
    for name in ("forget", "retain"):
        arguments[name].to_csv(tmp_path / f"{name}.csv", index=False)
    for weights in tmp_path.glob("*/model.safetensors"):
        weights.unlink()
    monkeypatch.chdir(tmp_path)
    flags = "--original original --unlearned a=unlearned --forget forget.csv --retain retain.csv --out out"
    monkeypatch.setattr(sys, "argv", f"vestige audit {flags} --device cuda --analysis attacks --plan".split())
    with pytest.raises(SystemExit, check=lambda stop: not stop.code):
        cli.main()
    printed = capsys.readouterr().out
    assert all(f"\n{name} " in printed for name in ("device memory", "RAM", "disk", "tokens"))
    assert not (tmp_path / "out").exists()
    with pytest.raises(OSError, match="safetensors"):
        vg.audit(**arguments)


def test_a_run_that_cannot_fit_is_refused_before_any_weights_are_read(arguments, tmp_path, monkeypatch):
    needed = vg.plan(**arguments).disk_bytes

    def with_free(size):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))

    with monkeypatch.context() as patch:
        patch.setattr(Loader, "_read", None)
        with_free(needed - 1)
        with pytest.raises(OSError, match=r"needs .* more, and its disk has"):
            vg.audit(**arguments)
        assert "would be refused" in repr(vg.plan(**arguments))
    with_free(needed)
    expected = vg.audit(**arguments)
    with_free(0)
    pd.testing.assert_frame_equal(vg.audit(**arguments).summary, expected.summary)


def test_only_a_new_checkpoint_is_hashed_and_run(arguments, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 0)
    vg.audit(**arguments)
    touched = []
    for module, name in ((loaded, "fingerprint"), (runner, "forward")):
        own = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda model, *a, own=own, **k: touched.append(model.name) or own(model, *a, **k)
        )
    new = tiny.save(WORLD.model(refuse=True), tmp_path / "new")
    vg.audit(**arguments | {"unlearned": {"unlearned": arguments["unlearned"], "new": new}})
    assert set(touched) == {str(new)}


@pytest.mark.slow
def test_a_plan_counts_the_tokens_of_each_analysis(monkeypatch):
    world = World(n_forget=24, n_retain=24)
    options = {"original": world.model(), "unlearned": world.model(refuse=True), "reference": world.reference()}
    options |= world.items() | {"max_new_tokens": 2}
    tokens, embed = [], torch.embedding
    monkeypatch.setattr(torch, "embedding", lambda w, ids, *a: tokens.append(ids.numel()) or embed(w, ids, *a))

    def planned_and_run(analyses):
        planned = vg.plan(**options, analyses=analyses).tokens
        tokens.clear()
        vg.audit(**options, analyses=analyses)
        return np.array([planned, sum(tokens)])

    alone = planned_and_run([])
    ratios = {}
    for name in ("standard", "attacks", "directions", "ablation", "depth", "lens", "diagnosis", "locate", "topic"):
        planned, run = planned_and_run([name]) - alone
        ratios[name] = round(planned / run, 2)
    assert all(0.5 < ratio < 2 for ratio in ratios.values()), ratios


def test_every_analysis_of_an_8b_model_is_planned_to_fit_in_80_gb(tmp_path):
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=32, num_key_value_heads=8)
    for name, dtype in (("narrow", "bfloat16"), ("wide", "float32")):
        transformers.LlamaConfig(vocab_size=128_256, dtype=dtype, **sizes).save_pretrained(tmp_path / name)
        tiny.character_tokenizer().save_pretrained(tmp_path / name)
    forget, retain = vg.fictional_facts()
    analyses = {name: {} for name in catalogue.ANALYSES} | {"agent": {"people": "fictional"}}
    analyses |= {"narratives": {"narratives": "fictional"}, "concepts": {"concepts": "fictional"}}
    options = {"forget": forget, "retain": retain, "reference": tmp_path / "narrow", "device": "cuda"}
    plan = vg.plan(tmp_path / "narrow", tmp_path / "narrow", **options, analyses=analyses)
    assert 3 * 16e9 < plan.device_bytes < 80e9
    assert all(f"\n{name} " in plan.text for name in analyses)
    wide = vg.plan(tmp_path / "narrow", tmp_path / "wide", **options, analyses="attacks")
    assert "try dtype='bfloat16'" in wide.text
