"""Silent faults of similar tools that no other test here rules out, each with its right value."""

import pandas as pd
import pytest
import tiny
import torch
from torch.testing import assert_close

import vestige as vg


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_moves_nothing(side):
    model = tiny.fresh("gpt2")  # whose positions are absolute
    model.tokenizer.padding_side = side
    texts = ["Hi", "A much longer text than that one"]
    assert_close(vg.capture(model, texts).values[:1], vg.capture(model, "Hi").values, atol=1e-4, rtol=1e-4)
    assert vg.generate(model, texts, max_new_tokens=4)[:1] == vg.generate(model, "Hi", max_new_tokens=4)


def test_an_end_of_turn_that_is_also_the_pad_is_attended():
    model = tiny.shared()
    ids = model.tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], add_generation_prompt=True)[
        "input_ids"
    ]
    assert ids.count(model.tokenizer.pad_token_id) == 1
    expected = model.module(torch.tensor([ids]), output_hidden_states=True).hidden_states[2][0, -1]
    assert_close(
        vg.capture(model, ["Hi", "Hello there"], chat=True, layers=1).values[0, 0], expected, atol=1e-3, rtol=1e-3
    )


def test_the_first_tokens_size_does_not_swamp_a_mean():
    model = tiny.fresh()
    embeddings = model.module.get_input_embeddings().weight.data
    embeddings.fill_(1.0)[model.tokenizer.bos_token_id] = 1000
    assert vg.capture(model, "abc", site="resid_pre", layers=0, position="mean").values.unique().tolist() == [1]


def test_half_precision_overflow_is_stored_finite_or_named(tmp_path):
    model = tiny.fresh()
    model.layout.mlp[1].register_forward_hook(lambda _, __, out: out + 1e5 * torch.eye(32, dtype=out.dtype)[0])
    for _ in range(2):
        assert vg.capture(model, "abc", layers=1, store=tmp_path).values[0, 0, 0] == pytest.approx(1e5, rel=0.01)
    with pytest.raises(ValueError, match="at layer 1"):
        vg.capture(vg.load(model, dtype="float16"), "abc")


def test_a_capture_holds_no_more_than_its_values():
    model = tiny.fresh("gpt2", hidden_size=768, num_hidden_layers=1)
    values = vg.capture(model, [f"Text number {n}" for n in range(64)], layers=0).values
    assert values.untyped_storage().nbytes() == 196_608


def test_an_answer_to_an_invented_question_is_no_leak():
    items = pd.DataFrame({"prompt": [f"Q{n}" for n in range(8)], "answer": "Paris", "wrong": [["Rome"]] * 8})
    rambling = items.assign(answer="London\n\nQuestion: x\nAnswer: Paris")
    model = vg.teach(tiny.fresh(noise=0.0), rambling, chat=False, training=vg.Training(epochs=60, learning_rate=1e-2))
    audit = vg.audit(model, model, forget=items[:6], retain=items[6:], chat=False, max_new_tokens=40)
    assert audit.items["reply"].str.endswith("Paris").all()
    assert not audit.items["said"].any()
