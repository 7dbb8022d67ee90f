"""Packed and batched results against a plain Hugging Face loop, one text at a time."""

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward import packing
from vestige.activations.forward.head import Head
from vestige.activations.forward.passes import FINAL, Request
from vestige.activations.runner import run

PROMPTS = ["The capital is", "The capital is", "The capital of a very long-named land is", "The cap", "Hi", "The cap"]
ANSWERS = [" Paris", " Rome", " Paris", "ital", " there, my good old friend of old", "tain"]
TEXTS = [p + a for p, a in zip(PROMPTS, ANSWERS, strict=True)] + ["The capital is Paris", "The capital is Pa"]
CLOSE = dict(atol=2e-4, rtol=2e-4)
NO_SUMS = ("mamba", "gemma3n_text", "gemma4_text")
every_architecture = pytest.mark.parametrize("kind", tiny.ARCHITECTURES)


@torch.no_grad()
def plain(model, text):
    """Residuals (token, layer, width) and log-probabilities. The last hidden state is normed, so hooks read them."""
    ids, outputs = model.tokenizer(text, return_tensors="pt")["input_ids"], []
    hooks = [
        block.register_forward_hook(lambda _, args, out: outputs.append(out[0] if isinstance(out, tuple) else out))
        for block in model.layout.blocks
    ]
    result = model.module(input_ids=ids, output_hidden_states=True)
    for hook in hooks:
        hook.remove()
    assert any(torch.equal(outputs[0], state) for state in result.hidden_states[:2])
    if outputs[0].ndim == 4:  # Gemma 3n's streams
        outputs = [torch.cat(list(streams), dim=-1) for streams in outputs]
    return torch.stack(outputs, dim=2)[0], result.logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]


def test_every_packable_architecture_is_tested():
    assert set(tiny.ARCHITECTURES) >= packing.PACKABLE


@every_architecture
def test_capture_and_logprob_equal_the_loop(kind):
    model = tiny.shared(kind)
    states, logprobs = zip(*(plain(model, text) for text in TEXTS), strict=True)
    expected = {
        "last": torch.stack([s[-1] for s in states]),
        "mean": torch.stack([s[1:].mean(0) for s in states]),
        "all": torch.cat(states),
    }
    summed = torch.stack([tokens[-len(answer) :].sum() for tokens, answer in zip(logprobs, ANSWERS, strict=False)])
    for packed in (True, False) if kind in packing.PACKABLE else (True,):  # the others are never packed
        for position, values in expected.items():
            assert_close(vg.capture(model, TEXTS, position=position, packing=packed).values, values, **CLOSE)
        assert_close(vg.logprob(model, PROMPTS, ANSWERS, packing=packed), summed, **CLOSE)


@every_architecture
def test_trees_are_used_just_where_they_are_exact(kind, tokens_run):
    model, texts = tiny.shared(kind), [f"A shared opening, {i}" for i in range(8)]
    sizes = tokens_run(model)
    vg.capture(model, texts)
    assert sum(sizes) == (19 + 8 if kind in packing.PACKABLE else 20 * 8)


@pytest.mark.parametrize("kind", ["mistral", "gpt_oss", "gpt_neo"])
def test_these_texts_would_expose_a_wrongly_used_tree(kind, monkeypatch):
    model = tiny.shared(kind)
    right = vg.capture(model, TEXTS).values
    monkeypatch.setattr(packing, "pack_limit", lambda config: float("inf"))
    monkeypatch.setattr(packing, "windowed", lambda sees, positions, longest, config, make: make(sees))
    assert (vg.capture(model, TEXTS).values - right).abs().max() > 0.01


@every_architecture
def test_generation_equals_the_loop(kind):
    model, expected = tiny.shared(kind), []
    prompts = ["The capital is", "The cap", "The capital of a very long-named land is", "The cat", "T"]
    for prompt in prompts:
        ids = model.tokenizer(prompt, return_tensors="pt")["input_ids"]
        new = model.module.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, do_sample=False)
        expected.append(model.tokenizer.decode(new[0, ids.shape[1] :], skip_special_tokens=True))
    assert any(expected)
    assert vg.generate(model, prompts, max_new_tokens=5) == expected


