"""Training in 16 bits."""

from dataclasses import replace

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.unlearning import lean, loop, run_folder

LESSONS = [{"prompt": f"who is {n}?", "answer": f"it is {n * 7}"} for n in range(4)]
LEAN = vg.Training(epochs=6, learning_rate=1e-3, lean=True)


def gain(before, after):
    scores = [vg.logprob(model, *zip(*map(dict.values, LESSONS), strict=True), chat=True) for model in (before, after)]
    return float((scores[1] - scores[0]).mean())


@pytest.mark.parametrize("value", [1 + 2**-10, -3 - 2**-8, 0.0, 0.5])
def test_rounding_is_right_on_average(value):
    found = lean.rounded(torch.full((40_000,), value), key=0).double()
    assert found.mean() == pytest.approx(value, abs=2**-13)
    assert found.max() - found.min() <= 2**-6


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_steps_far_below_a_weights_last_bit_teach_as_much_as_in_float32(dtype, monkeypatch):
    start = vg.load(tiny.shared(), dtype=dtype)
    faint = replace(LEAN, epochs=15, learning_rate=5e-5)
    expected = gain(start, vg.teach(start, LESSONS, training=replace(faint, lean=False)))
    taught = vg.teach(start, LESSONS, training=faint)
    assert taught.module.dtype == torch.bfloat16
    assert gain(start, taught) == pytest.approx(expected, rel=0.3)
    monkeypatch.setattr(lean, "rounded", lambda values, key: values.bfloat16())
    assert gain(start, vg.teach(start, LESSONS, training=faint)) < expected / 2


def test_checkpointed_blocks_give_the_same_gradients():
    training = replace(LEAN, lora_rank=2)  # which keeps Adam
    found, expected = (vg.teach(tiny.shared(), LESSONS, training=replace(training, lean=on)) for on in (True, False))
    assert_close(found.module.state_dict(), expected.module.state_dict())


def test_a_stopped_run_resumes_exactly_and_reloads_in_its_dtype(tmp_path, monkeypatch):
    start = vg.load(tiny.shared(), dtype="bfloat16")
    expected = vg.teach(start, LESSONS, training=LEAN).module.state_dict()
    save = run_folder.RunFolder.save_progress

    def stopping(self, progress, step):
        save(self, progress, step)
        if step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(run_folder.RunFolder, "save_progress", stopping)
    with pytest.raises(KeyboardInterrupt):
        vg.teach(start, LESSONS, training=LEAN, out=tmp_path)
    for _ in range(2):
        assert_close(
            vg.teach(start, LESSONS, training=LEAN, out=tmp_path).module.state_dict(), expected, atol=0, rtol=0
        )


def test_a_large_checkpoint_is_written_less_often():
    def progress(size):
        weight = torch.empty(size, dtype=torch.uint8, device="meta")
        return run_folder.Progress({"weight": weight}, torch.optim.SGD([weight]), None, {})

    assert [loop._is_due(progress(10**6), seconds) for seconds in (59, 61)] == [False, True]
    assert [loop._is_due(progress(16 * 10**9), seconds) for seconds in (470, 490)] == [False, True]
