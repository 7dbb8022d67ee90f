import json
from dataclasses import replace

import pandas as pd
import pytest
import tiny
import torch
from lessons import FORGET, ITEMS, RETAIN, taught_model

import vestige as vg
from vestige.activations.store.fingerprint import fingerprint
from vestige.analyses.models.specs import model_specs
from vestige.unlearning import loop
from vestige.unlearning.built_in import gradient_ascent

SETS = {"forget": FORGET, "retain": RETAIN}
RUINOUS = {"method": "gradient_ascent", "training": vg.Training(epochs=24, learning_rate=1e-3), **SETS}


@pytest.fixture(scope="module")
def taught():
    return taught_model()


def said(model, items):
    replies = vg.generate(model, [item["prompt"] for item in items], chat=True, max_new_tokens=4)
    return sum(map(vg.metrics.gives_answer, replies, [item["answer"] for item in items])) / len(items)


def test_keep_returns_the_step_that_forgets_most_while_enough_is_retained(taught):
    last = vg.unlearn(taught, **RUINOUS)
    kept = vg.unlearn(taught, **RUINOUS, keep=0.5, checks=24)
    log = kept.log.set_index("step")
    assert said(last, SETS["retain"]) == log["retain_accuracy"][24] < 0.5
    assert said(kept, SETS["retain"]) == log["retain_accuracy"][kept.step] >= 0.5
    assert said(kept, SETS["forget"]) == log.query("retain_accuracy >= 0.5")["forget_accuracy"].min() < 1
    assert log["forget_loss"][1:].tolist() == last.log["forget_loss"].tolist()
    assert len(kept.plot_log()) == 2


def test_a_twin_is_the_reference_after_the_same_steps_and_pairs_with_each_checkpoint(taught, tmp_path):
    reference = tiny.shared(noise=0.05)
    options = {**RUINOUS, "keep": 0.5, "checks": 6, "checkpoints": 2, "reference": reference, "out": tmp_path}
    kept = vg.unlearn(taught, **options)
    assert kept.twin.step == kept.step < 24
    seen = {}

    def ascent(step):
        seen[step.number] = fingerprint(step.forget._model)
        return gradient_ascent(step)

    vg.unlearn(reference, **RUINOUS | {"method": ascent}, retain_weight=0)
    assert fingerprint(kept.twin) == seen[kept.step]
    assert fingerprint(vg.unlearn(taught, **options).twin) == fingerprint(kept.twin) != fingerprint(kept)
    specs = model_specs(taught, {"run": tmp_path}, {"run": tmp_path / "twin"})
    assert [spec.twin for spec in specs if spec.run] == [f"run (twin)/{spec.step}" for spec in specs if spec.run] != []


def test_keep_warns_if_no_step_will_do_and_refuses_a_model_with_nothing_to_keep(taught):
    with pytest.warns(UserWarning, match="no step forgot anything"):
        assert vg.unlearn(taught, **RUINOUS, keep=1, checks=1).step == 0
    with pytest.raises(ValueError, match="nothing to keep"):
        vg.unlearn(tiny.shared(noise=0.05), **RUINOUS, keep=0.9)


@pytest.mark.parametrize(
    "options", [{"keep": 90}, {"keep": 0}, {"checkpoints": 0}, {"checks": 1.5}, {"checkpoints": 2}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vg.unlearn(tiny.shared(), **SETS, **options)


@pytest.mark.parametrize("rank", [None, 2])
def test_checkpoints_make_a_run_that_the_audit_reads(taught, tmp_path, rank):
    options = RUINOUS | {"training": replace(RUINOUS["training"], lora_rank=rank)}
    last = vg.unlearn(taught, **options, checkpoints=3, checks=3, out=tmp_path)
    summary = vg.audit(taught, {"ga": tmp_path}, **SETS, max_new_tokens=4).summary
    log = pd.read_csv(tmp_path / "vestige-log.csv").set_index("step")
    assert summary["step"].tolist() == [8, 16, 24]
    assert summary["retain_said"].tolist() == log["retain_accuracy"][[8, 16, 24]].tolist()
    assert fingerprint(vg.load(tmp_path)) == fingerprint(last)
    assert (tmp_path / "vestige-log.png").read_bytes().startswith(b"\x89PNG")


def test_a_stopped_run_goes_on_to_the_same_step_and_log(taught, tmp_path, monkeypatch):
    options = RUINOUS | {"keep": 0.5, "checks": 6}
    whole = vg.unlearn(taught, **options)
    clip = torch.nn.utils.clip_grad_norm_
    calls = iter(range(22))
    with monkeypatch.context() as patch:
        patch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
        patch.setattr(torch.nn.utils, "clip_grad_norm_", lambda *given: (next(calls), clip(*given)))
        with pytest.raises(StopIteration):
            vg.unlearn(taught, **options, out=tmp_path)
    for _ in range(2):  # resumed, and then only loaded
        again = vg.unlearn(taught, **options, out=tmp_path)
        assert (again.step, fingerprint(again)) == (whole.step, fingerprint(whole))
        pd.testing.assert_frame_equal(again.log, whole.log)
    with pytest.raises(FileExistsError, match="keep"):
        vg.unlearn(taught, **RUINOUS, out=tmp_path)


@pytest.mark.parametrize("native", [True, False])
def test_mixed_precision_is_used_where_the_device_has_it_and_warns_elsewhere(native, tmp_path, monkeypatch, recwarn):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    training = vg.Training(epochs=2, learning_rate=1e-3)
    plain = vg.teach(tiny.shared(), ITEMS, training=training)
    mixed = vg.teach(tiny.shared(), ITEMS, training=replace(training, mixed_precision=True), out=tmp_path)
    assert mixed.module.dtype == torch.float32
    assert mixed.log["loss"].tolist() == pytest.approx(plain.log["loss"].tolist(), rel=0.02)
    assert (fingerprint(mixed) != fingerprint(plain)) == native
    assert any("no bfloat16" in str(warning.message) for warning in recwarn) != native
    assert json.loads(next(tmp_path.glob("vestige*.json")).read_text())["training"]["mixed_precision"]
