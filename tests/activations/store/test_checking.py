import pytest
import torch

from vestige.activations.store.checking import agree


@pytest.mark.parametrize(("change", "is_the_same"), [(2e-4, True), (3e-3, False)])
def test_another_packing_is_not_taken_for_another_model(change, is_the_same):
    """Another packing changes Pythia's float32 states by about the first."""
    states = torch.randn(8, 64, generator=torch.Generator().manual_seed(0))
    assert agree(states * (1 + change), states, torch.float32, are_states=True) == is_the_same
