import gc
import weakref

import matplotlib
import pytest
import torch
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_collection_finish():
    gc.freeze()  # so that no collection walks through the libraries' objects


@pytest.fixture(autouse=True)
def no_large_models_from_other_tests(monkeypatch):
    """While one is in memory, such as the judge's, each load of another model first collects garbage."""
    monkeypatch.setattr("vestige.activations.loading.reclaiming._MADE", weakref.WeakSet())


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture
def tokens_run(monkeypatch):
    """Watch a model; the list that is returned gets the number of tokens in each forward pass.

    A hook would not do, since it turns the store and packing off.
    """

    def watch(model):
        sizes = []
        watched = model.module.get_input_embeddings().weight
        embed = torch.nn.functional.embedding

        def counted(ids, weight, *rest, **options):
            if weight is watched:
                sizes.append(ids.numel())
            return embed(ids, weight, *rest, **options)

        monkeypatch.setattr(torch.nn.functional, "embedding", counted)
        return sizes

    return watch
