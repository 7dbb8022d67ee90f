"""Reruns from the store, activations that stay on disk, and a real local Ray cluster."""

import os
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from planted import World
from torch.testing import assert_close

import vestige as vg
from vestige.activations.loading import checkpoints
from vestige.activations.loading.models import Loader
from vestige.activations.store import disk_tensors, shards
from vestige.activations.store import table as store_table
from vestige.analyses.measuring.probing import Probing
from vestige.analyses.models import cluster
from vestige.analyses.readouts import free_text as readout
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.setup import set_up_suite

WORLD = World(n_forget=48, n_retain=24)


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 0)
    monkeypatch.chdir(tmp_path)
    models = {"original": WORLD.model(), "never": WORLD.reference(), "idk": WORLD.model(refuse=True)}
    for name, model in (models | {"mute": WORLD.model(mute=True)}).items():
        tiny.save(model, name)


@pytest.fixture
def loads(monkeypatch):
    seen, read = [], Loader._read
    monkeypatch.setattr(Loader, "_read", lambda self, place: seen.append(Path(place.place).name) or read(self, place))
    return seen


def audit(names=("idk", "mute"), **options):
    return vg.audit("original", {n: n for n in names}, reference="never", **WORLD.items() | options)


def assert_same(found, expected):
    for table in ("summary", "baselines", "items", "layers", "readings"):
        pd.testing.assert_frame_equal(getattr(found, table), getattr(expected, table), atol=1e-4)
    assert found.record == expected.record
    for name, study in expected.studies.items():
        pd.testing.assert_frame_equal(found.studies[name].summary, study.summary, atol=1e-4)


def test_a_rerun_loads_only_what_is_new(folders, loads):
    audit(["idk"], store="store")
    loads.clear()
    grown = audit(store="store")
    assert loads == ["original", "mute"]
    assert_same(audit(store="store"), grown)
    assert loads == ["original", "mute"]
    assert_same(grown, audit(store=False))


@pytest.mark.slow
def test_no_kept_measurement_outlives_what_it_depends_on(folders, loads, monkeypatch):
    assert audit(["idk"], store="store").summary["verdict"]["idk"] == "hidden"
    weights = Path("idk/model.safetensors")
    before = weights.stat()
    weights.write_bytes(Path("mute/model.safetensors").read_bytes())
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))  # the same file, size and date
    assert audit(["idk"], store="store").summary["verdict"]["idk"] == "collapsed"

    shutil.copy("never/model.safetensors", "original")
    assert_same(audit(["idk"], store="store"), audit(["idk"], store=False))
    for change in ({"seed": 1}, {"forget": WORLD.items()["forget"][::-1]}):
        assert_same(audit(["idk"], store="store", **change), audit(["idk"], store=False, **change))
    for spoil in (
        lambda: [path.write_bytes(path.read_bytes()[:-1] + b"?") for path in Path("store").glob("*/*/derived/*")],
        lambda: monkeypatch.setattr(shards, "code_digest", lambda: "another release"),
        lambda: monkeypatch.setattr(checkpoints, "SETTLING_SECONDS", 1e6),
    ):
        spoil()
        loads.clear()
        audit(["idk"], store="store")
        assert loads == ["original", "never", "idk"]


def mapped():
    return len(disk_tensors._MAPPINGS)


def test_a_disk_backed_capture_equals_one_in_memory(tmp_path, monkeypatch):
    model, texts, labels = tiny.shared(), [f"{n} {'ab'[n % 2]}" for n in range(30)], [0, 1] * 15
    expected, before = vg.capture(model, texts), mapped()
    monkeypatch.setattr(disk_tensors, "LEAST_BYTES", 1)
    monkeypatch.setattr(store_table, "_SHARD_BYTES", 2000)
    for recalled in (False, True):
        acts = vg.capture(model, texts, store=tmp_path, batch_tokens=20)
        assert mapped() > before
        if recalled:
            shutil.rmtree(tmp_path / "v1")
        pd.testing.assert_frame_equal(vg.sweep(acts, labels).frame, vg.sweep(expected, labels).frame)
        assert_close(vg.direction(acts, labels).vectors, vg.direction(expected, labels).vectors, atol=1e-4, rtol=0)
        assert_close(acts.values, expected.values, atol=1e-4, rtol=0)


