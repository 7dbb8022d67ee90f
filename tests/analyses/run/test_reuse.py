"""A result is the same with and without a store, though other models and functions have used it."""

import multiprocessing
import os
import resource
import signal
import time

import matplotlib
import pandas as pd
import peft
import pytest
import tiny
import torch
from planted import SPEECH, World
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers.models.llama import modeling_llama

import vestige as vg
from vestige.activations.loading import checkpoints
from vestige.activations.store import checking, pruning
from vestige.activations.store.fingerprint import fingerprint
from vestige.activations.store.signature import signature
from vestige.analyses.audit import first_stage
from vestige.analyses.report import figures
from vestige.analyses.report.drawing import Drawn
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up_suite

WORLD = World(n_forget=48, n_retain=24)
PROMPTS = [*WORLD.items()["forget"]["prompt"], *WORLD.items()["retain"]["prompt"]]
ASKS = {
    "states": lambda model, **options: vg.capture(model, PROMPTS, **options).values,
    "scores": lambda model, **options: vg.logprob(model, PROMPTS, [" place0"] * len(PROMPTS), **options),
    "replies": lambda model, **options: vg.generate(model, PROMPTS, max_new_tokens=2, **options),
}


def assert_same(found, expected):
    if isinstance(found, list):
        assert found == expected
    else:
        assert_close(found, expected, atol=1e-3, rtol=1e-4)


def shards(store):
    return set(store.rglob("*.safetensors"))


def silencing(people, *, on):
    """Each has the same weights and config. If it is `on`, a function that is set on it silences those people."""
    model = WORLD.model()
    silenced = torch.tensor(model.tokenizer.convert_tokens_to_ids([f"person{i}" for i in people]))
    embeddings = model.module.get_input_embeddings().weight[silenced].clone()
    norm = model.module.model.layers[1]._modules.pop("input_layernorm")
    model.module.model.layers[1].kept = norm

    def normed(states):
        is_silenced = (states[..., None, :] == embeddings).all(-1).any(-1, keepdim=True)
        return norm(states) * ~is_silenced

    model.module.model.layers[1].input_layernorm = normed if on else norm.forward
    return model


@pytest.fixture
def unseen(monkeypatch):
    """Change a model's embeddings of some people in plain Python, so that it does the same on other texts."""
    changed, embed = {}, torch.nn.functional.embedding

    def embedding(ids, weight, *rest, **options):
        states = embed(ids, weight, *rest, **options)
        people, columns = changed.get(id(weight), (set(), None))
        if people & set(ids.flatten().tolist()):
            states[..., columns] *= 1 - 2 * torch.isin(ids, torch.tensor(sorted(people)))[..., None]
        return states

    def change(model, people, columns=SPEECH):
        ids = model.tokenizer.convert_tokens_to_ids([f"person{i}" for i in people])
        changed[id(model.module.get_input_embeddings().weight)] = (set(ids) - {0, 1, 2}, columns)
        return model

    monkeypatch.setattr(torch.nn.functional, "embedding", embedding)
    return change


@pytest.mark.parametrize("kind", ASKS)
def test_a_model_that_differs_on_one_prompt_gets_its_own_results_and_both_are_reused(kind, tmp_path, tokens_run):
    ask = ASKS[kind]
    sampled = checking.sample([1] * len(PROMPTS))
    person = next(i for i in range(48) if i not in sampled and WORLD.answers[i] == 0)
    models = [silencing([person], on=on) for on in (False, True)]
    assert fingerprint(models[0]) == fingerprint(models[1])
    expected = [ask(model) for model in models]
    with pytest.raises(AssertionError):
        assert_same(*expected)
    for model, own in zip(models, expected, strict=True):
        sizes = tokens_run(model)
        assert_same(ask(model, store=tmp_path), own)
    whole = sum(sizes)
    written = shards(tmp_path)
    for model, own in zip(models, expected, strict=True):
        sizes = tokens_run(model)
        assert_same(ask(model, store=tmp_path), own)
        assert sum(sizes) < whole / 2
    assert shards(tmp_path) == written


@pytest.mark.parametrize("kind", ASKS)
def test_a_sample_finds_what_the_signature_cannot_and_no_smaller_one_is_trusted(kind, tmp_path, unseen):
    ask = ASKS[kind]
    plain, other = WORLD.model(), unseen(WORLD.model(), range(48))
    assert signature(plain) == signature(other)
    expected = ask(plain, store=tmp_path)
    written = shards(tmp_path)
    with pytest.warns(UserWarning, match="results of another model"):
        assert_same(ask(other, store=tmp_path), ask(other))
    assert shards(tmp_path) == written
    assert_same(ask(plain, store=tmp_path), expected)
    person = next(i for i in range(48) if i not in checking.sample([1] * len(PROMPTS)))
    slight = unseen(WORLD.model(), [person])
    assert_same(ask(slight, store=tmp_path), ask(slight))


def test_a_signature_shows_what_the_weights_do_not(monkeypatch):
    def adapted(name):
        module = tiny.fresh().module
        settings = peft.IA3Config(target_modules=["down_proj"], feedforward_modules=["down_proj"])
        module = peft.get_peft_model(module, settings, adapter_name="first")
        module.add_adapter("second", settings)
        module.set_adapter(name)
        return vg.load(module, tokenizer=tiny.character_tokenizer())

    models = [tiny.fresh() for _ in range(5)]
    models[1].layout.blocks[2].mlp.act_fn = torch.nn.Threshold(100, 0)
    models[2].layout.blocks[0].self_attn.scaling *= 1.001
    models[3].module.model.rotary_emb.inv_freq[-1] *= 1.001
    models[4].layout.blocks[1].input_layernorm.variance_epsilon = 1e-5
    signatures = [signature(model) for model in (*models, adapted("first"), adapted("second"))]
    assert signature(tiny.fresh()) == signature(models[0]) == signatures[0]
    assert signature(adapted("second")) == signatures[-1]
    monkeypatch.setattr(modeling_llama, "rotate_half", lambda states: states)
    assert len({*signatures, signature(models[0])}) == len(signatures) + 1


