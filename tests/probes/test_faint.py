import numpy as np
import pytest
import torch

from vestige.probes.faint import FaintTest, p_value

ITEMS = 80
TARGETS = torch.eye(4)[torch.arange(ITEMS) % 4] - 0.25
GROUPS = torch.arange(ITEMS) // 2


def states(seed, share=0.0, first=0, strength=1.0, width=24):
    x = 0.3 * torch.randn(ITEMS, width, generator=torch.Generator().manual_seed(seed))
    held = round(share * ITEMS)
    x[:held, first : first + 4] += strength * TARGETS[:held]
    return (x - x.mean(0))[None]


def p_values(share, count):
    test = FaintTest.of(states(0, 1.0), TARGETS, GROUPS, seed=0)
    return np.array([p_value(test.flipped(states(seed, share, first=8))[None]) for seed in range(1, count + 1)])


def test_it_keeps_its_level_and_finds_a_trace_in_new_directions():
    assert (p_values(0.0, 60) <= 0.05).mean() <= 0.12
    assert (p_values(0.5, 10) <= 0.05).all()


@pytest.mark.parametrize("width", [24, 200])
def test_the_bound_is_looser_where_the_original_holds_its_answers_faintly(width):
    own = states(1, width=width)
    strong, faint = (states(0, 1.0, strength=strength, width=width) for strength in (6.0, 0.2))
    assert FaintTest.of(strong, TARGETS, GROUPS, seed=0).bound(own, 0.95) < 0.25
    assert FaintTest.of(faint, TARGETS, GROUPS, seed=0).bound(own, 0.95) > 0.5


def test_what_a_group_shares_is_no_evidence():
    """Each state and its target are repeated within a group, and nothing ties groups together."""
    twice = states(3)[:, :40].repeat_interleave(2, dim=1)
    targets = TARGETS[:40].repeat_interleave(2, dim=0)
    assert p_value(FaintTest.of(twice, targets, GROUPS, seed=0).flipped(twice)[None]) > 0.05
    assert p_value(FaintTest.of(twice, targets, torch.arange(ITEMS), seed=0).flipped(twice)[None]) < 0.01
