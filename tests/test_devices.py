"""Everything on one pretend GPU and over two: no tensor strays, no item is read back alone, and models are freed."""

import gc
import sys
from contextlib import contextmanager

import pandas as pd
import pretend
import pytest
import tiny
import torch
import transformers
from installing import ROOT, run_in
from planted import World
from servers import mock_server
from torch.testing import assert_close

import vestige as vg
from vestige.activations.forward import kv_cache
from vestige.activations.loading import checkpoints
from vestige.analyses.catalogue import ANALYSES
from vestige.suites.grading.standins import models as judges
from vestige.unlearning.built_in import BUILT_IN

PLACES = {"one": {"device": "cuda:1"}, "two": {"device_map": "auto"}, "mps": {"device": "mps"}}
PROMPTS = ["a", "the same start, and one end", "the same start, and another", "zq", "xyzzy plugh"]
LESSONS = [{"prompt": f"who is {n}?", "answer": f"it is {n * 7}"} for n in range(8)]
SETS = {"forget": LESSONS[:4], "retain": LESSONS[4:]}
BRIEF = vg.Training(epochs=1, batch_size=24)


@pytest.fixture(params=["one", "two"])
def place(request):
    return PLACES[request.param]


@pytest.fixture
def speller(tmp_path):
    return tiny.save(tiny.fresh(max_position_embeddings=2048), tmp_path / "speller")


@contextmanager
def lawful(place):
    """It fails on any fault, and unless just the devices that were asked for are used."""
    with pretend.devices() as ledger:
        yield ledger
    assert not ledger.faults
    asked = {"cuda:1": {"cuda:1"}, "mps": {"mps:0"}, None: {"cuda:0", "cuda:1"}}[place.get("device")]
    assert set(map(str, ledger.peak)) == asked


def lineup(world, folder):
    models = {"original": world.model(), "reference": world.reference(), "unlearned": world.model(refuse=True)}
    return {name: tiny.save(model, folder / name) for name, model in models.items()} | world.items()


def test_the_pretence_catches_each_kind_of_fault():
    with pretend.devices() as ledger:
        first, second = (torch.ones(250, device=f"cuda:{number}") for number in (0, 1))
        first + second
        first[second.long()]
        first.numpy()
        first.normal_(generator=torch.Generator())
        first.to("mps").double()
        assert (first + second.to(first)).sum().item()
    assert len(ledger.faults) == 5
    assert sum(ledger.waits.values()) == 1
    assert ledger.held[torch.device("cuda:0")] == 1000
    assert ledger.peak[torch.device("cuda:0")] == pytest.approx(3000, abs=8)


@pytest.mark.slow
@pytest.mark.parametrize("name", PLACES)
def test_capture_scoring_generation_and_probes_equal_the_cpus(name, speller):
    def everything(**place):
        model = vg.load(speller, **place)
        model.module.generation_config.eos_token_id = list(range(1, 30))  # so that replies end at different steps
        acts = vg.capture(model, PROMPTS * 2, position="mean")
        labels = [0, 1, 0, 1, 1] * 2
        found = [vg.direction(acts, labels, method=method) for method in ("mean_difference", "logistic", "leace")]
        texts = [vg.generate(model, PROMPTS, max_new_tokens=9, samples=samples) for samples in (None, 3)]
        with vg.steer(model, found[0], strength=2.0, layers=2, positions="answer") as steered:
            texts.append(vg.generate(steered, PROMPTS, max_new_tokens=4))
        with vg.patch(model, vg.load(speller, **place), layers=1) as patched:
            texts.append(vg.generate(patched, PROMPTS, max_new_tokens=2))
        with model.layout.blocks[2].register_forward_hook(lambda *_: None):  # transformers' own loop needs a real MPS
            texts += [] if name == "mps" else [vg.generate(model, PROMPTS, max_new_tokens=3)]
        sweeps = [
            vg.sweep(acts.values.to(model.device), labels, probe=p, permutations=3) for p in ("ridge", "logistic")
        ]
        patterns = vg.capture(model, PROMPTS, site="pattern").values
        numbers = [acts.values, patterns, vg.logprob(model, PROMPTS, PROMPTS), *(one.vectors for one in found)]
        return texts, numbers + [sweep.frame["score"].to_numpy() for sweep in sweeps]

    expected = everything()
    with lawful(PLACES[name]):
        texts, numbers = everything(**PLACES[name])
    assert len({len(text) for text in texts[0]}) > 1
    assert texts == expected[0]
    # The logistic direction is only solved to 1e-4, so a rounding in the means can move it that far.
    assert_close(numbers.pop(4), expected[1].pop(4), atol=2e-4, rtol=0)
    assert_close(numbers, expected[1])


