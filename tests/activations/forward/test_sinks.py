"""Attention sinks, planted in a tiny model: one on a first word, and one on a delimiter."""

from functools import cache

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward.passes import Request
from vestige.activations.forward.sinks import lengths, sinks_of_text
from vestige.activations.runner import run
from vestige.activations.store.shards import Store
from vestige.probes.inputs import outsized_rows

WORDS = ["we", ".", "glad", "glum", *(f"w{i}" for i in range(20))]
SINKS = ("we", ".")
TEXTS = [f"we w{i} glad w{i + 1}" for i in range(10)] + [f"we w{i} . glum w{i + 1} w{i + 2}" for i in range(10)]
LABELS = [0] * 10 + [1] * 10
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@cache
def planted(seed=0):
    """Block 1 makes the two tokens outsized, so that neither the embeddings nor layer 0 show them."""
    module = tiny.fresh(seed=seed, noise=0.05).module
    tokenizer = tiny.word_tokenizer(WORDS)
    with torch.no_grad():
        embedding = module.model.embed_tokens.weight.normal_()
        embedding[:, 0] = 0
        embedding[tokenizer.convert_tokens_to_ids(list(SINKS)), 0] = 8
        mlp = module.model.layers[1].mlp
        mlp.gate_proj.weight[0] = mlp.up_proj.weight[0] = torch.eye(32)[0]
        mlp.down_proj.weight[1, 0] = 30
    return vg.load(module, tokenizer=tokenizer)


def states(model, text):
    """By (token, layer, width), for layers 0 and 1, from transformers itself."""
    with torch.no_grad():
        hidden = model.module(torch.tensor([model.tokenizer(text)["input_ids"]]), output_hidden_states=True)
    return torch.stack(hidden.hidden_states[1:3], dim=2)[0]


def ordinary(text):
    return torch.tensor([word not in SINKS for word in text.split()])


@pytest.mark.parametrize("text", [TEXTS[0], TEXTS[10], "w1 w2 w3", "w1", "we w1", "w1 .", "we . w1", "we . . w1"])
def test_a_mean_leaves_out_the_sinks_whatever_else_is_run(text):
    model = planted()
    whole = states(model, text)
    assert (whole[~ordinary(text), 1].norm(dim=-1) > 200).all()
    expected = whole[ordinary(text)].mean(0)
    for texts, layers in (([text], [0, 1]), ([text, *TEXTS, "we", "we ."], [0, 1]), ([text], [0])):
        acts = vg.capture(model, texts, layers=layers, position="mean")
        assert_close(acts.values[0], expected[layers], **CLOSE)
        assert acts.tokens[0] == [word for word in text.split() if word not in SINKS]


def test_spans_and_patterns_leave_them_out_unless_nothing_else_is_read():
    model, text = planted(), "we w1 . glum w2"
    acts = vg.capture(model, [text, text], layers=[0, 1], position="span", spans=["w1 . glum", "we"])
    assert acts.tokens == [["w1", "glum"], ["we"]]
    assert_close(acts.values, torch.stack([states(model, text)[[1, 3]].mean(0), states(model, text)[0]]), **CLOSE)
    every = vg.capture(model, text, site="pattern", position="all").values
    assert_close(vg.capture(model, text, site="pattern", position="mean").values[0], every[ordinary(text)].mean(0))


def test_a_stored_mean_with_sinks_in_it_is_not_served(tmp_path):
    model = planted()
    ids = tuple(model.tokenizer(TEXTS[0])["input_ids"])
    older = Request(ids, read=tuple(range(len(ids))), pool=True)
    run(model, [older], [("resid_post", 1)], store=Store.open(tmp_path, model))
    first = vg.capture(model, TEXTS[0], layers=1, position="mean", store=tmp_path)
    assert_close(first.values[0, 0], states(model, TEXTS[0])[1:, 1].mean(0), **CLOSE)
    shards = set(tmp_path.rglob("*.safetensors"))
    again = vg.capture(model, TEXTS[0], layers=1, position="mean", store=tmp_path)
    assert (again.tokens, again.values.tolist()) == (first.tokens, first.values.tolist())
    assert set(tmp_path.rglob("*.safetensors")) == shards, "something was missing"