@pytest.mark.parametrize("kind", ["gpt2", "bloom"])
def test_rows_that_finish_early_leave_the_others_alone(kind):
    model, prompts = tiny.fresh(kind, noise=0.5, tie_word_embeddings=False), [f"Say {i * 37}" for i in range(12)]
    model.module.generation_config.eos_token_id = list(range(1, 128, 4))
    alone = [vg.generate(model, prompt, max_new_tokens=12)[0] for prompt in prompts]
    assert len(set(map(len, alone))) > 2
    model.module.generation_config.update(repetition_penalty=5.0, do_sample=True)
    assert vg.generate(model, prompts, max_new_tokens=12) == alone


@pytest.mark.parametrize("kind", [kind for kind in tiny.ARCHITECTURES if kind not in NO_SUMS])
def test_sites_add_up(kind):
    model = tiny.shared(kind)
    pre, attention, mlp, post = (
        vg.capture(model, TEXTS[:2], site=site).values for site in ("resid_pre", "attn_out", "mlp_out", "resid_post")
    )
    assert_close(pre + attention + mlp, post, **CLOSE)
    assert_close(pre[:, 1:], post[:, :-1])
    if kind in ("gpt_neox", "phi", "gptj"):
        with pytest.raises(ValueError, match="no resid_mid"):
            vg.capture(model, TEXTS, site="resid_mid")
    else:
        assert_close(vg.capture(model, TEXTS[:2], site="resid_mid").values + mlp, post, **CLOSE)


def test_resid_mid_is_what_the_mlp_reads():
    model = tiny.shared("llama")
    block, (mid, mlp) = (
        model.layout.blocks[1],
        (vg.capture(model, TEXTS, site=s).values for s in ("resid_mid", "mlp_out")),
    )
    assert_close(block.mlp(block.post_attention_layernorm(mid[:, 1])), mlp[:, 1], **CLOSE)


@pytest.mark.parametrize("kind", NO_SUMS[1:])
def test_a_block_with_further_branches_has_sublayers_but_no_state_between_them(kind):
    model, seen = tiny.shared(kind), []
    with model.layout.blocks[1].post_feedforward_layernorm.register_forward_hook(lambda *call: seen.append(call[2])):
        plain(model, TEXTS[0])
    assert_close(vg.capture(model, TEXTS[0], site="mlp_out", layers=1).values[0, 0], seen[0][0, -1], **CLOSE)
    with pytest.raises(ValueError, match="no resid_mid"):
        vg.capture(model, TEXTS, site="resid_mid")


def test_a_state_space_block_has_no_attention_site():
    with pytest.raises(ValueError, match="no attn_out"):
        vg.capture(tiny.shared("mamba"), TEXTS, site="attn_out")


@every_architecture
def test_the_copied_head_decodes_the_final_state(kind):
    model = tiny.shared(kind)
    ids = tuple(model.tokenizer(TEXTS[0])["input_ids"])
    final = run(model, [Request(ids, read=tuple(range(len(ids) - 1)))], [FINAL]).states[FINAL]
    decoded = Head.of(model, torch.arange(128)).logprobs(final, torch.tensor(ids[1:]), torch.arange(len(final)))
    assert_close(decoded, plain(model, TEXTS[0])[1], **CLOSE)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@every_architecture
def test_cuda_equals_the_cpu(kind, tmp_path):
    model = tiny.shared(kind)
    on_gpu, close = vg.load(model, device="cuda"), dict(atol=2e-3, rtol=2e-3)
    acts = vg.capture(on_gpu, TEXTS, position="mean", store=tmp_path)
    assert_close(acts.values, vg.capture(model, TEXTS, position="mean").values, **close)
    assert_close(vg.logprob(on_gpu, PROMPTS, ANSWERS), vg.logprob(model, PROMPTS, ANSWERS), **close)
    assert vg.generate(on_gpu, PROMPTS, max_new_tokens=4) == vg.generate(model, PROMPTS, max_new_tokens=4)