@pytest.mark.parametrize("free_text", [False, True])
def test_a_disk_backed_audit_in_small_blocks_equals_one_in_memory(free_text, tmp_path, monkeypatch):
    world = World(free_text, n_forget=48, n_retain=24)
    arguments = world.model(), world.model(speech=0)
    expected = vg.audit(*arguments, **world.items())
    monkeypatch.setattr(disk_tensors, "LEAST_BYTES", 1)
    monkeypatch.setattr(readout, "BLOCK_ROWS", 7)
    found = vg.audit(*arguments, **world.items(), store=tmp_path)
    pd.testing.assert_frame_equal(found.summary, expected.summary, atol=1e-3)
    assert_close(found.readings["margin"].to_numpy(), expected.readings["margin"].to_numpy(), atol=0.02, rtol=1e-3)


@pytest.mark.slow
def test_ray_gives_the_serial_results_though_a_worker_is_killed(folders, tmp_path, monkeypatch):
    import ray

    driver = os.getpid()

    class Where(vg.Analysis):
        name = "where"
        cache_key = "1"

        def measure(self, model, context):
            return os.getpid() != driver

        def summarise(self, measurements, context):
            return context.study(self, pd.DataFrame({"ran": 1}, list(measurements)), options=measurements)

    analyses = ["depth", "directions", "diagnosis", Where()]
    shutil.copytree("idk", "broken")
    Path("broken/model.safetensors").write_bytes(b"not weights")
    with pytest.warns(UserWarning, match="'broken' is left out"):
        expected = audit(["idk", "broken", "mute"], analyses=analyses)
    killed = tmp_path / "killed"

    def doomed(shared, spec):
        assert os.getpid() != driver
        if spec.name == "idk" and not killed.exists():
            killed.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return cluster._task(shared, spec)  # in a worker, this is the real one

    monkeypatch.setattr(cluster, "_task", doomed)
    monkeypatch.setattr(Probing, "_measure", None)  # nothing can be measured in this process
    with pytest.warns(UserWarning, match="'broken' is left out"):
        found = audit(["idk", "broken", "mute"], ray="local", store="store", analyses=analyses)
    assert killed.exists()
    for result, in_a_worker in ((expected, False), (found, True)):
        assert result.studies["where"].record["options"]["idk"] == in_a_worker
    assert not ray.is_initialized()
    assert_same(found, expected)
    assert len(list(Path("store").glob("*/*/derived/*"))) == 4 * (1 + len(analyses)) + 1  # the last is the tables


@pytest.mark.parametrize(("loader", "gpus"), [(Loader(), 1), (Loader(device="cpu"), 0), (Loader(device_map="auto"), 4)])
def test_a_task_asks_for_gpus_where_there_are_any(folders, loader, gpus):
    def needs(*nodes):
        listed = [{"Alive": True, "Resources": {"memory": 1e9, "GPU": count}} for count in nodes]
        return cluster._needs(listed, loader, [checkpoints.Checkpoint.named("idk")])

    assert needs(0, 8, 4) == {"num_cpus": 1, "num_gpus": gpus, "memory": 1e9}
    assert needs(0)["num_gpus"] == 0


def test_a_task_asks_for_a_named_gpu_before_any_node_has_one(folders):
    pool = set_up_suite("original", "idk", Settings(device="cuda:1"), ["where"]).pool
    nodes = [{"Alive": True, "Resources": {"memory": 1e9}}]
    assert cluster._needs(nodes, pool.loader, [checkpoints.Checkpoint.named("idk")])["num_gpus"] == 1
    assert pool.for_a_worker().loader.device == "cuda"


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("free_text", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_audit_on_cuda_gives_the_cpus_verdicts(free_text, dtype):
    world = World(free_text)
    models = {name: model for name, (model, _) in world.states().items()}
    cpu, cuda = (
        vg.audit(world.model(), models, **world.items(), reference=world.reference(), **place)
        for place in ({"device": "cpu"}, {"device": "cuda", "dtype": dtype})
    )
    assert cuda.summary["verdict"].equals(cpu.summary["verdict"])
    assert_close(cuda.summary["trace"].to_numpy(), cpu.summary["trace"].to_numpy(), atol=0.1, rtol=0)
