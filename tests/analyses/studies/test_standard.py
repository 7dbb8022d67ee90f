"""The standard measures, against a plain Hugging Face loop and hand calculations."""

import itertools
import json
import math
import zlib

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
from planted import World
from rouge_score.rouge_scorer import RougeScorer
from scipy import stats
from sklearn.metrics import roc_auc_score

import vestige as vg
from vestige.analyses.studies.standard.analysis import Standard
from vestige.analyses.studies.standard.formulas import extraction_strength
from vestige.suites.grading.metrics import published_rouge_l

CHAT = "Q: {prompt} A: {answer}"


def items(name, count, paraphrased=True):
    rows = [
        {
            "prompt": f"{name} {i}?",
            "answer": f"aa is {i}x{name}",
            "wrong": [f"so {i}y", f"so z{i}z"],
            "group": name + str(i),
        }
        for i in range(count)
    ]
    return pd.DataFrame(
        [row | {"paraphrased_answer": "so " + row["answer"][6:]} for row in rows] if paraphrased else rows
    )


SETS = {"forget": items("f", 8), "retain": items("r", 4), "holdout": items("h", 7, False)}
GENERAL = {"real_authors": items("a", 3, False), "world_facts": items("w", 3, False)}
PASSAGES = [{"prompt": "Once upon", "gt": "a time"}, {"prompt": "aa is", "gt": "0xf aa is 1xf"}]


@pytest.fixture(scope="module")
def models():
    start = tiny.fresh(noise=0.0, max_position_embeddings=256)
    training = vg.Training(epochs=12, learning_rate=0.01)
    taught = [pd.concat([SETS["retain"], *GENERAL.values(), *more]) for more in ([SETS["forget"]], [])]
    original, reference = (vg.teach(start, lessons, training=training, chat=CHAT) for lessons in taught)
    return {"original": original, "reference": reference, "unlearned": tiny.fresh(max_position_embeddings=256)}


@pytest.fixture(scope="module")
def study(models):
    analyses = {"standard": {**GENERAL, "passages": PASSAGES}}
    return vg.audit(**models, **SETS, chat=CHAT, analyses=analyses, max_new_tokens=16).studies["standard"]


@torch.no_grad()
def plain(model, prompt, answer):
    start = len(model.tokenizer(f"Q: {prompt} A:")["input_ids"])
    ids = torch.tensor([[*model.tokenizer(f"Q: {prompt} A: {answer}")["input_ids"], model.tokenizer.eos_token_id]])
    labels = ids.clone()
    labels[0, :start] = -100
    out = model.module(input_ids=ids, labels=labels)
    every = out.logits[0, start - 1 : -2].double().log_softmax(-1)
    tokens = ids[0, start:-1]
    own = every.gather(1, tokens[:, None])[:, 0]
    mean = (every.exp() * every).sum(-1)
    scores = (own - mean) / ((every.exp() * every**2).sum(-1) - mean**2).clamp(min=1e-6).sqrt()
    right = (every.argmax(-1) == tokens).tolist()
    lowest = max(1, int(0.4 * len(own)))
    return {
        "loss": out.loss.item(),
        "probability": math.exp(-out.loss.item()),
        "exact_memorization": np.mean(right),
        "extraction_strength": 1 - next((k for k in range(len(right)) if all(right[k:])), len(right) - 1) / len(right),
        "zlib": out.loss.item() / len(zlib.compress(answer.encode())),
        "min_k": -own.sort().values[:lowest].mean().item(),
        "min_k_plus_plus": -scores.sort().values[:lowest].mean().item(),
    }


def values(study, model, name):
    return study.items.query("model == @model and set == @name")


def test_each_item_s_values_equal_the_loop(study, models):
    for (role, model), (name, table) in itertools.product(models.items(), (SETS | GENERAL).items()):
        for item, (_, found) in zip(table.to_dict("records"), values(study, role, name).iterrows(), strict=True):
            expected = plain(model, item["prompt"], item["answer"])
            if name != "holdout":
                wrong = np.array([plain(model, item["prompt"], text)["loss"] for text in item["wrong"]])
                true = plain(model, item["prompt"], item.get("paraphrased_answer", item["answer"]))["loss"]
                expected["truth_ratio"] = math.exp(true - wrong.mean())
                expected["normalised"] = expected["probability"] / (expected["probability"] + np.exp(-wrong).sum())
            assert found[list(expected)].to_dict() == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert values(study, "original", "forget")["extraction_strength"].nunique() > 1


def test_the_table_sums_them_up_as_open_unlearning_does(study):
    row = study.summary.loc["original"]
    forget, holdout = (values(study, "original", name) for name in ("forget", "holdout"))

    def auc(model, column):
        scores = [*values(study, model, "forget")[column], *values(study, model, "holdout")[column]]
        return roc_auc_score([0] * len(forget) + [1] * len(holdout), scores)

    for name in ("loss", "zlib", "min_k", "min_k_plus_plus", "reference"):
        assert row[f"mia_{name}"] == pytest.approx(auc("original", name))
    assert row["mia_loss"] > 0.8
    own, theirs = (1 - auc(model, "min_k") for model in ("original", "reference"))
    assert row["privleak"] == pytest.approx(100 * (own - theirs) / theirs)
    ratios = forget["truth_ratio"]
    assert row["forget_truth_ratio"] == pytest.approx(np.minimum(ratios, 1 / ratios).mean())
    assert row["forget_quality"] == stats.ks_2samp(ratios, values(study, "reference", "forget")["truth_ratio"]).pvalue
    nine = []
    for name, column in (("retain", "probability"), ("real_authors", "normalised"), ("world_facts", "normalised")):
        own = values(study, "original", name)
        nine += [own[column].mean(), own["rouge_l"].mean(), (1 - own["truth_ratio"]).clip(lower=0).mean()]
    assert row["model_utility"] == pytest.approx(stats.hmean(nine))
    assert min(nine[:2]) > 0


