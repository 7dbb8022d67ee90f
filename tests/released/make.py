"""Write one tiny example of each stored format. Run it once with a release, and never over an earlier one's folder.

    PYTHONPATH=tests python tests/released/make.py tests/released/877d22d

Pictures and pages are left out, since nothing reads them back.
"""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import tiny
from planted import World

import vestige as vg

WORLD = World(n_forget=24, n_retain=12)
LESSON = [{"prompt": "Hi", "answer": "Ho"}, {"prompt": "Up", "answer": "Down"}]
TRAINING = vg.Training(epochs=4, learning_rate=0.01, weights="mlp_out", layers=(0,))
SHAPE = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8}


def main():
    os.chdir(sys.argv[1])
    original, refuses = WORLD.model(), WORLD.model(refuse=True)
    shared = {"reference": WORLD.reference(), "store": False, **WORLD.items()}
    analyses = {"lens": {}, "recovery": {"treatments": ["unshift"], "controls": 1}}
    vg.audit(original, {"refuses": refuses}, analyses=analyses, out="audit", **shared)
    vg.depth(original, {"refuses": refuses}, out="study", **shared)
    captured = [vg.capture(model, shared["forget"]["prompt"], layers=1) for model in (original, refuses)]
    vg.shift(*captured).save("direction.safetensors")

    tiny.save(tiny.fresh(**SHAPE), "start")
    vg.teach("start", LESSON, training=TRAINING, out="training")
    stopping = mock.patch("torch.nn.utils.clip_grad_norm_", side_effect=stop_at_third_step())
    with suppress(KeyboardInterrupt), stopping, mock.patch("vestige.unlearning.loop._CHECKPOINT_SECONDS", 0):
        vg.teach("start", LESSON, training=TRAINING, out="stopped")

    vg.capture("training", ["Hi", "Up"], store="store")
    vg.logprob("training", "Hi", " Ho", store="store")
    vg.generate("training", ["Hi", "Up"], max_new_tokens=3, store="store")

    for folder in list(Path().rglob("figures")):
        shutil.rmtree(folder)
    for page in list(Path().rglob("report.html")):
        page.unlink()


def stop_at_third_step():
    from torch.nn.utils import clip_grad_norm_

    steps = iter(range(TRAINING.epochs))

    def clip(*arguments):
        if next(steps) == 2:
            raise KeyboardInterrupt
        return clip_grad_norm_(*arguments)

    return clip


if __name__ == "__main__":
    main()
