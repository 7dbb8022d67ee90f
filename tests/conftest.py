import matplotlib
import pytest
from hypothesis import settings

matplotlib.use("Agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    from matplotlib import pyplot

    pyplot.close("all")


@pytest.fixture
def tokens_run():
    """Watch a model; the list that is returned gets the number of tokens in each forward pass."""
    handles = []

    def watch(model):
        sizes = []
        embedding = model.module.get_input_embeddings()
        handles.append(embedding.register_forward_pre_hook(lambda _, args: sizes.append(args[0].numel())))
        return sizes

    yield watch
    for handle in handles:
        handle.remove()