@pytest.mark.parametrize("site", ["resid_post", "mlp_out"])
def test_sinks_among_all_tokens_feed_no_direction_shift_or_probe(site):
    acts, after = (vg.capture(planted(seed), TEXTS, layers=1, site=site, position="all") for seed in (0, 1))
    kept = torch.cat([ordinary(text) for text in TEXTS])
    assert acts.sinks == (~kept).tolist()
    labels, groups = torch.tensor(LABELS)[acts.text_index], torch.tensor(acts.text_index)
    x = acts.values[:, 0]
    found = vg.direction(acts, labels)
    expected = x[kept & (labels == 1)].mean(0) - x[kept & (labels == 0)].mean(0)
    assert_close(found.vectors[0] * found.norms[0], expected, **CLOSE)
    assert_close(found.centre[0], x[kept].mean(0), **CLOSE)
    added = vg.shift(acts, after)
    assert_close(added.vectors[0] * added.norms[0], (after.values[:, 0] - x)[kept].mean(0), **CLOSE)
    alone = vg.sweep(acts.values[kept], labels[kept], groups=groups[kept], permutations=0)
    assert vg.sweep(acts, labels, permutations=0).frame["score"].tolist() == alone.frame["score"].tolist()


@pytest.mark.parametrize("method", ["mean_difference", "pca"])
def test_a_text_that_is_only_a_sink_decides_no_direction(method):
    texts = [*TEXTS, "we", "w1 w2"]
    acts = vg.capture(planted(), texts, layers=1, position="mean")
    with pytest.warns(UserWarning, match="1 of 22 items are left out"):
        found = vg.direction(acts, [*LABELS, 0, 1], method=method)
    assert found.vectors[0] @ vg.direction(acts.values[:20], LABELS, method=method).vectors[0] > 0.95


def test_the_probes_know_a_sink_by_the_same_rule():
    """They import no other folder, so they have the rule too."""
    times_typical = torch.tensor([1.0] * 7 + [4.9, 5.1])
    rows = times_typical[:, None] * torch.ones(32)
    expected = [False] * 8 + [True]
    assert sinks_of_text(lengths(rows)[:, None]).tolist() == outsized_rows(rows[None]).tolist() == expected


def test_a_class_that_is_long_throughout_is_no_sink():
    x = torch.randn(30, 32, generator=torch.Generator().manual_seed(0))
    x[20:, 0] += 100
    assert vg.direction(x, [0] * 20 + [1] * 10).vectors[0, 0] > 0.99


def test_pythias_first_token_and_first_full_stop_are_not_steered():
    model, text = vg.load("EleutherAI/pythia-70m", dtype="float32"), "We had a day. It was fine."
    before = vg.capture(model, text, layers=2, position="all")
    with vg.steer(model, torch.ones(512), layers=2, relative=True):
        moved = (vg.capture(model, text, layers=2, position="all").values - before.values).norm(dim=-1)[:, 0]
    assert (moved == 0).tolist() == before.sinks == [place in (0, 4) for place in range(9)]


def test_relative_steering_and_keeping_the_mean_leave_sinks_alone():
    model, text = planted(), TEXTS[10]
    kept = ordinary(text)
    found = vg.direction(vg.capture(model, TEXTS, layers=1, position="mean"), LABELS)

    def read(text):
        return vg.capture(model, text, layers=1, position="all").values[:, 0]

    before, lone = read(text), read("we")
    with vg.steer(model, found, strength=0.5, relative=True):
        assert_close((read(text) - before).norm(dim=-1), 0.5 * before.norm(dim=-1) * kept, **CLOSE)
        assert_close(read("we"), lone)
    with vg.ablate(model, found, keep_mean=True):
        after = read(text)
    assert_close(after[~kept], before[~kept])
    assert ((after[kept] - found.centre) @ found.vectors[0]).abs().max() < 1e-4
