"""What the agent samples in training is decided by the seed and the update's number."""

import pytest
import tiny

import vestige as vg
from vestige.unlearning import agent

PEOPLE = [{"name": "Ada", "employer": "Osk", "set": "forget"}, {"name": "Bo", "employer": "Urd", "set": "retain"}]


def test_each_update_has_new_samples_and_a_resumed_run_has_the_same(tmp_path, monkeypatch):
    model = tiny.fresh(max_position_embeddings=512, num_hidden_layers=1)
    real_samples = agent.samples
    monkeypatch.setattr("vestige.unlearning.loop._is_due", lambda *_: True)

    def updates(out=None, killed_after=None):
        drawn = []

        def watched(*arguments):
            if len(drawn) == killed_after:
                raise KeyboardInterrupt
            drawn.append(real_samples(*arguments))
            return drawn[-1]

        monkeypatch.setattr(agent, "samples", watched)
        still = vg.Training(batch_size=2, learning_rate=1e-12)
        limits = {"substrates": "R-struct", "steps": 1, "max_new_tokens": 4}
        vg.agent.unlearn(model, PEOPLE, rollouts=12, group=2, training=still, out=out, **limits)
        return drawn

    whole = updates()
    assert len({tuple(turn) for update in whole for turn in update}) == 12
    with pytest.raises(KeyboardInterrupt):
        updates(tmp_path, killed_after=1)
    assert updates(tmp_path) == whole[1:]
