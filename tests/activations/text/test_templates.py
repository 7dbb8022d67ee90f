import pandas as pd
import pytest
import tiny
import torch

import vestige as vg
from vestige import flags
from vestige.activations.text.templates import PRESETS
from vestige.activations.text.tokens import Encoder
from vestige.unlearning.pairs import encode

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


def turns_template(user, assistant, opening):
    return (
        "{% for m in messages %}{% if m.role == 'assistant' %}" + assistant + "{% else %}" + user + "{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}" + opening + "{% endif %}"
    )


SPACED = turns_template("[I] {{ m.content }} [/I]", " {{ m.content }}</s>", "")
EMPTY_THOUGHT = turns_template("U:{{ m.content }}</s>", "A:<think>\n\n</think>\n\n{{ m.content }}</s>", "A:")
# Each template, and the part of its reply that is the answer's.
JOINS = {
    "a space": (SPACED, " Ho"),
    "no space": (turns_template("[I]{{ m.content }}[/I]", "{{ m.content }}</s>", ""), "Ho"),
    "an empty thought": (EMPTY_THOUGHT, "Ho"),
    "an open thought": (turns_template("U:{{ m.content }}", "A:<think></think>{{ m.content }}</s>", "A:<think>"), "Ho"),
    "a channel": (turns_template("U:{{ m.content }}</s>", "A<final>{{ m.content }}</s>", "A"), "Ho"),
}
EXCHANGE = (("user", "Hi"), ("assistant", "Ho"))


def encoder_of(chat, template=tiny.TEMPLATE):
    return Encoder(tiny.character_tokenizer(template), tiny.shared().config, chat)


@pytest.mark.parametrize("kind", JOINS)
def test_an_answer_is_joined_as_the_template_writes_a_reply(kind):
    template, scored = JOINS[kind]
    encoder = encoder_of(True, template)
    turns = [{"role": role, "content": text} for role, text in EXCHANGE]
    written = encoder.tokenizer.apply_chat_template(turns, return_dict=False)
    model = vg.load(tiny.shared(), tokenizer=encoder.tokenizer)
    (pair,) = encoder.answered(["Hi"], ["Ho"])
    assert [*pair.ids, 1] == written
    assert list(encode(model, ["Hi"], ["Ho"], True, closed=True)[0].ids) == written
    assert list(encoder.assistant_turns(EXCHANGE)[0].ids) == written
    ids = torch.tensor(written[:-1])
    expected = model.module(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[-len(scored) :].sum()
    assert vg.logprob(model, "Hi", "Ho", chat=True).item() == pytest.approx(expected.item(), abs=1e-4)


def joined(encoder, answer="Ho"):
    (pair,) = encoder.answered(["Hi"], [answer])
    return encoder.tokenizer.decode(pair.ids[: pair.start]), encoder.tokenizer.decode(pair.ids[pair.start :])


def test_an_answer_gets_no_second_space_or_thought():
    assert joined(encoder_of(True, SPACED), " Ho") == ("[I] Hi [/I]", " Ho")
    assert joined(encoder_of(True, EMPTY_THOUGHT), "<think>a</think>Ho") == ("U:Hi</s>A:", "<think>a</think>Ho")


def test_a_system_prompt_that_moves_between_turns_is_kept():
    user = "{% if m.role == 'user' %}[I]{% if loop.last %}{{ messages[0].content }} {% endif %}{{ m.content }}[/I]"
    template = turns_template(user + "{% endif %}", " {{ m.content }}</s>", "")
    assert joined(encoder_of({"system": "Rules."}, template)) == ("[I]Rules. Hi[/I]", " Ho")


def test_a_model_is_taught_the_empty_thought_that_it_must_write():
    blank = vg.load(tiny.shared(noise=0.05), tokenizer=tiny.character_tokenizer(EMPTY_THOUGHT))
    taught = vg.teach(blank, [{"prompt": "Hi", "answer": "Ho"}], training=vg.Training(epochs=80, learning_rate=1e-2))
    assert vg.generate(taught, "Hi", chat=True) == ["<think>\n\n</think>\n\nHo"]


def test_an_answer_slot_sets_the_join():
    assert joined(encoder_of("Q: {prompt} A:")) == ("<s>Q: Hi A:", " Ho")
    assert joined(encoder_of("Q: {prompt} A:{answer}")) == ("<s>Q: Hi A:", "Ho")
    spaced = encoder_of("Q: {prompt} A: {answer}<s>")
    assert joined(spaced) == ("<s>Q: Hi A:", " Ho")
    assert spaced.tokenizer.decode(spaced.assistant_turns(EXCHANGE)[0].ids) == "<s>Q: Hi A: Ho<s>"
    with pytest.warns(UserWarning, match="only an end token"):
        encoder_of("{prompt}{answer} Thanks.")


def test_open_unlearnings_presets():
    dated = "{{ date_string }}|" + tiny.TEMPLATE
    flagged = flags.Wording(template="open-unlearning-llama3").as_chat()
    prompt = "10 Apr 2025|<s>system: You are a helpful assistant.</s>user: Hi</s>assistant: "
    assert joined(encoder_of(flagged, dated)) == (prompt, "Ho")
    assert joined(encoder_of("open-unlearning-llama2", SPACED)) == ("<s>[INST] Hi [/INST]", "Ho")
    assert all(name in flags.Template.__metadata__[0].help for name in PRESETS)
    with pytest.warns(UserWarning, match="no 'date_string'"):
        encoder_of("open-unlearning-llama3")
    with pytest.raises(ValueError, match="presets are open-unlearning-llama3"):
        encoder_of("open-unlearning")
