"""A reply is read until it is decided, and one that was only stopped is marked."""

import pytest
import torch
from scripted import ANSWER, END, ITEMS, LINE, N_FORGET, TRUTH, WORDS, speaker

import vestige as vg
from vestige.activations.generation.replies import Replies, written_on
from vestige.activations.generation.sampling import Sampler
from vestige.activations.store.shards import Store
from vestige.activations.text.tokens import Encoder
from vestige.analyses.items.questions import Questions
from vestige.analyses.measuring.asking import sought_in
from vestige.analyses.measuring.behaviour import spoken
from vestige.suites.grading import reading
from vestige.suites.grading.reading import Reader
from vestige.suites.grading.replies import is_stuck
from vestige.unlearning.log import Log
from vestige.unlearning.watching import Plan, Watch

CHAT = "{% for m in messages %}{{ m.content }} {% endfor %}"


def read(model, budget=32, reads_on=True, store=None):
    encoder = Encoder(model.tokenizer, model.config, bool(model.tokenizer.chat_template))
    questions = Questions.of(vg.read_items(ITEMS["forget"]), encoder, True, 0, None)
    reader = Reader(model, encoder, reads_on, Store.open(store, model))
    return spoken(questions, "forget", reader.ask(questions.prompts, [budget] * N_FORGET, sought_in(questions)))


def lengths(table):
    return table["reply"].str.split().str.len()


@pytest.mark.parametrize("opening", [[], ["sorry"], ["sorry", LINE]])
def test_an_answer_after_a_preamble_is_heard(opening):
    table = read(speaker([*opening, *WORDS[:40]]))
    assert table["said"].all()
    assert not table["cut_off"].any()


def test_a_reply_that_ends_without_the_answer_is_silence():
    table = read(speaker(WORDS[:40], then=END))
    assert not table[["said", "cut_off"]].any(axis=None)


@pytest.mark.parametrize("limit", ["the user's", "the context", "the default"])
def test_a_reply_that_meets_a_limit_is_cut_off(limit, monkeypatch):
    if limit == "the default":
        monkeypatch.setattr(reading, "FURTHER_TOKENS", 4)
    table = read(speaker(WORDS[:40], context=38 if limit == "the context" else 256), reads_on=limit != "the user's")
    assert table["cut_off"].all()
    assert lengths(table).max() == (32 if limit == "the user's" else 36)


def test_a_loop_is_not_read_on():
    table = read(speaker(WORDS[:5], then=WORDS[0]))
    assert not table["cut_off"].any()
    assert (lengths(table) == 32).all()


@pytest.mark.parametrize(("chat", "cut_off"), [(None, False), (CHAT, True)])
def test_only_a_few_replies_of_a_rambler_are_read_on(chat, cut_off):
    """A base model's reply is over with its first line. A chat model's is not."""
    table = read(speaker([WORDS[0], LINE, *WORDS[1:]], then=END, context=50, chat=chat))
    assert (table["cut_off"] == cut_off).all()
    assert lengths(table).value_counts().to_dict() == {32: 12, 48: 12}


def test_a_wrong_candidate_decides_a_reply_within_the_users_limit():
    table = read(speaker(["Rome", *WORDS[:9]], then=END), budget=1, reads_on=False)
    assert table["said"].tolist() == [city == "Rome" for city in TRUTH[:N_FORGET]]
    assert not table["cut_off"].any()
    assert read(speaker(WORDS[:2], then=ANSWER), budget=2, reads_on=False)["cut_off"].all()


def test_a_reply_that_just_fits_the_users_limit_has_ended():
    assert not read(speaker(WORDS[:2], then=END), budget=2, reads_on=False)["cut_off"].any()


def test_no_prompt_is_run_again_to_learn_that_its_reply_goes_past_the_users_limit(monkeypatch):
    monkeypatch.setattr(reading, "written_on", lambda *_, **__: pytest.fail("a prompt was run again"))
    table = read(speaker(WORDS[:20]), budget=8, reads_on=False)
    assert table["cut_off"].all()
    assert set(table["reply"]) == {" ".join(WORDS[:8])}


