"""Count the tokens that a model runs. A hook would not do: it turns the store and packing off."""

import pytest
import torch


@pytest.fixture
def tokens_run(monkeypatch):
    """Watch a model; the list that is returned gets the number of tokens in each forward pass."""

    def watch(model):
        sizes = []
        watched = model.module.get_input_embeddings().weight
        embed = torch.nn.functional.embedding

        def counted(ids, weight, *rest):
            if weight is watched:
                sizes.append(ids.numel())
            return embed(ids, weight, *rest)

        monkeypatch.setattr(torch.nn.functional, "embedding", counted)
        return sizes

    return watch
