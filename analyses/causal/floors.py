"""The floors that a study can name, and what the wording gives where there is no reference."""

from vestige.analyses.audit.wording import Wording
from vestige.analyses.run.context import Context

REFERENCE = "the reference"
GUESSING = "guessing"
WORDING = "the wording alone"
ANOTHER_QUESTION = "another question"
RANDOM_DIRECTIONS = "random directions"
# By the audit's own `floor_from`.
OF_THE_TRACE = {"reference": REFERENCE, "wording": WORDING, "other_questions": ANOTHER_QUESTION, "twin": "its twin"}


def best_wording(context: Context) -> Wording | None:
    """The audit's strongest reader of the wording. There is none where a reference takes its place."""
    if context.references:
        return None
    return context.once(best_wording, lambda: context.first_stage.baseline(context.measured).wording)