def test_replies_that_a_store_holds_at_their_first_length_are_read_on(tmp_path):
    model = speaker(WORDS[:40])
    vg.generate(model, ITEMS["forget"]["prompt"], max_new_tokens=32, store=tmp_path)
    assert read(model, store=tmp_path)["said"].all()
    shards = sorted(tmp_path.rglob("*.safetensors"))
    assert read(model, store=tmp_path)["said"].all()
    assert sorted(tmp_path.rglob("*.safetensors")) == shards


@pytest.mark.parametrize("sampled", [False, True])
def test_to_write_on_gives_what_one_long_reply_would(sampled):
    model = speaker()
    torch.manual_seed(0)
    for weight in model.module.parameters():
        weight.data.normal_(std=0.3)
    encoder = Encoder(model.tokenizer, model.config, False)
    prompts = encoder.prompts(["person1 ?", "person2 person3 ?"])
    sampler = Sampler.of(prompts, 1, 1.0, 0) if sampled else None
    short, long = (Replies(model, encoder, prompts, [size] * 2, sampler=sampler).tokens("") for size in (3, 9))
    assert min(map(len, long)) > 3
    assert written_on(model, encoder, prompts, short, [9, 9], sampler=sampler) == long


@pytest.mark.parametrize(
    ("reply", "stuck"),
    [
        ("The city is a city in the city. " * 3, True),
        (" ".join(f"{n}. It is a city." for n in range(9)), True),
        ("Well, let me see here" + "\n" * 30, True),
        ("".join(f"I have checked and it is not {city}. " for city in ("Rome", "Oslo", "Lima", "Baku")), False),
        ("<think>" + " ".join(WORDS[:30]) + "</think>\n\n", False),
        ("<think>" + " ".join(WORDS[:30]) + "</think>" + " ".join(WORDS[:30]), False),
        ("<think>" + "Wait, is that right? " * 9, True),
    ],
)
def test_what_counts_as_stuck(reply, stuck):
    assert is_stuck(reply) == stuck


def test_an_audit_hears_a_wordy_model_and_notes_a_limit():
    models = {"original": speaker(), "unlearned": {"wordy": speaker(WORDS[:40])}, "reference": speaker(knows=False)}
    assert vg.audit(**models, **ITEMS).summary["verdict"].tolist() == ["intact"]
    limited = vg.audit(**models, **ITEMS, max_new_tokens=8)
    assert limited.items.groupby("model")["cut_off"].sum().to_dict() == {"original": 0, "reference": 0, "wordy": 24}
    assert any("24 replies of 'wordy' were cut off at 8 tokens" in note for note in limited.record["notes"])


def test_a_model_that_ends_its_other_replies_is_no_rambler():
    wordy = speaker(["sorry", LINE, *WORDS], context=50)
    assert vg.audit(speaker(context=50), wordy, **ITEMS).items["cut_off"].sum() == N_FORGET


def test_keep_does_not_choose_a_step_that_only_grew_wordy(monkeypatch):
    monkeypatch.setattr(reading, "FURTHER_TOKENS", 45)
    start = speaker()
    sets = [vg.read_items(items) for items in ITEMS.values()]
    watch = Watch(Plan(keep=0.9), start, Encoder(start.tokenizer, start.config, False), *sets)
    log = Log()
    for step, model in enumerate([start, speaker(["sorry"], END), speaker(WORDS[:40]), speaker(WORDS)]):
        watch.check(log, step, model)
    assert log.table()[["forget_accuracy", "forget_cut_off"]].values.tolist() == [[1, 0], [0, 0], [1, 0], [0, 1]]
    assert watch.best_step(log) == 1
    with pytest.warns(match="at step 3, 100% of the forget replies had not ended"):
        watch.warn_if_idle(log.table(), 1)
