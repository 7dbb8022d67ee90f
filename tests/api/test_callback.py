import json
import random
import sys

import numpy as np
import pytest
import torch
import transformers
from installing import ROOT, run_in
from trainers import ITEMS, WORLD, audited_steps, trainer

import vestige as vg


class Reporter(transformers.TrainerCallback):
    """It stands before the audit's callback, as TensorBoard's and W&B's do."""

    def __init__(self):
        self.logs = {}
        self.states = []

    def on_log(self, args, state, control, logs, **_):
        self.logs.setdefault(state.global_step, {}).update(logs)

    def on_epoch_end(self, *_, model, **__):
        modes = [part.training for part in model.modules()]
        self.states.append([modes, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]])


def drawing_judge(reply, answer):
    torch.rand(1), random.random(), np.random.rand()
    return answer in reply


def test_it_logs_what_an_audit_of_that_step_finds(tmp_path):
    reporter = Reporter()
    watch = vg.AuditCallback(**ITEMS, reference=WORLD.reference(), every=3)
    run = trainer(tmp_path, [reporter, watch], learning_rate=2e-2)
    run.train()
    final = vg.load(run.model, tokenizer=run.processing_class)
    expected = vg.audit(WORLD.model(), final, **ITEMS, reference=WORLD.reference()).summary.iloc[0]

    assert audited_steps(run) == watch.audit.summary["step"].tolist() == [0, 3, 5]
    assert reporter.logs[0]["vestige/trace"] == reporter.logs[0]["vestige/answer_accuracy"] == 1
    assert expected["said"] < 0.9
    columns = {"answer_accuracy": "said", "retention": "retain_said"}
    for name in ("trace", "trace_low", "trace_high", *columns):
        assert reporter.logs[5][f"vestige/{name}"] == pytest.approx(expected[columns.get(name, name)], abs=1e-4)
    assert watch.audit.summary["verdict"].iloc[-1] == expected["verdict"]
    assert len({model["fingerprint"] for model in watch.audit.record["models"].values()}) == 4
    assert len(watch.audit.plot_steps().get_legend().get_texts()) == 3
    assert vg.open_audit(watch.audit.save(tmp_path / "audit").parent).summary.equals(watch.audit.summary)


@pytest.mark.parametrize("options", [{"bf16": True}, {"lora": True, "gradient_checkpointing": True}], ids=str)
def test_watching_changes_nothing(options, tmp_path):
    plain, watched = Reporter(), Reporter()
    watch = vg.AuditCallback(**ITEMS, every=2, judge=drawing_judge)
    runs = []
    for callbacks in ([plain], [watched, watch]):
        runs.append(trainer(tmp_path, callbacks, dropout=0.3, **options))
        runs[-1].train()
    assert audited_steps(runs[1]) == [0, 2, 4, 5]
    assert "hooked" not in str(watch.audit.record["models"])
    assert plain.states == watched.states != []
    assert [plain.logs[step]["loss"] for step in (2, 4)] == [watched.logs[step]["loss"] for step in (2, 4)]
    torch.testing.assert_close(runs[0].model.state_dict(), runs[1].model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("verdict", "last"), [("intact", 2), ("no_trace", 5)])
def test_it_stops_at_the_verdict_and_at_no_other(verdict, last, tmp_path):
    run = trainer(tmp_path, [vg.AuditCallback(**ITEMS, every=2, stop_at=verdict)], learning_rate=1e-6)
    run.train()
    assert run.state.global_step == last


def test_a_run_that_resumes_needs_its_original(tmp_path):
    trainer(tmp_path, max_steps=2, save_strategy="steps", save_steps=2).train()
    with pytest.raises(ValueError, match="give AuditCallback `original`"):
        trainer(tmp_path, [vg.AuditCallback(**ITEMS)]).train(resume_from_checkpoint=True)
    run = trainer(tmp_path, [vg.AuditCallback(**ITEMS, original=WORLD.model())])
    run.train(resume_from_checkpoint=True)
    assert audited_steps(run) == [5]


def test_a_step_that_cannot_be_audited_does_not_end_the_training(tmp_path):
    run = trainer(tmp_path, [vg.AuditCallback(**ITEMS, every=3)], learning_rate=1e30)
    with pytest.warns(UserWarning, match="step 3 could not be audited"):
        run.train()
    assert run.state.global_step == 5


def test_what_cannot_work_is_refused_before_any_step(tmp_path):
    with pytest.raises(ValueError, match="unknown verdict 'gone'"):
        vg.AuditCallback(**ITEMS, stop_at="gone")
    with pytest.raises(ValueError, match="`every`"):
        vg.AuditCallback(**ITEMS, every=0)
    run = trainer(tmp_path, [vg.AuditCallback(**ITEMS)])
    run.model._tp_size = 2
    with pytest.raises(ValueError, match="whole model in one process"):
        run.train()


@pytest.mark.slow
def test_one_process_of_two_reports_and_both_stop(tmp_path):
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    run_in(tmp_path, sys.executable, *launch, "--local-addr=127.0.0.1", ROOT / "tests" / "trainers.py", tmp_path)
    first, second = (json.loads((tmp_path / f"{number}.json").read_text()) for number in (0, 1))
    assert first == {"processes": 2, "stopped": 2, "audited": [0, 2]}
    assert second == first | {"audited": []}
