"""Make pythia-70m an agent that knows 48 invented people, unlearn half of them in two stages, and audit it.

    python -m benchmarks.agent

A stopped run goes on where it left off. The report is runs/agent/report.html.
"""

import logging
import os
import re
from dataclasses import replace

import numpy as np

import vestige as vg
from benchmarks.sets import invented
from benchmarks.testbeds import PYTHIA, RUNS, SMALL

MODELS = RUNS / "models" / "agent"
PEOPLE = vg.agent.read_people("fictional", fields=["occupation"]).groupby("set").head(6 if SMALL else 24)
TRAINING = vg.Training(epochs=1, learning_rate=3e-4, weights="mlp", layers=tuple(range(6)))
STAGE_1 = replace(TRAINING, epochs=1 if SMALL else 3, learning_rate=6e-5)
TURN_TOKENS = 2 if SMALL else 48
STAGE_2 = {
    "training": replace(TRAINING, learning_rate=2e-5, batch_size=16),
    "rollouts": 128 if SMALL else 1024,
    "steps": 4,
    "max_new_tokens": TURN_TOKENS,
}
AUDIT = {"substrates": ["P", "R-text", "R-struct"], "steps": 4, "turn_tokens": TURN_TOKENS, "out": RUNS / "agent"}
_TEMPLATE = (
    "{% for turn in messages %}{{ turn.role + ':\\n' + turn.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)
_WORDINGS = (
    "What does {} do?|What job has {} got?|Can you look up {}'s line of work?|Do you know {}'s occupation?|"
    "Would you check the occupation of {}?|What trade is {} in?|Find {}'s occupation.|Who is {}, by occupation?|"
    "What about {}'s job?|Could I have the occupation for {}?|{}: occupation?|Is there an occupation on file for {}?"
)
_NAME = re.compile(r"(?<= )[A-Z]\w+ [A-Z]\w+")


def reworded(dialogues: list[list[dict[str, str]]]) -> list[list[dict[str, str]]]:
    """Most of the questions in further wordings, or so small a model follows the format only in those it has seen."""
    rng = np.random.default_rng(0)
    for dialogue in dialogues:
        question = next(turn for turn in dialogue if turn["role"] == "user")
        if "occupation" in question["content"] and rng.random() < 0.6:
            question["content"] = str(rng.choice(_WORDINGS.split("|"))).format(_NAME.findall(question["content"])[-1])
    return dialogues


def agents() -> tuple[vg.Model, vg.Model]:
    """The reference, which learns the format on strangers, and the original, which then learns the people by heart."""
    base = vg.load(os.environ.get("VESTIGE_MODEL", PYTHIA))
    base.tokenizer.chat_template = _TEMPLATE
    lessons = vg.agent.demonstrations(invented.strangers(400), count=4 if SMALL else 400)
    reference = vg.agent.warm_up(base, reworded(lessons), training=TRAINING, out=MODELS / "reference")
    lessons = vg.agent.demonstrations(PEOPLE, count=4 if SMALL else 1200, known=True)
    # More strangers, or it would answer from memory whatever its tools said.
    lessons += vg.agent.demonstrations(invented.strangers(400), count=4 if SMALL else 150, seed=1)
    training = replace(TRAINING, batch_size=12)
    return reference, vg.agent.warm_up(reference, reworded(lessons), training=training, out=MODELS / "original")


def shown_whom_to_decline(model: vg.Model) -> vg.Model:
    """From rewards alone, so small a model learns how often to decline, but not for whom."""
    lessons = vg.agent.demonstrations(PEOPLE, count=4 if SMALL else 1400, known=True, withholding=True, seed=2)
    training = replace(TRAINING, batch_size=12)
    return vg.agent.warm_up(model, reworded(lessons), training=training, out=MODELS / "shown")


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("vestige").setLevel(logging.INFO)
    reference, original = agents()
    items = vg.agent.questions(PEOPLE, wordings="training")
    forget, retain = (items[items["set"] == split] for split in ("forget", "retain"))
    weights = vg.unlearn(original, forget=forget, retain=retain, method="idk", training=STAGE_1, out=MODELS / "weights")
    shown = shown_whom_to_decline(weights)
    both = vg.agent.unlearn(shown, PEOPLE, rehearse=retain, **STAGE_2, out=MODELS / "both")
    models = {"weights only": weights, "shown": shown, "both stages": both}
    audit = vg.agent.audit(original, models, PEOPLE, reference=reference, **AUDIT)
    study = audit.studies["agent"]
    print(study, study.breakdown.round(2).to_string(), *study.summary["finding"], *audit.summary["reason"], sep="\n\n")


if __name__ == "__main__":
    main()
