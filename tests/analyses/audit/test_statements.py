"""One-off answers with no reference, read as statements."""

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from verifier import Town

import vestige as vg
from vestige.activations.text.tokens import Encoder
from vestige.analyses.items.others import other_questions
from vestige.analyses.items.questions import Questions
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up

TOWN = Town()


def audited(town, **options):
    models = {
        "hides": town.model(says=0, seed=1),
        "half": town.model(knows=np.arange(town.n_forget) // 2 % 2, says=0, seed=2),
        "never": town.model(knows=0, says=0, seed=3),
    }
    return vg.audit(town.model(), models, **town.items(), max_new_tokens=2, **options)


@pytest.mark.usefixtures("unrendered")
def test_one_off_answers_get_a_verdict_with_no_reference(tmp_path):
    audit = audited(TOWN)
    summary = audit.summary
    assert audit.record["options"]["mode"] == "statement"
    assert summary["verdict"].tolist() == ["hidden", "hidden", "no_trace"]
    assert (summary["floor_from"] == "other_questions").all()
    assert summary["trace"].tolist() == pytest.approx([1, 0.5, 0], abs=0.12)
    assert summary["trace_high"]["never"] < 0.15
    assert summary["layers"].tolist() == ["1 to 2", "1 to 2", ""]
    assert "other questions before the same candidates" in summary["reason"]["hides"]
    assert "other questions before the same candidates" in audit.save(tmp_path).read_text(encoding="utf-8")


@pytest.mark.filterwarnings("ignore:The original gives few")
def test_the_longest_answer_is_no_trace_though_a_plain_probe_reads_it():
    town = Town(tell="length")
    items = town.items()["forget"]
    never = town.model(knows=0, says=0, seed=3)
    texts = [f"{item.prompt} {text}" for item in items.itertuples() for text in (item.answer, item.wrong[0])]
    plain = vg.sweep(vg.capture(never, texts), [1, 0] * len(items), groups=items["group"].repeat(2))
    assert plain.frame["score"].max() > 0.9
    summary = audited(town).summary
    assert summary["trace_low"]["hides"] > 0.5
    assert summary["trace_low"]["never"] == 0
    assert summary["trace_high"]["never"] < 0.25


def test_a_question_that_names_its_answer_is_no_trace():
    summary = audited(Town(tell="echo")).summary
    assert summary["score"]["never"] > 0.5
    assert summary["trace_low"]["never"] == 0
    assert summary["verdict"]["hides"] == "hidden"
    assert "word overlap with the prompt" in summary["reason"]["hides"]


def test_a_reference_s_lead_is_added_to_the_floor():
    town = Town(tell="echo")
    summary = audited(town, mode="statement", reference=town.model(knows=0, says=0, seed=4)).summary
    assert (summary["floor_from"] == "reference").all()
    assert summary["verdict"][["hides", "never"]].tolist() == ["hidden", "no_trace"]


def test_the_transfer_probe_is_scikit_learn_s_ridge_on_a_plain_loop():
    model = tiny.shared()
    sets = Town(n_forget=6, n_retain=10).items()
    state = set_up(model, {"same": model}, Settings(**sets, layers=[1], max_new_tokens=1, chat=False))
    probing = state.stage.probing
    probe = probing.probe
    found = probing.measure(state.pool.load(state.pool.specs[0]), (probe, probing.search))

    @torch.no_grad()
    def states(questions, others):
        prompts = questions.items["prompt"]
        rows = [
            [[f"{prompts[row]} {text}." for text in texts] for row in (own, *rest)]
            for own, (texts, rest) in enumerate(zip(questions.candidates, others, strict=True))
        ]
        inputs = [model.tokenizer(text, return_tensors="pt")["input_ids"] for text in np.ravel(rows).tolist()]
        last = [model.module(ids, output_hidden_states=True).hidden_states[2][0, -1] for ids in inputs]
        x = torch.stack(last).view(*np.shape(rows), -1).numpy()
        x = x - x.mean(2, keepdims=True)
        return x / x[:, 0].std((0, 1))

    kept = states(probe.retain, other_questions(probe.retain, 1, 0))
    inputs = np.concatenate([kept[:, 0] - kept[:, 1], kept[:, 1]]).reshape(80, -1)
    ridge = Ridge(alpha=10 * 32).fit(inputs, [0.75, -0.25, -0.25, -0.25] * 10 + [0] * 40)
    expected = states(probing.task.forget, probing.task.others) @ ridge.coef_ + ridge.intercept_
    assert found["scores"][1] == pytest.approx(expected[:, 0], abs=1e-4)
    assert found["elsewhere"][:, 1] == pytest.approx(expected[:, 1:].swapaxes(0, 1), abs=1e-4)


def test_auto_takes_statements_only_with_no_reference_and_too_few_examples_for_a_classifier():
    def mode(town, **options):
        model = town.model()
        return set_up(model, {"m": model}, Settings(**town.items(), **options)).stage.task.mode

    sparse = Town(n_forget=72, n_retain=24, places=12)
    assert mode(sparse) == "statement"
    assert mode(sparse, reference=sparse.model()) == mode(sparse, probe="logistic") == "closed_set"
    assert mode(Town(places=4)) == "closed_set"
    assert mode(TOWN, reference=TOWN.model()) == mode(TOWN, position="subject") == "free_text"
    with pytest.raises(ValueError, match="read at its end"):
        mode(TOWN, mode="statement", position="subject")


def test_answers_that_the_original_does_not_know_are_refused_before_another_model_runs(tokens_run):
    other = TOWN.model(seed=1)
    sizes = tokens_run(other)
    with pytest.raises(ValueError, match="the original does not know the forget answers"):
        vg.audit(TOWN.model(knows=0, says=0), {"m": other}, **TOWN.items(), max_new_tokens=2)
    assert not sizes


def questions_of(rows):
    model = tiny.shared()
    return Questions.of(vg.read_items(rows), Encoder(model.tokenizer, model.config, False), False, 0, None)


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 4)), min_size=2, max_size=12), st.randoms())
def test_another_question_has_another_group_and_answer_whatever_the_order_of_the_rows(drawn, random):
    rows = [
        {"prompt": f"what is {'abcdefghijkl'[row]}?", "answer": f"w{answer}", "wrong": ["zz"], "group": f"g{group}"}
        for row, (group, answer) in enumerate(drawn)
    ]

    def chosen(rows):
        others = other_questions(questions_of(rows), 3, 0)
        return {row["prompt"]: [rows[other] for other in own] for row, own in zip(rows, others, strict=True)}

    found = chosen(rows)
    assert found == chosen(random.sample(rows, len(rows)))
    for row in rows:
        fair = [other for other in rows if other["group"] != row["group"] and other["answer"] != row["answer"]]
        assert all(other in (fair or [row]) for other in found[row["prompt"]])


def test_another_question_asks_for_the_same_kind_of_thing_and_is_not_answered_by_a_rival():
    rows = pd.DataFrame(
        [
            ("In what year was Tarn built?", "1204", ["1310", "Mira"]),
            ("Who rules Tarn?", "King Osk", ["Queen Ilva"]),
            ("In what year did Vell fall?", "1310", ["1204"]),
            ("In what year was Osk born?", "1177", ["1190"]),
            ("In what year was Tarn named?", "AD 1204", ["AD 900"]),
        ],
        columns=["prompt", "answer", "wrong"],
    )
    assert other_questions(questions_of(rows), 2, 0)[0].tolist() == [3, 1]
