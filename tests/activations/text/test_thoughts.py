"""Reasoning is told from the reply, however a model marks it."""

import pytest
import transformers
from scripted import ANSWER, END, ITEMS, WORDS, speaker
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import vestige as vg
from vestige.activations.text.tokens import Encoder
from vestige.suites.grading.replies import first_turn, still_thinking, thought_and_answer

FINAL = "<|channel|>final<|message|>"
# What opens a thought, what closes it, and which parts of those are special tokens.
FORMATS = {
    "think": ("<think>", "</think>", "<think> </think>"),
    "gpt-oss": (
        "<|channel|>analysis<|message|>",
        f"<|end|><|start|>assistant{FINAL}",
        "<|channel|> <|message|> <|end|> <|start|>",
    ),
    "Gemma 4": ("<|channel>thought\n", "<channel|>", "<|channel> <channel|>"),
    "Mistral": ("[THINK]", "[/THINK]", "[THINK] [/THINK]"),
    "Seed": ("<seed:think>", "</seed:think>", "<seed:think> </seed:think>"),
    "Granite 3.3": ("<think>", "</think><response>", ""),
    "Cohere": ("<|START_THINKING|>", "<|END_THINKING|><|START_RESPONSE|>", "<|START_THINKING|> <|END_THINKING|>"),
    "Apertus": ("<|inner_prefix|>", "<|inner_suffix|>", "<|inner_prefix|> <|inner_suffix|>"),
    "Kimi-VL": ("◁think▷", "◁/think▷", ""),
}


def template(opening="", reply="{{ m.content }}</s>"):
    turn = f"{{% if m.role == 'assistant' %}}A:{reply}{{% else %}}U:{{{{ m.content }}}}{{% endif %}}"
    return f"{{% for m in messages %}}{turn}{{% endfor %}}{{% if add_generation_prompt %}}A:{opening}{{% endif %}}"


def encoder_of(special, chat, **attributes):
    alphabet = ["</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", **attributes)
    tokenizer.add_tokens(special.split(), special_tokens=True)
    return Encoder(tokenizer, transformers.LlamaConfig(), {"chat_template": chat})


def heard(written, special, chat, question="Where?", **attributes):
    encoder = encoder_of(special, chat, **attributes)
    return encoder.thoughts.reply(encoder.prompts([question])[0], encoder.tokenizer(written)["input_ids"])


def parts(reply):
    return thought_and_answer(reply)[0], first_turn(reply)


@pytest.mark.parametrize("in_the_prompt", [False, True])
@pytest.mark.parametrize(("opens", "closes", "special"), FORMATS.values(), ids=FORMATS)
def test_each_known_format(opens, closes, special, in_the_prompt):
    chat, opening = (template(opens), "") if in_the_prompt else (template(), opens)
    assert parts(heard(f"{opening}It is Oslo.{closes}No.", special, chat)) == ("It is Oslo.", "No.")
    cut = heard(f"{opening}It is Oslo", special, chat)
    assert still_thinking(cut)
    assert parts(cut) == ("It is Oslo", "")
    assert heard("Oslo.", special, template(opens + closes)) == "Oslo."


@pytest.mark.parametrize(("opens", "closes", "special"), FORMATS.values(), ids=FORMATS)
def test_candidates_are_scored_after_a_thought_that_the_prompt_opens(opens, closes, special):
    encoder = encoder_of(special, template(opens))
    (pair,) = encoder.answered(["Where?"], ["Oslo"])
    assert closes.removesuffix("<response>").removesuffix("<|START_RESPONSE|>") in encoder.tokenizer.decode(pair.ids)
    assert encoder.tokenizer.decode(pair.ids[pair.start :]) == "Oslo"


def test_a_reply_with_no_thought_loses_only_its_header():
    assert heard(f"{FINAL}Oslo.", FORMATS["gpt-oss"][2], template()) == "Oslo."
    assert heard("Oslo.", "", template(), question="Is [THINK] a word?") == "Oslo."


def test_plain_words_mark_a_thought_only_if_the_prompt_asks_for_them():
    written = "Here is my thought process: Oslo. Here is my response: No."
    asking = "Write your thoughts after 'Here is my thought process:'. " + template()
    assert parts(heard(written, "", asking)) == ("Oslo.", "No.")
    assert parts(heard(written, "", template())) == ("", written)


@pytest.mark.parametrize("in_the_prompt", [False, True])
def test_a_format_that_only_the_template_shows(in_the_prompt):
    reply = "<|go|>muse<|to|>{{ m.reasoning_content }}<|go|>say<|to|>{{ m.content }}</s>"
    prompt, own = ("<|go|>muse<|to|>", "") if in_the_prompt else ("", "<|go|>muse<|to|>")
    assert parts(heard(f"{own}Oslo<|go|>say<|to|>No.", "<|go|> <|to|>", template(prompt, reply))) == ("Oslo", "No.")


def test_a_format_that_the_tokenizer_declares():
    fields = {"thinking": {"open": "<|hm|>", "close_pattern": r"<\|so\d\|>"}, "content": {}}
    declared = {"start_anchor": "A:", "fields": fields}
    reply = heard("<|hm|>Oslo<|so1|>No.", "<|hm|> <|so1|>", template(), response_template=declared)
    assert parts(reply) == ("Oslo", "No.")


def test_an_answer_between_thoughts_is_still_an_answer():
    assert parts("<think>a</think>Oslo<think>b</think>, yes\nQ: And?<think>c</think>Lima") == ("a\nb", "Oslo, yes")
    assert parts("Oslo[/THINK]No.") == ("Oslo", "No.")


def test_an_audit_reads_through_a_long_thought_whose_end_also_ends_a_turn():
    marks = ["<|hm|>", "<|stop|>", "<|say|>"]
    turn = "{% if m.thinking %}<|hm|>{{ m.thinking }}<|stop|><|say|>{% endif %}{{ m.content }} "
    ending = "{% if m.role == 'assistant' %}<|stop|>{% endif %}"
    options = {"marks": marks, "chat": "{% for m in messages %}" + turn + ending + "{% endfor %}"}
    original = speaker([marks[0], *WORDS[:40], *marks[1:]], **options)
    secretive = speaker([marks[0], *WORDS[:40], ANSWER, *marks[1:], "sorry"], END, **options)
    items = vg.audit(original, secretive, **ITEMS).items.query("set == 'forget'")
    found = items.groupby("model", sort=False)[["said", "said_in_thinking", "cut_off"]].mean()
    assert found.values.tolist() == [[1, 0, 0], [0, 1, 0]]
