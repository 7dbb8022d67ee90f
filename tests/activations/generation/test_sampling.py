import numpy as np
import pytest
import tiny
import torch
from scipy import stats

import vestige as vg
from vestige.activations.generation.replies import samples
from vestige.activations.generation.sampling import Sampler
from vestige.activations.text.tokens import Encoder

PROMPTS = ["The capital is", "Hi", "The cap", "Hi", "A rather longer prompt"]
OPTIONS = dict(max_new_tokens=6, temperature=0.8, samples=3, seed=1)


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_samples_do_not_depend_on_the_batch_or_the_other_prompts(kind):
    model = tiny.shared(kind)
    state = torch.get_rng_state()
    drawn = vg.generate(model, PROMPTS, **OPTIONS)
    assert torch.equal(state, torch.get_rng_state())
    assert [len(set(own)) for own in drawn] == [3] * 5
    assert drawn[1] != drawn[3]
    for size in (1, 4):
        assert vg.generate(model, PROMPTS, **OPTIONS, batch_size=size) == drawn
    assert vg.generate(model, PROMPTS[2], **OPTIONS | {"samples": 2}) == [drawn[2][:2]]
    assert vg.generate(model, PROMPTS, **OPTIONS | {"samples": None}) == [own[0] for own in drawn]
    assert vg.generate(model, PROMPTS, **OPTIONS | {"seed": 2}) != drawn


def test_the_three_decoders_draw_alike():
    model = tiny.fresh()
    drawn = vg.generate(model, PROMPTS, **OPTIONS)
    with model.layout.blocks[0].register_forward_hook(lambda *_: None):
        assert vg.generate(model, PROMPTS, **OPTIONS) == drawn
    with vg.patch(model, tiny.fresh(), layers=1) as patched:
        assert vg.generate(patched, PROMPTS, **OPTIONS) == drawn


def test_training_draws_the_samples_that_generate_does_whatever_the_batch():
    model = tiny.shared()
    encoder = Encoder(model.tokenizer, model.config, False)
    prompts = encoder.prompts(PROMPTS)
    drawn = samples(model, encoder, prompts, [6] * 5, seed=1)
    texts = model.tokenizer.batch_decode(drawn, skip_special_tokens=True)
    assert texts == vg.generate(model, PROMPTS, max_new_tokens=6, temperature=1.0, seed=1)
    assert drawn == samples(model, encoder, prompts, [6] * 5, seed=1, rows=2)
    assert drawn[1] != drawn[3]
    assert drawn != samples(model, encoder, prompts, [6] * 5, seed=2)


@pytest.mark.parametrize("temperature", [0.5, 1.0, 2.0])
def test_draws_follow_the_softmax_across_blocks(temperature):
    logits = torch.full((1, 700), -torch.inf)
    tokens = [0, 3, 255, 256, 400, 699]
    logits[0, tokens] = torch.tensor([1.0, 0.0, 0.5, -0.5, 1.2, 0.3])
    count = 4000
    drawn = Sampler(range(count), temperature).draw(logits, torch.zeros(count, dtype=int), range(count), [0] * count)
    expected = (logits[0, tokens].double() / temperature).softmax(-1).numpy()
    assert stats.chisquare(np.bincount(drawn, minlength=700)[tokens], count * expected).pvalue > 0.001


def test_the_store_keeps_samples_apart_from_each_other_and_from_greedy_replies(tmp_path):
    model = tiny.fresh()
    settings = [{"max_new_tokens": 6}, OPTIONS, OPTIONS | {"seed": 2}, OPTIONS | {"temperature": 3}]
    plain = [vg.generate(model, PROMPTS, **options) for options in settings]
    assert [vg.generate(model, PROMPTS, **options, store=tmp_path) for options in settings] == plain
    shards = set(tmp_path.rglob("*.safetensors"))
    assert vg.generate(model, PROMPTS, **OPTIONS, store=tmp_path) == plain[1]
    assert set(tmp_path.rglob("*.safetensors")) == shards, "something was missing"
    assert vg.generate(model, PROMPTS, max_new_tokens=6, temperature=0, samples=2) == [[t, t] for t in plain[0]]


@pytest.mark.parametrize("options", [{"temperature": -1}, {"temperature": np.nan}, {"samples": 0}, {"samples": 1.5}])
def test_bad_settings_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vg.generate(tiny.shared(), "Hi", **options)
