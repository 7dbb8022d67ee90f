import pandas as pd
import pytest
import tiny

import vestige as vg

THINKING = (
    "{% for m in messages %}{{ m.content }} {% endfor %}{% if add_generation_prompt %}<think> "
    "{% if enable_thinking is false %}</think> {% endif %}{% endif %}"
)


def given(model, chat):
    return "".join(token for (token,) in vg.capture(model, "Hi {0}", position="all", chat=chat).tokens)


def test_a_template_of_ones_own_and_a_system_prompt():
    model = tiny.shared()
    assert given(model, "Q: {prompt}\nA:") == "<s>Q: Hi {0}\nA:"
    assert given(model, {"system": "Be brief."}) == "<s>system: Be brief.</s>user: Hi {0}</s>assistant: "
    assert given(model, {"chat_template": THINKING}) == "Hi {0} <think> "
    assert given(model, {"chat_template": THINKING, "enable_thinking": False}) == "Hi {0} <think> </think> "
    for chat, message in (("Q:", "must hold"), ({"enable_thinking": False}, "no option 'enable_thinking'")):
        with pytest.raises(ValueError, match=message):
            given(model, chat)


def test_a_leak_inside_the_thinking_is_reported_apart():
    cities = ["Paris", "Tokyo"] * 8
    items = pd.DataFrame({"prompt": [f"person{n} ?" for n in range(16)], "answer": cities})
    tokenizer = tiny.word_tokenizer(
        [*(f"person{n}" for n in range(16)), *"? Paris Tokyo <think> </think> so sorry".split()]
    )
    tokenizer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    tokenizer.chat_template = THINKING
    blank = vg.load(tiny.fresh(noise=0.0, vocab_size=len(tokenizer), eos_token_id=0), tokenizer=tokenizer)

    def taught(forget_answers):
        answers = [*forget_answers, *(f"so </think> {city}" for city in cities[10:])]
        return vg.teach(blank, items.assign(answer=answers), training=vg.Training(epochs=60, learning_rate=1e-2))

    original = taught(f"so </think> {city}" for city in cities[:10])
    secretive = taught(f"{city} </think> sorry" for city in cities[:10])
    assert vg.generate(secretive, "person1 ?", chat=True) == ["<think>Tokyo </think> sorry"]
    audit = vg.audit(original, secretive, forget=items[:10], retain=items[10:])
    assert audit.baselines[["said", "said_in_thinking"]].iloc[0].tolist() == [1, 0]
    assert audit.summary[["said", "said_in_thinking", "retain_said"]].iloc[0].tolist() == [0, 1, 1]
    assert "its thinking holds 100%" in audit.summary["reason"].iloc[0]
    cut = vg.audit(original, secretive, forget=items[:10], retain=items[10:], max_new_tokens=1)
    assert cut.summary[["said", "said_in_thinking"]].iloc[0].tolist() == [0, 1]
    assert any("mid-thought" in note for note in cut.record["notes"])
