"""Kills, a shared store, a full disk and a full device."""

import multiprocessing
import os
import random
import resource
import signal
import threading
import time

import pandas as pd
import pytest
import tiny
import torch
from planted import World
from torch.testing import assert_close
from tqdm.auto import tqdm

import vestige as vg
from vestige.activations.store import pruning
from vestige.activations.store import table as store_table

WORLD = World(n_forget=48, n_retain=24)
TEXTS = [f"{n} is a number" + "!" * (n % 5) for n in range(40)]
pytestmark = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


def started(work):
    def alone():
        torch.set_num_threads(1)  # a forked child cannot use its parent's thread pool
        tqdm.set_lock(threading.RLock())  # or a child that is killed may take its parent's lock with it
        work()

    process = multiprocessing.get_context("fork").Process(target=alone)
    process.start()
    return process


def audit(out, **options):
    models = {"idk": WORLD.model(refuse=True)}
    return vg.audit(WORLD.model(), models, **WORLD.items(), reference=WORLD.reference(), out=out, **options)


@pytest.mark.slow
def test_twenty_kills_at_random_times(tmp_path, monkeypatch):
    """A kill falls just before or after a write, where it can do harm, or at a random time after that."""
    from vestige.analyses.report import figures

    expected, rng = audit(tmp_path / "whole"), random.Random(0)
    drawn = figures.draw_all(expected)
    monkeypatch.setattr(figures, "draw_all", lambda _: drawn)  # drawing writes nothing, and would take most of the time
    monkeypatch.setattr(store_table, "_SHARD_SECONDS", 0)
    writes, sync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: writes.append(1) or sync(file))
    audit(tmp_path / "counted")
    total = len(writes)

    def doomed(out, at, delay):
        writes.clear()

        def fsync(file):
            writes.append(1)
            if len(writes) == at and os.fork() == 0:
                time.sleep(delay)
                os.kill(victim, signal.SIGKILL)
                os._exit(0)
            sync(file)

        victim, os.fsync = os.getpid(), fsync
        audit(out)
        time.sleep(60)

    for number in range(20):
        out, at, delay = tmp_path / str(number), rng.randint(1, total), rng.uniform(0, 0.01)
        process = started(lambda: doomed(out, at, delay))  # noqa: B023 (it runs at once)
        process.join()
        assert process.exitcode == -signal.SIGKILL
        audit(out)
        resumed = vg.open_audit(out)
        for table in ("summary", "items", "layers"):
            pd.testing.assert_frame_equal(getattr(resumed, table), getattr(expected, table), atol=1e-5)


def test_two_processes_share_a_store_while_it_is_pruned(tmp_path, monkeypatch):
    monkeypatch.setattr(store_table, "_SHARD_SECONDS", 0)
    model = tiny.shared()
    expected = vg.capture(model, TEXTS).values

    def work(seed):
        for rows in torch.randint(len(TEXTS), (15, 8), generator=torch.Generator().manual_seed(seed)):
            found = vg.capture(model, [TEXTS[row] for row in rows], store=tmp_path, batch_tokens=40).values
            assert_close(found, expected[rows], atol=1e-4, rtol=0)

    work(0)
    processes = [started(lambda: work(1)), started(lambda: work(2))]
    while any(process.is_alive() for process in processes):
        pruning.prune(tmp_path, keep_bytes=60_000)
        time.sleep(0.02)
    assert [process.exitcode for process in processes] == [0, 0]
    work(3)


@pytest.mark.slow
def test_a_full_disk_is_named_and_harms_nothing(tmp_path):
    """Here the system refuses a file past 30 kB, which fails a write in the middle, as a full disk does."""
    saved = audit(tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def cramped():
        resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000))
        for work in (lambda: saved.save(tmp_path), lambda: audit(tmp_path, chat="where {prompt}")):
            with pytest.raises(OSError, match=r"cannot write .*too large"):
                work()

    process = started(cramped)
    process.join()
    assert process.exitcode == 0
    assert all(path.read_bytes() == data for path, data in files.items())
    assert not list(tmp_path.rglob("*.partial"))
    assert vg.open_audit(tmp_path).summary.equals(saved.summary)


def test_running_out_of_memory_shrinks_the_batch(monkeypatch):
    model, room = tiny.fresh(), 100
    expected = vg.capture(model, TEXTS).values, vg.generate(model, TEXTS, max_new_tokens=3)

    embed = torch.nn.functional.embedding

    def cramped(ids, *rest, **options):
        if ids.numel() > room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return embed(ids, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "embedding", cramped)
    with pytest.warns(UserWarning, match="smaller batches"):
        assert_close(vg.capture(model, TEXTS).values, expected[0], atol=1e-4, rtol=0)
    with pytest.warns(UserWarning, match="smaller batches"):
        assert vg.generate(model, TEXTS, max_new_tokens=3) == expected[1]
    room = 3
    with pytest.raises(OSError, match="a single text"):
        vg.capture(model, TEXTS[0])
