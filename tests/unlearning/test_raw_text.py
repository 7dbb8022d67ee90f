import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from verifier import Town

import vestige as vg
from vestige.activations.text.tokens import Encoder
from vestige.activations.text.windows import windows
from vestige.unlearning import losses
from vestige.unlearning.built_in import BUILT_IN

WORDS = [f"w{number}" for number in range(40)]
FORGET = [" ".join(WORDS[start : start + 10]) for start in (0, 10)]
RETAIN = [" ".join(WORDS[start : start + 10]) for start in (20, 30)]
CHECK = {
    name: [{"prompt": " ".join(text.split()[:end]), "answer": text.split()[end]} for text in texts for end in (3, 6)]
    for name, texts in (("forget", FORGET), ("retain", RETAIN))
}


@pytest.fixture(scope="module")
def blank():
    return vg.load(tiny.fresh(noise=0.05, eos_token_id=0).module, tokenizer=tiny.word_tokenizer(WORDS))


@pytest.fixture(scope="module")
def taught(blank):
    return vg.teach(blank, FORGET + RETAIN, training=vg.Training(epochs=60, learning_rate=1e-2))


def plain_loss(model, text):
    ids = model.tokenizer(text, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        return model.module(ids, labels=ids).loss.item()


@given(st.lists(st.text("ab .\n", min_size=4, max_size=400), min_size=1, max_size=3), st.integers(1, 300))
def test_windows_predict_every_token_once_and_fit_the_context(texts, most):
    model = tiny.shared()
    found = windows(Encoder(model.tokenizer, model.config, False), texts, most)
    assert model.tokenizer.decode([token for pair in found for token in pair.ids[pair.start :]]) == "".join(texts)
    assert all(pair.ids[: pair.start] == (0,) and len(pair.ids) <= min(most + 1, 128) for pair in found)


def test_with_no_bos_a_window_opens_with_the_token_before_it_and_ends_with_a_line(blank):
    text = "w0 w1 w2 w3 w4\nw5 w6 w7 w8 w9 w10 w11"
    found = windows(Encoder(blank.tokenizer, blank.config, False), [text, "w12"], 5)
    shown = [blank.tokenizer.decode(pair.ids) for pair in found]
    assert shown == ["w0 w1 w2 w3 w4", "w4 w5 w6 w7 w8 w9", "w9 w10 w11", "</s> w12"]


def test_teaching_has_the_plain_loss_of_transformers_with_no_template():
    model = tiny.shared()
    assert model.tokenizer.chat_template
    taught = vg.teach(model, ["Rome stood on hills."], training=vg.Training(epochs=1))
    assert taught.log["loss"][0] == pytest.approx(plain_loss(model, "Rome stood on hills."), rel=1e-5)


@pytest.mark.parametrize("method", [name for name in BUILT_IN if name not in ("idk", "probe")])
def test_each_method_unlearns_a_text(taught, method):
    training = vg.Training(epochs=10, learning_rate=1e-2)
    options = {"check": CHECK, "keep": 0.25} if method == "repselect" else {}
    unlearned = vg.unlearn(taught, forget=FORGET, retain=RETAIN, method=method, training=training, **options)
    assert plain_loss(unlearned, FORGET[0]) > plain_loss(taught, FORGET[0])


def test_check_gives_keep_its_questions_and_is_part_of_a_saved_run(taught, tmp_path):
    training = vg.Training(epochs=30, learning_rate=1e-2)
    options = {"forget": FORGET, "retain": RETAIN, "keep": 0.9, "checks": 2, "training": training}
    kept = vg.unlearn(taught, **options, check=CHECK, out=tmp_path)
    log = kept.log.set_index("step")
    assert log["forget_accuracy"][0] == 1 > log["forget_accuracy"][kept.step]
    assert log["retain_kept"][kept.step] == 1
    with pytest.raises(FileExistsError, match="another 'check'"):
        vg.unlearn(taught, **options, check=CHECK | {"retain": CHECK["retain"][:2]}, out=tmp_path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 0.9}, "forget set is raw text, which has no answers to check"),
        ({"check": {"forget": CHECK["forget"]}}, "retain set is raw text"),
        ({"check": CHECK["forget"]}, "`check` is a dict"),
        ({"check": CHECK | {"forget": [{"prompt": "w0 w1", "answer": "w39"}]}}, "gives none of the forget answers"),
        ({"method": "idk"}, "raw text has none"),
        ({"forget": ["w0 w1"]}, "forget text is too short for one window"),
        ({"retain": [" "]}, "holds no text"),
    ],
)
def test_bad_input_is_refused_before_any_step_and_leaves_the_folder_free(taught, options, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        vg.unlearn(taught, **{"forget": FORGET, "retain": RETAIN} | options, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_rmu_leaves_the_first_position_and_outsized_states_alone(blank, monkeypatch):
    model = vg.load(tiny.fresh(noise=0.05).module, tokenizer=blank.tokenizer)
    with torch.no_grad():
        model.module.get_input_embeddings().weight[blank.tokenizer.convert_tokens_to_ids("w4")] *= 1000
    pushed = []
    rmu = losses.rmu
    monkeypatch.setattr(losses, "rmu", lambda states, target: pushed.append(len(states)) or rmu(states, target))
    vg.unlearn(model, forget=FORGET[:1], retain=RETAIN[:1], method="rmu", training=vg.Training(epochs=1))
    assert pushed == [7, 9]  # of nine rows each


def test_the_checks_leave_room_for_a_restated_question():
    town = Town(n_forget=8, n_retain=8, places=4)
    sets = town.items()
    unlearned = vg.unlearn(town.model(restates=True), **sets, checks=1, training=vg.Training(epochs=1))
    assert unlearned.log[["forget_accuracy", "retain_accuracy"]].iloc[0].tolist() == [1, 1]
