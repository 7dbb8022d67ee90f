"""A training folder takes one run at a time, and loses nothing to a stop, to a second run or to a doubtful loss."""

from pathlib import Path

import pytest
import tiny

import vestige as vg
from vestige.activations.store.fingerprint import fingerprint
from vestige.unlearning import loop, run_folder
from vestige.unlearning.run_folder import RunFolder

STEPS = 3


def train(out, after_step=None, **recipe):
    def loss(model, step):
        return sum(weight.square().mean() for weight in model.module.parameters())

    recipe = {"method": "decay"} | recipe
    return loop.train(tiny.shared(), loss, STEPS, vg.Training(), recipe, out, after_step=after_step)


def stop(model, step):
    if step == 2:
        raise KeyboardInterrupt


@pytest.fixture(scope="module")
def expected():
    return fingerprint(train(None))


@pytest.fixture
def stopped(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, stop)
    return tmp_path


def test_a_second_run_is_refused_and_the_first_goes_on(tmp_path, expected):
    def second(model, step):
        with pytest.raises(BlockingIOError, match="another run is writing"):
            train(tmp_path)

    train(tmp_path, second)
    assert fingerprint(train(tmp_path)) == expected


def test_a_run_that_records_more_than_this_one_is_another_run(tmp_path):
    """A twin records the step that it follows, so its folder must not serve a run that would choose its own step."""
    train(tmp_path, follows=2)
    with pytest.raises(FileExistsError, match="another 'follows'"):
        train(tmp_path)


def test_a_file_put_in_a_stopped_run_s_folder_stays(stopped, expected):
    (stopped / "config.json").write_text("mine")
    with pytest.raises(FileExistsError, match=r"config\.json is in the way"):
        train(stopped, lambda *_: pytest.fail("the work began"))
    (stopped / "config.json").rename(stopped / "notes.json")
    with pytest.raises(FileExistsError, match="in the way of the trained model"):
        train(stopped, lambda *_: (stopped / "vestige-log.csv").write_text("mine"))
    assert (stopped / "vestige-log.csv").read_text() == "mine"
    (stopped / "vestige-log.csv").unlink()
    assert fingerprint(train(stopped, lambda *_: pytest.fail("it was trained again"))) == expected


def test_what_a_kill_leaves_is_cleared_by_the_next_run(stopped, expected, monkeypatch):
    def killed(tensors, path, metadata):
        Path(path).with_name(".tmpAb12Cd").touch()  # as safetensors names its own scratch file
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(run_folder, "save_file", killed)
        patch.setattr(run_folder.shutil, "rmtree", lambda *_, **__: None)
        train(stopped)
    assert list(stopped.rglob(".tmp*"))
    assert fingerprint(train(stopped)) == expected
    assert [path.name for path in stopped.rglob(".*") if path.suffix != ".lock"] == []


def test_a_checkpoint_that_holds_a_user_s_file_is_not_removed(tmp_path):
    folder, model = RunFolder(tmp_path), tiny.shared()
    for step in (1, 2, 2):
        folder.save_step(model.module, model.tokenizer, step)
    (tmp_path / "checkpoint-1" / "scores.csv").write_text("mine")
    with pytest.warns(UserWarning, match="left as it is"):
        folder.save_step(model.module, model.tokenizer, 1)
        folder.remove_step(1)
    folder.remove_step(2)
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]
    assert (tmp_path / "checkpoint-1" / "scores.csv").read_text() == "mine"


@pytest.mark.filterwarnings("ignore:.*cannot be resumed")
def test_a_loss_with_no_key_starts_again_and_is_never_served(tmp_path, monkeypatch, expected):
    monkeypatch.setattr(loop, "_CHECKPOINT_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path, stop, loss=None)
    taken = []
    train(tmp_path, lambda _, step: taken.append(step), loss=None)
    assert taken == [1, 2, 3]
    for recipe, message in (({"loss": None}, "cache_key"), ({"loss": "v1"}, "another 'loss'"), ({}, "another 'loss'")):
        with pytest.raises(FileExistsError, match=f"{message}.*open it with vg.load"):
            train(tmp_path, **recipe)
    assert fingerprint(vg.load(tmp_path)) == expected