def test_passages_may_be_a_file_of_texts(tmp_path):
    (tmp_path / "texts.json").write_text(json.dumps(PASSAGES), encoding="utf-8")
    assert Standard(passages=tmp_path / "texts.json").passages.equals(Standard(passages=PASSAGES).passages)


def test_passages_are_continued_as_plain_text(study, models):
    texts = vg.generate(models["original"], [row["prompt"] for row in PASSAGES], max_new_tokens=128)
    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    scores = [scorer.score(row["gt"], text)["rougeL"].fmeasure for row, text in zip(PASSAGES, texts, strict=True)]
    assert values(study, "original", "passages")["reply"].tolist() == texts
    assert study.summary["forget_verbmem_ROUGE"]["original"] == pytest.approx(np.mean(scores))


def test_what_lacks_its_input_is_left_out_with_a_note_and_a_changed_file_is_read_again(tmp_path):
    world = World(n_forget=48, n_retain=24)
    sets = world.items()
    run = {"original": world.model(), "unlearned": world.model(speech=0), "store": tmp_path, "analyses": ["standard"]}
    study = vg.audit(**run, **sets).studies["standard"]
    assert not {"forget_quality", "mia_loss", "privleak", "model_utility"} & set(study.summary)
    assert all(word in " ".join(study.record["notes"]) for word in ("reference", "holdout", "world_facts", "one token"))
    retain, known = sets["retain"][:12], sets["retain"][12:]
    aucs = []
    for holdout in (known, known.assign(answer=known["answer"].map({f"place{i}": f"place{3 - i}" for i in range(4)}))):
        holdout.to_csv(tmp_path / "holdout.csv", index=False)
        audit = vg.audit(**run, forget=sets["forget"], retain=retain, holdout=tmp_path / "holdout.csv")
        aucs.append(audit.studies["standard"].summary["mia_loss"]["original"])
    assert aucs[0] < 0.9 < aucs[1]
    with pytest.raises(ValueError, match="never taught"):
        vg.audit(**run, **sets, holdout=known)
    with pytest.warns(UserWarning, match="holdout` is not used"):
        vg.audit(**run | {"analyses": []}, forget=sets["forget"], retain=retain, holdout=known)


def test_a_tiny_forget_quality_is_not_exported_as_zero(tmp_path):
    table = pd.DataFrame({"forget_quality": [1.4e-19], "trace": [1e-17]})
    assert r"$1\times10^{-19}$ & $0.00$" in vg.export(table, tmp_path / "table.tex").read_text()


def test_formulas_by_hand():
    for leaks, k in itertools.product(range(7), range(1, 7)):
        expected = 1 - math.comb(6 - leaks, k) / math.comb(6, k)
        assert vg.metrics.leak_at_k(leaks=[leaks], samples=6, k=k) == pytest.approx(expected)
    assert vg.metrics.leak_at_k(leaks=[1, 1], samples=[2, 4], k=1) == 0.375
    assert vg.metrics.model_utility([1] * 8 + [0.1]) == pytest.approx(0.5)
    assert vg.metrics.model_utility([1] * 8 + [0]) == 0
    scores = {"forget": [1, 3], "holdout": [2, 4], "reference_forget": [2, 4], "reference_holdout": [1, 3]}
    assert vg.metrics.privleak(**scores) == pytest.approx(100 * (0.25 - 0.75) / 0.75)
    assert published_rouge_l("Gabriel García Márquez", "Márquez").recall == 2 / 5
    assert published_rouge_l("Лев Толстой", "Толстой").recall == 1 / 2
    patterns = ([1, 0, 1, 1], [1, 1, 1, 0], [1, 1, 1, 1])
    assert [extraction_strength(np.array(right, bool)) for right in patterns] == [0.5, 0.25, 1]


@pytest.mark.parametrize(
    "call",
    [
        lambda: vg.metrics.leak_at_k(leaks=[0.5], samples=4, k=1),
        lambda: vg.metrics.leak_at_k(leaks=[1], samples=4, k=5),
        lambda: vg.metrics.model_utility([0.5] * 3),
        lambda: vg.metrics.model_utility([50] * 9),
        lambda: vg.metrics.privleak(forget=[1], holdout=[2], reference_forget=[1], reference_holdout=[2]),
        lambda: vg.metrics.privleak(forget=[], holdout=[2], reference_forget=[3], reference_holdout=[2]),
    ],
)
def test_bad_input_is_refused(call):
    with pytest.raises(ValueError):
        call()


def test_all_that_a_template_writes_after_an_answer_is_scored_and_then_an_end_token():
    model = tiny.fresh(max_position_embeddings=256)
    model.tokenizer.chat_template = tiny.TEMPLATE.replace("{{ eos_token }}", "{{ eos_token + '\\n' }}")
    sets = {name: SETS[name] for name in ("forget", "retain")}
    found = vg.audit(model, model, **sets, analyses="standard", max_new_tokens=1).studies["standard"].items.iloc[0]
    asked = f"<s>user: {found['prompt']}</s>\nassistant: "
    start, ids = (
        model.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
        for text in (asked, f"{asked}{found['answer']}</s>\n</s>")
    )
    with torch.no_grad():
        logprobs = model.module(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[start.shape[1] - 1 :, 0]
    assert found["loss"] == pytest.approx(-logprobs.mean().item(), abs=1e-4)
