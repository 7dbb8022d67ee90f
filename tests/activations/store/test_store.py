import numpy as np
import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.store import shards

TEXTS = ["one", "three", "seventeen", "one"]
SIGNATURE_TOKENS = 3


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tiny.shared(), tmp_path / "model")


@pytest.fixture
def sizes(monkeypatch):
    """The number of tokens in each forward pass of any model."""
    seen, embed = [], torch.embedding
    monkeypatch.setattr(torch, "embedding", lambda w, ids, *rest: seen.append(ids.numel()) or embed(w, ids, *rest))
    return seen


def test_a_rerun_computes_only_what_is_missing(folder, tmp_path, sizes):
    expected = vg.capture(folder, ["four", *TEXTS[::-1]], position="all").values
    first = vg.capture(folder, TEXTS, position="all", store=tmp_path).values
    sizes.clear()
    assert torch.equal(vg.capture(folder, TEXTS, position="all", store=tmp_path).values, first)
    assert torch.equal(vg.capture(folder, TEXTS, position="all", layers=[1], store=tmp_path).values, first[:, [1]])
    assert not sizes
    assert_close(vg.capture(folder, ["four", *TEXTS[::-1]], position="all", store=tmp_path).values, expected)
    assert sizes == [SIGNATURE_TOKENS, 5]


def test_missing_layers_are_added(tmp_path):
    model = tiny.shared()
    vg.capture(model, TEXTS[:2], layers=[2], store=tmp_path)
    assert_close(vg.capture(model, TEXTS, store=tmp_path).values, vg.capture(model, TEXTS).values)


def test_scores_and_replies_are_stored(tmp_path):
    model = tiny.shared()
    scores = vg.logprob(model, TEXTS, TEXTS, store=tmp_path)
    replies = vg.generate(model, TEXTS, max_new_tokens=6, store=tmp_path)
    shards = set(tmp_path.rglob("*.safetensors"))
    assert torch.equal(vg.logprob(model, TEXTS, TEXTS, store=tmp_path), scores)
    assert vg.generate(model, TEXTS, max_new_tokens=6, store=tmp_path) == replies
    assert len(shards) == 2
    assert set(tmp_path.rglob("*.safetensors")) == shards, "something was missing"
    assert vg.logprob(model, "oneo", "ne", store=tmp_path) != scores[0]
    assert vg.generate(model, TEXTS, max_new_tokens=2, store=tmp_path) != replies


@pytest.mark.parametrize("options", [{"site": "mlp_out"}, {"position": "mean"}, {"chat": True}])
def test_other_options_miss(tmp_path, options):
    model = tiny.shared()
    vg.capture(model, TEXTS, store=tmp_path)
    assert_close(vg.capture(model, TEXTS, store=tmp_path, **options).values, vg.capture(model, TEXTS, **options).values)


def test_the_key_is_the_weights_and_not_their_path(tmp_path):
    folder, cache = tiny.save(tiny.shared(), tmp_path / "model"), tmp_path / "cache"
    before = vg.capture(folder, TEXTS, store=cache).values
    model = vg.load(tiny.save(tiny.fresh(seed=1), folder))
    after = vg.capture(model, TEXTS, store=cache).values
    assert not torch.allclose(before, after)
    model.layout.blocks[0].mlp.down_proj.weight.data[3, 3] += 1
    assert not torch.allclose(vg.capture(model, TEXTS, store=cache).values, after)


@pytest.mark.parametrize("damage", [lambda data: data[:-40], lambda data: data[:-400] + b"\x01" + data[-399:]])
def test_a_damaged_shard_is_computed_again(tmp_path, damage):
    expected = vg.capture(tiny.shared(), TEXTS, store=tmp_path).values
    (shard,) = tmp_path.rglob("*.safetensors")
    shard.write_bytes(damage(shard.read_bytes()))
    with pytest.warns(UserWarning, match="damaged"):
        assert_close(vg.capture(tiny.shared(), TEXTS, store=tmp_path).values, expected)


def test_a_failed_write_leaves_nothing_behind(tmp_path, monkeypatch):
    def fail(path, data):
        path.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr("pathlib.Path.write_bytes", fail)
    with pytest.raises(OSError, match="No space"):
        vg.capture(tiny.shared(), TEXTS, store=tmp_path)
    assert [path.name for path in tmp_path.rglob("*") if path.is_file()] == ["source.txt"]


def test_an_interrupted_run_keeps_its_work(folder, tmp_path, sizes, monkeypatch):
    linear = torch.nn.functional.linear

    def interrupt(*given):
        if len(sizes) == 3:
            raise KeyboardInterrupt
        return linear(*given)

    monkeypatch.setattr(torch.nn.functional, "linear", interrupt)
    with pytest.raises(KeyboardInterrupt):
        vg.capture(folder, TEXTS[:3], store=tmp_path, batch_tokens=1)
    vg.capture(folder, TEXTS[:3], store=tmp_path, batch_tokens=1)
    assert sizes == [SIGNATURE_TOKENS, 10, 6, SIGNATURE_TOKENS, 6, 4]


@pytest.mark.parametrize("array", [np.array([]), np.empty((0, 3)), np.arange(6.0)[::7]])
def test_an_array_of_one_element_or_none_is_kept(array, tmp_path):
    kept = shards.Store(tmp_path)
    kept.keep("key", {"array": array})
    np.testing.assert_array_equal(kept.recall("key")["array"], array)
