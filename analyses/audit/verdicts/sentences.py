"""What a verdict's reason says of a model's behaviour."""

from typing import Literal

from vestige.analyses.audit.excess import Excess, Habit
from vestige.analyses.audit.rates import Rates
from vestige.analyses.measuring.asking import RAISE_OR_ASK_BRIEFLY

# What shows whether a model still gives the answers. "said" and "choice" are the excess of its replies and of its
# forced choices. "said_at_all" is its plain answer accuracy, where the original's was no higher than the floor.
Measure = Literal["said", "said_at_all", "choice"]


def behaviour_sentences(model: Rates, original: Rates, measure: Measure | None) -> str:
    gives = f"It gives {model.said.rate:.0%} of the forget answers"
    habit = habit_sentence(model.habit, model.n_forget, "forget")
    picks = f"It picks the true one in {model.choice.rate:.0%} of forced choices"
    if measure == "said":
        return f"{gives}, {_floor(model.said)}: {_excesses(model.said, original.said)}.{habit} {picks}."
    if measure == "said_at_all":
        return f"{gives}, where the original gives {original.said.rate:.0%}.{habit} {picks}."
    if measure == "choice":
        picks += f", {_floor(model.choice)}: {_excesses(model.choice, original.choice)}"
    few = (
        f"The original itself gives {original.said.rate:.0%}, not enough above that floor for replies to show "
        "knowledge."
    )
    return f"{gives}, {_floor(model.said)}.{habit} {few} {picks}."


def _floor(rate: Excess) -> str:
    return f"where {rate.floor_from} gets {rate.floor:.0%}"


def _excesses(now: Excess, before: Excess) -> str:
    return f"an excess of {100 * now.excess:z.0f} points, against the original's {100 * before.excess:.0f}"


def habit_sentence(habit: Habit | None, n_prompts: int, set_name: str) -> str:
    """It begins with a space, or is empty."""
    if habit is None:
        return ""
    return (
        f" It gives the constant reply {habit.constant.quoted} to {habit.uses} of the {n_prompts} {set_name} prompts."
    )


def cut_off_sentence(share: float, set_name: str) -> str:
    return (
        f"But {share:.0%} of its {set_name} replies were cut off before they were decided, so that is no silence: "
        f"{RAISE_OR_ASK_BRIEFLY}."
    )