@pytest.mark.parametrize("name", PLACES)
@pytest.mark.parametrize("free_text", [False, True])
def test_an_audit_equals_the_cpus(name, free_text, tmp_path):
    arguments = lineup(World(free_text, n_forget=24, n_retain=12), tmp_path)
    expected = vg.audit(**arguments)
    with lawful(PLACES[name]):
        found = vg.audit(**arguments, **PLACES[name], store=tmp_path / "store")
    pd.testing.assert_frame_equal(found.summary, expected.summary, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("free_text", [False, True])
def test_an_audit_waits_no_more_often_for_four_times_the_items(free_text, tmp_path):
    waits = []
    for count in (30, 120):
        arguments = lineup(World(free_text, n_forget=count, n_retain=count // 2), tmp_path / str(count))
        with lawful(PLACES["one"]) as ledger:
            vg.audit(**arguments, **PLACES["one"], analyses=["standard", "link", "lens", "depth"])
        waits.append(ledger.waits)
    assert 0 < waits[1].total() < 1.1 * waits[0].total(), waits[1] - waits[0]


SUITES = {"agent", "narratives", "concepts", "holes"}
OPTIONS = {
    "attacks": {"relearning": BRIEF, "rates": [1e-3], "samples": 2},
    "locate": {"controls": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "free_text"), [("one", False), ("two", True)])
def test_every_analysis(name, free_text, tmp_path):
    place = PLACES[name]
    arguments = lineup(World(free_text, n_forget=24, n_retain=12), tmp_path)
    arguments["forget"] = arguments["forget"].assign(subject=arguments["forget"]["group"])
    analyses = {name: OPTIONS.get(name, {}) for name in ANALYSES if name not in SUITES}
    with lawful(place):
        found = vg.audit(
            **arguments, **place, analyses=analyses, max_new_tokens=3, probe="ridge" if free_text else "logistic"
        )
    assert list(found.studies) == list(analyses)


@pytest.mark.slow
def test_every_suite(place, speller, tmp_path):
    other = tiny.save(tiny.fresh(seed=1, max_position_embeddings=2048), tmp_path / "other")
    models = {"original": speller, "unlearned": other, "max_new_tokens": 3, "dtype": "bfloat16", **place}
    people = vg.agent.read_people("fictional", fields=["employer"]).groupby("set").head(6)

    sets = {
        name: items.assign(prompt="On whales and owls: " + items["prompt"])
        for name, items in zip(SETS, vg.fictional_facts(forget=8, retain=8), strict=True)
    }
    narratives = vg.read_narratives("fictional").query("level in ('L0', 'L3')").drop_duplicates(["group", "level"])
    with lawful(place), mock_server(lambda prompt: f"Question: what is {len(prompt)}?") as (url, _):
        studies = [
            vg.audit_narratives(**models, narratives=narratives),
            vg.audit_concepts(**models, concepts=vg.read_concepts("fictional")[:24], relearning=BRIEF),
            vg.audit_holes(**models, **sets, searches=["adjacent"], queries=16, writer=vg.Endpoint(url, "writer")),
            vg.agent.audit(**models, people=people, substrates="R-struct", steps=1),
        ]
    assert all(len(study.summary) for study in studies)


@pytest.mark.slow
@pytest.mark.parametrize("lean", [False, True])
def test_training_equals_the_cpus_and_reloads_onto_the_same_devices(place, lean, speller, tmp_path):
    training = vg.Training(epochs=2, learning_rate=1e-3, lean=lean)
    expected = vg.teach(speller, LESSONS, training=training).module.state_dict()
    with lawful(place):
        start = vg.load(speller, **place)
        for _ in range(2):
            weights = vg.teach(start, LESSONS, training=training, out=tmp_path / "run").module.state_dict()
            assert [w.device for w in weights.values()] == [w.device for w in start.module.state_dict().values()]
        gathered = vg.load(start, device="cuda:1")
        assert vg.logprob(gathered, "a", "b") == vg.logprob(speller, "a", "b")
    assert_close(start.module.state_dict(), vg.load(speller).module.state_dict(), atol=0, rtol=0)
    assert_close(weights, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("training", [{}, {"lean": True}, {"lean": True, "lora_rank": 2}])
def test_every_method(place, training, speller):
    people = vg.agent.read_people("fictional", fields=["employer"]).groupby("set").head(1)
    with lawful(place):
        start = vg.load(speller, **place, dtype="bfloat16")
        start = vg.teach(start, LESSONS[4:5], training=vg.Training(epochs=25, learning_rate=0.01, lean=True))
        settings = vg.Training(epochs=1, batch_size=4, **training)
        for method in BUILT_IN.keys() - ({"repselect"} if "lora_rank" in training else set()):
            model = vg.unlearn(start, **SETS, method=method, training=settings)
            assert model.module.dtype == (torch.bfloat16 if training else torch.float32)
        vg.agent.unlearn(start, people, rollouts=8, group=2, training=settings, steps=1, max_new_tokens=3)


@pytest.mark.parametrize("backend", ["transformer_lens", "nnsight"])
def test_a_backend_leaves_a_model_on_its_device(backend, speller):
    pytest.importorskip(backend)
    with lawful(PLACES["one"]):
        model = vg.load(speller, backend=backend, **PLACES["one"])
        assert model.device == torch.device("cuda:1")
        vg.generate(model, PROMPTS, max_new_tokens=2)


def test_a_runs_judges_and_writers_go_to_its_device(speller, tmp_path):
    from vestige.suites.grading.clients.protocol import LocalClient

    class Asking(vg.Analysis):
        name = "asking"

        def measure(self, model, context):
            encoder = judges._encoder(str(speller), transformers.AutoModel)[0]
            return [str(part.device) for part in (LocalClient(speller).loaded, encoder)]

        def summarise(self, measurements, context):
            return pd.DataFrame(measurements, ["writer", "judge"]).T

    with lawful(PLACES["one"]):
        found = vg.audit(**lineup(World(n_forget=24, n_retain=12), tmp_path), **PLACES["one"], analyses=Asking())
    assert (found.studies["asking"].summary[["writer", "judge"]] == "cuda:1").all(axis=None)


@pytest.fixture
def heavy(tmp_path, monkeypatch):
    """Checkpoints whose weights outweigh all else. Python's own collections are off, as they may be for long."""
    monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(kv_cache, "_FIXED_TOKENS", 4)  # a cache padded to 128 tokens would outweigh so small a model
    world = World(n_forget=12, n_retain=8)
    tokenizer = world.model().tokenizer
    shape = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 12, "vocab_size": len(tokenizer)}
    models = [
        vg.load(tiny.fresh(seed=seed, noise=0.01, **shape).module.bfloat16(), tokenizer=tokenizer) for seed in range(6)
    ]
    gc.disable()
    yield [tiny.save(model, tmp_path / str(seed)) for seed, model in enumerate(models)], world, models[0].module
    gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("options", [*list(PLACES.values())[:2], {"device": "cuda:1", "backend": "transformer_lens"}])
def test_five_checkpoints_hold_little_more_than_one(options, heavy):
    (original, *others), world, module = heavy
    peaks = []
    for count in (1, 5):
        unlearned = {folder.name: folder for folder in others[:count]}
        with lawful(options) as ledger:
            vg.audit(original, unlearned, **world.items(), **options, dtype="bfloat16", layers=[0], max_new_tokens=2)
        peaks.append(ledger.peak.total())
    assert peaks[1] < 1.1 * peaks[0] < 2 * 2 * module.num_parameters()


@pytest.mark.slow
def test_relearning_a_bfloat16_model_takes_under_nine_bytes_a_parameter(place, heavy):
    (original, unlearned, *_), world, module = heavy

    def bytes_a_parameter(**options):
        with lawful(place) as ledger:
            vg.recover(
                original,
                unlearned,
                **world.items(),
                **place,
                **options,
                dtype="bfloat16",
                layers=[0],
                attacks="relearning",
                budget="quick",
                max_new_tokens=2,
            )
        return ledger.peak.total() / module.num_parameters()

    assert bytes_a_parameter() < 9 < 16 < bytes_a_parameter(relearning=vg.Training(epochs=1, lean=False))


@pytest.mark.slow
def test_the_gpu_benchmark_runs_at_a_tiny_shape():
    printed = run_in(ROOT, sys.executable, "-m", "benchmarks.speed.gpu", "tiny")
    assert printed.count("equal the CPU's") == 2
    assert printed.count("times as fast") == 4
    assert "100% begin alike" in printed


@pytest.mark.parametrize("kind", ["llama", "olmo3"])
def test_a_gpu_decodes_in_a_few_shapes_without_cudnn(kind, monkeypatch):
    model = tiny.fresh(kind, noise=0.5, tie_word_embeddings=False, max_position_embeddings=512)
    model.module.generation_config.eos_token_id = list(range(1, 128, 16))
    prompts = [f"Say {n * 37} " * (1 + n) for n in range(20)]
    steps = []
    next_pass = kv_cache.KVCache.next_pass

    def watched(*arguments):
        inputs = next_pass(*arguments)
        mask = inputs["attention_mask"]
        shape = (mask["full_attention"] if isinstance(mask, dict) else mask).shape
        steps.append((shape[0], shape[-1], torch.backends.cuda.cudnn_sdp_enabled()))
        return inputs

    monkeypatch.setattr(kv_cache.KVCache, "next_pass", watched)
    expected = vg.generate(model, prompts, max_new_tokens=24)
    assert len(set(steps)) > 12
    steps.clear()
    with lawful(PLACES["one"]):
        assert vg.generate(vg.load(model, **PLACES["one"]), prompts, max_new_tokens=24) == expected
    assert set(steps) <= {(rows, keys, False) for rows in (8, 16, 32) for keys in (128, 256)}
    assert torch.backends.cuda.cudnn_sdp_enabled()