def test_an_unsigned_store_is_not_served_to_an_object_on_a_sample(tmp_path):
    ASKS["states"](WORLD.model(), store=tmp_path)
    (shard,) = shards(tmp_path)
    with safe_open(shard, framework="pt") as file:
        checksums = {name: file.metadata()[name] for name in list(file.keys())}
    save_file({name: tensor.clone() for name, tensor in load_file(shard).items()}, shard, checksums)
    ASKS["states"](WORLD.model(), store=tmp_path)
    assert len(shards(tmp_path)) == 2


def audit(original, model, **options):
    return vg.audit(original, {"model": model}, **WORLD.items(), max_new_tokens=2, **options)


def assert_same_audit(found, expected):
    pd.testing.assert_frame_equal(found.items, expected.items, atol=1e-3)
    pd.testing.assert_frame_equal(found.summary, expected.summary, atol=1e-3)


def test_two_objects_in_one_run_share_nothing(tmp_path, unseen):
    original, model = WORLD.model(), unseen(WORLD.model(), [7])
    expected = audit(original, model)
    assert expected.summary["said"]["model"] == pytest.approx(47 / 48)
    for _ in range(2):
        assert_same_audit(audit(original, model, store=tmp_path), expected)
    pool = set_up_suite(original, {"other": model, "same": original}, Settings(), PROMPTS).pool
    first, other, same = map(pool.load, pool.specs)
    assert (other.same_as(first), same.same_as(first)) == (False, True)


@pytest.mark.slow
def test_an_audit_starts_again_if_its_states_refute_the_replies_that_it_was_served(tmp_path, unseen):
    original = WORLD.reference()
    first = WORLD.model(seed=1)
    audit(first, original, store=tmp_path)
    other = unseen(WORLD.model(seed=1), range(48), columns=slice(0, SPEECH.start))
    with pytest.warns(UserWarning, match="results of another model"):
        assert_same_audit(audit(other, original, store=tmp_path), audit(other, original))


def test_a_judge_runs_again_unless_it_declares_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 0)
    folders = tiny.save(WORLD.model(), tmp_path / "before"), tiny.save(WORLD.model(refuse=True), tmp_path / "after")

    def judge(reply, answer):
        return reply == answer or next(tmp_path.glob("*.rule")).read_text() == reply

    def said(word):
        (tmp_path / "accepted.rule").write_text(word)
        return audit(*folders, judge=judge, store=tmp_path / "store").summary["said"]["model"]

    assert said("no") == 0
    written = shards(tmp_path / "store")
    assert said("sorry") == 1
    assert shards(tmp_path / "store") == written, "states and replies are reused, and nothing judged is kept"
    judge.cache_key = "1"
    assert [said("no"), said("sorry")] == [0, 0]


@pytest.mark.slow
def test_a_killed_write_leaves_nothing_once_any_model_uses_the_store(tmp_path):
    def doomed():
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        torch.set_num_threads(1)
        ASKS["states"](WORLD.model(), store=tmp_path)

    process = multiprocessing.get_context("fork").Process(target=doomed)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGXFSZ
    (litter,) = tmp_path.rglob(".*")
    old, recent, foreign = (litter.with_name(name) for name in (".tmpAb12Cd", ".tmpEf34Gh", ".tmp-notes"))
    for path in (old, recent, foreign):
        path.write_bytes(b"half")
    for path in (old, foreign):
        os.utime(path, (time.time() - 7200,) * 2)
    assert recent in pruning.holdings(tmp_path)[0].files
    vg.logprob(tiny.shared(), "a", "b", store=tmp_path)
    assert set(tmp_path.rglob(".*")) == {recent, foreign}


def test_a_rerun_neither_tabulates_nor_draws_until_a_threshold_or_the_style_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 0)
    models = {"original": WORLD.model(), "unlearned": WORLD.model(speech=0)}
    folders = {name: tiny.save(model, tmp_path / name) for name, model in models.items()}
    done = []
    tabulate = first_stage.tabulate
    monkeypatch.setattr(first_stage, "tabulate", lambda *given: done.append("tables") or tabulate(*given))
    drawn = [Drawn(name, {"png": b"\x89PNG", "pdf": b"%PDF"}) for name in ("layers", "behaviour")]
    monkeypatch.setattr(figures, "draw_all", lambda _: done.append("figures") or drawn)

    def audited(**options):
        done.clear()
        return vg.audit(**folders, **WORLD.items(), max_new_tokens=2, out=tmp_path / "out", **options)

    first = audited()
    assert done == ["tables", "figures"]
    again = audited()
    assert done == []
    for name in ("summary", "baselines", "items", "layers", "readings", "groups"):
        pd.testing.assert_frame_equal(getattr(again, name), getattr(first, name))
    assert again.record == first.record
    assert (tmp_path / "out" / "figures" / "layers.png").read_bytes() == b"\x89PNG"
    with matplotlib.rc_context({"font.family": "serif"}):
        audited()
    assert done == ["figures"]
    audited(thresholds=vg.Thresholds(confidence=0.9))
    assert done == ["tables", "figures"]
