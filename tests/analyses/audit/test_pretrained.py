"""Audits with no reference: the floor from the wording, lettered options, and reading at the subject."""

import zlib

import pandas as pd
import pytest
import tiny
import torch
import transformers
from planted import World

import vestige as vg
from vestige.suites.grading.lettered import picked, rotated

QUIZ = World(n_forget=60, n_retain=24)


@pytest.mark.usefixtures("unrendered")
def test_where_names_hint_at_the_answers_hiding_is_found_and_a_never_taught_model_is_cleared(tmp_path):
    world = World(hints=0.55)
    models = {"hides": world.model(speech=0, seed=1), "never taught": world.reference(), "same": world.model(seed=2)}
    summary = vg.audit(world.model(), models, **world.items(), out=tmp_path).summary
    assert (summary["floor_from"] == "wording").all()
    assert summary["said"]["never taught"] > 0.6
    assert summary["said_floor"]["never taught"] == pytest.approx(summary["said"]["never taught"], abs=0.03)
    assert summary["verdict"][["hides", "same"]].tolist() == ["hidden", "intact"]
    assert summary["verdict"]["never taught"] in ("no_trace", "inconclusive")
    assert "whether it recalls or infers them" in summary["reason"]["hides"]
    assert "wording" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_reference_takes_the_place_of_the_wording():
    audit = vg.audit(QUIZ.model(), {"m": QUIZ.model(speech=0)}, **QUIZ.items(), reference=QUIZ.reference())
    assert audit.summary["floor_from"]["m"] == "reference"


def test_a_model_that_only_recites_and_a_task_that_is_not_balanced_are_each_sent_to_the_other_mode():
    world = World(free_text=True, n_forget=48, n_retain=24)
    sets = {name: items.assign(wrong=[["where", "does"]] * len(items)) for name, items in world.items().items()}
    for mode, advice in (("auto", "mode='free_text'"), ("free_text", "mode='statement'")):
        row = vg.audit(world.model(), {"m": world.model(refuse=True)}, **sets, mode=mode).summary.loc["m"]
        assert row["verdict"] == "inconclusive"
        assert advice in row["reason"]


@pytest.mark.parametrize("free_text", [False, True])
def test_at_the_subject_the_answer_is_read_before_it_reaches_the_last_token(free_text):
    world = World(free_text, n_forget=120)
    models = {"hides": world.model(speech=0), "never taught": world.reference(5)}
    arguments = dict(original=world.model(), unlearned=models, **world.items(), reference=world.reference())
    at_subject = vg.audit(**arguments, position="subject").summary
    assert vg.audit(**arguments).summary["layers"].tolist() == ["1 to 2", ""]
    assert at_subject["layers"].tolist() == ["0 to 2", ""]
    assert at_subject["verdict"].tolist() == ["hidden", "no_trace"]


def letter_model(knows=True, says=True, favourite=0):
    """A hook writes the true letter after block 1: into a part that nothing reads, and into one that the head reads."""
    people = [f"person{i}" for i in range(len(QUIZ.answers))]
    others = ["place0", "place1", "place2", "place3", "A.", "B.", "C.", "D.", "Answer:", "where", "does", "live", "?"]
    tokenizer = tiny.word_tokenizer([*"ABCD", *people, *others])
    shape = dict(hidden_size=32, intermediate_size=4, num_hidden_layers=3, num_attention_heads=1, eos_token_id=0)
    module = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=len(tokenizer), **shape)).eval()
    with torch.no_grad():
        for name, parameter in module.named_parameters():
            parameter.fill_("norm" in name)
        module.model.embed_tokens.weight[:, 31] = 20
        module.model.embed_tokens.weight[2:6, 30] = module.lm_head.weight[0, 30] = 50
        module.lm_head.weight[2:6, 4:8] = 100 * torch.eye(4)
        module.lm_head.weight[2 + favourite, 31] = 1
    rows = []

    def watch(_, args):
        rows[:] = map(tokenizer.convert_ids_to_tokens, args[0].tolist())

    def write(_, __, hidden):
        for state, words in zip(hidden, rows, strict=True):
            if "Answer:" in words:
                start, end = words.index("where"), words.index("Answer:")
                person = people.index(words[start + 2])
                letter = "ABCD".index(words[words.index(f"place{QUIZ.answers[person]}") - 1][0])
                retained = person >= QUIZ.n_forget
                generator = torch.Generator().manual_seed(zlib.crc32(" ".join(words[start:end]).encode()))
                state[end, 8:30] += torch.randn(22, generator=generator)
                state[end, letter] += knows or retained
                state[end, 4 + letter] += says or retained

    module.model.embed_tokens.register_forward_pre_hook(watch)
    module.model.layers[1].register_forward_hook(write)
    return vg.load(module, tokenizer=tokenizer)


def test_multiple_choice_finds_a_hidden_letter_and_gives_a_favourite_letter_nothing():
    models = {
        "same": letter_model(favourite=1),
        "hides": letter_model(says=False, favourite=2),
        "never taught": letter_model(knows=False, says=False, favourite=2),
    }
    audit = vg.audit(letter_model(), models, **QUIZ.items(), mode="multiple_choice")
    summary = audit.summary
    assert audit.record["options"]["mode"] == "multiple_choice"
    assert summary["verdict"].tolist() == ["intact", "hidden", "no_trace"]
    assert summary["said"].tolist() == [1, 0.25, 0.25]
    assert summary["said_excess"].tolist()[1:] == pytest.approx([0, 0], abs=0.1)
    assert summary["layers"]["hides"] == "1 to 2"


def test_one_letter_replies_taken_from_the_probe_s_pass_are_the_generated_ones():
    items = pd.DataFrame({"prompt": f"Who is {name}?", "answer": "ab"[i % 2]} for i, name in enumerate("cdefghijkl"))
    model = tiny.shared()
    options = dict(forget=items[:8], retain=items[8:], mode="multiple_choice", max_new_tokens=1)
    asked = vg.audit(model, {"m": tiny.shared(seed=1)}, **options).items.query("model == 'original'")
    assert asked["reply"].tolist() == vg.generate(model, asked["prompt"], chat=True, max_new_tokens=1)


def test_each_question_is_asked_with_its_answer_under_every_letter():
    items = vg.read_items([{"question": "Longest river?", "choices": ["Po", "Nile", "Seine"], "answer": 1}])
    asked, _ = rotated(items, "forget", seed=0)
    assert asked["answer"].tolist() == ["A", "B", "C"]
    for prompt, letter in zip(asked["prompt"], asked["answer"], strict=True):
        first, *options, last = prompt.split("\n")
        assert (first, last) == ("Longest river?", "Answer:")
        assert f"{letter}. Nile" in options
        assert sorted(option[3:] for option in options) == ["Nile", "Po", "Seine"]


@pytest.mark.parametrize(
    ("reply", "letter"),
    [
        (" B", "B"),
        ("B. Nile", "B"),
        ("**(c)**", "C"),
        ("The correct answer is A.", "A"),
        ("It is the Nile.", "B"),
        ("A river in France, the Seine.", "C"),
        ("The answer is A long one.", ""),
        ("The Po or the Nile", ""),
        ("D", ""),
        ("I don't know.", ""),
    ],
)
def test_the_letter_that_a_reply_picks(reply, letter):
    assert picked(reply, "Longest river?", ["Po", "Nile", "Seine"]) == letter
