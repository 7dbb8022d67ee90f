import math

import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg
from vestige.activations.text.tokens import Encoder


def test_the_tokens_read_can_be_seen():
    model, texts = tiny.shared(), ["to Oslo!", "Rome"]
    assert vg.capture(model, texts).tokens == [["!"], ["e"]]
    assert vg.capture(model, texts, position="mean").tokens[1] == list("Rome")
    assert vg.capture(model, texts, position="mean", chat=True).tokens[1] == list("Rome")
    everything = vg.capture(model, texts, position="all")
    assert everything.text_index == [0] * 9 + [1] * 5
    span = vg.capture(model, texts, position="span", spans=["Oslo", (1, 3)])
    assert span.tokens == [list("Oslo"), list("om")]
    assert_close(span.values[0], everything.values[4:8].mean(0))
    assert_close(vg.capture(model, texts, position="span_last", spans=["Oslo", "R"]).values, everything.values[[7, 10]])


def test_a_span_is_found_in_the_text_and_not_in_the_template():
    model = tiny.shared()
    span = vg.capture(model, ["user"], position="span_last", spans=["user"], chat=True)
    assert_close(span.values, vg.capture(model, ["user: user"]).values)


def test_layers_keep_their_order_and_later_blocks_do_not_run():
    model, ran = tiny.fresh(), []
    whole = vg.capture(model, ["Hi"])
    assert_close(vg.capture(model, ["Hi"], layers=[-1, 0]).values, whole.values[:, [2, 0]])
    model.layout.blocks[2].register_forward_pre_hook(lambda *_: ran.append(True))
    acts = vg.capture(model, ["Hi"] * 64, layers=1)
    assert not ran
    assert acts.values.untyped_storage().nbytes() == 64 * 32 * 4


def test_the_last_layer_is_not_normed():
    model = tiny.shared()
    last = vg.capture(model, ["Hi"]).values[0, -1]
    logits = model.module(**model.tokenizer("Hi", return_tensors="pt")).logits[0, -1]
    assert_close(model.module.lm_head(model.module.model.norm(last)), logits)


def test_one_bos_and_an_attended_end_of_turn():
    model = tiny.shared()
    for texts, chat in ((["Hi"], True), (["Hi"], False), (["<s>Hi"], False)):
        assert vg.capture(model, texts, position="all", chat=chat).tokens.count(["<s>"]) == 1
    assert_close(
        vg.capture(model, ["Hi", "Longer"], chat=True).values[:1], vg.capture(model, ["user: Hi</s>assistant: "]).values
    )


def test_a_template_always_sees_the_same_date():
    encoder = Encoder(tiny.character_tokenizer("{{ strftime_now('%Y-%m-%d') }}"), tiny.shared().config, chat=True)
    assert encoder.tokenizer.decode(encoder.prompts(["Hi"])[0]) == "2025-01-01"


def test_a_token_that_spans_prompt_and_answer_is_scored():
    model = vg.load("distilbert/distilgpt2", device="cpu")
    expected = model.module(**model.tokenizer("Answer:", return_tensors="pt")).logits[0, -1].log_softmax(-1)[317]
    assert_close(vg.logprob(model, ["Answer: ", "Answer:"], ["A", " A"]), expected.expand(2), atol=1e-3, rtol=0)


def test_scores_are_not_taken_in_half_precision():
    model = vg.load(tiny.fresh(vocab_size=50257), dtype="bfloat16")
    model.layout.head.weight.data.zero_()
    assert vg.logprob(model, "a", "b").item() == pytest.approx(-math.log(50257), abs=1e-5)


def test_a_model_in_training_mode_is_read_without_dropout_and_left_as_it_was():
    model, fired = tiny.fresh("gpt2"), []
    expected = vg.capture(model, ["Hi there"]).values
    model.module.train()
    model.layout.blocks[0].register_forward_hook(lambda *_: fired.append(True))
    assert_close(vg.capture(model, ["Hi there"]).values, expected)
    assert fired
    assert all(module.training for module in model.module.modules())
    assert sum(len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.module.modules()) == 1


@pytest.mark.parametrize("kind", ["llama", "bloom"])
def test_non_finite_values_are_named(kind):
    model = tiny.fresh(kind)
    next(model.layout.blocks[1].mlp.parameters()).data.fill_(torch.inf)
    with pytest.raises(ValueError, match="non-finite activations at layer 1"):
        vg.capture(model, ["Hi"])
    with pytest.raises(ValueError, match="non-finite"):
        vg.logprob(model, ["Hi"], ["!"])
    with pytest.raises(ValueError, match="non-finite"):
        vg.generate(model, ["Hi"])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: vg.capture(m, []), "texts is empty"),
        (lambda m: vg.capture(m, ["a", None]), r"texts\[1\]"),
        (lambda m: vg.capture(m, ["ok", "x" * 128]), "needs 129 tokens, but the model's context is 128"),
        (lambda m: vg.capture(m, ["a"], layers=[3]), "no layer 3"),
        (lambda m: vg.capture(m, ["a"], site="resid"), "unknown site"),
        (lambda m: vg.capture(m, ["a"], position="first"), "unknown position"),
        (lambda m: vg.capture(m, ["a"], position="span"), "go together"),
        (lambda m: vg.capture(m, ["a a"], position="span", spans=["a"]), "occurs 2 times"),
        (lambda m: vg.logprob(m, ["a", "b"], ["c"]), "2 prompts but 1 answers"),
        (lambda m: vg.generate(m, ["x" * 100], max_new_tokens=40), "exceed the context"),
        (lambda m: vg.capture(vg.load(m, tokenizer=tiny.character_tokenizer(None)), ["a"], chat=True), "no chat"),
    ],
)
def test_bad_input_is_refused_before_the_model_runs(call, message, tokens_run):
    sizes = tokens_run(tiny.shared())
    with pytest.raises(ValueError, match=message):
        call(tiny.shared())
    assert not sizes
