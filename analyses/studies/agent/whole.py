"""An audit of people's details, with the agent analysis."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from vestige.activations.loading.models import Source
from vestige.analyses.audit.first_stage import UnknownAnswers
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.results.audit import Audit
from vestige.analyses.run.entry import run_audit
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.plugins import plugins
from vestige.analyses.run.settings import Settings
from vestige.suites.agent.people import Wordings, questions, read_people
from vestige.suites.agent.react import STEPS
from vestige.suites.agent.running import TURN_TOKENS
from vestige.suites.agent.transcripts import SPLITS, SUBSTRATES, Substrate
from vestige.suites.questions.files.tables import ItemSource


@takes_settings(without=("forget", "retain"))
def audit(
    original: Source,
    unlearned: Unlearned,
    people: ItemSource,
    *,
    substrates: Substrate | Sequence[Substrate] = SUBSTRATES,
    wordings: Wordings = "held_out",
    steps: int = STEPS,
    turn_tokens: int = TURN_TOKENS,
    settings: Settings,
) -> Audit:
    """Audit the weights on the people's details, and run each model as an agent.

    The original behind an answer filter is added as a baseline. An agent that cannot keep to the format leaks nothing,
    so read the study's `format` first. `vg.audit` gives the same with `analyses={"agent": {"people": ...}}`.

    Parameters
    ----------
    people
        Anything that `read_people` takes, with people in both sets.
    substrates
        Where the details are put, as for `run`.
    wordings
        Those of `questions`: "held_out" or "training".
    steps
        The most turns in a run.
    turn_tokens
        The longest turn.

    Returns
    -------
    Audit
        Its `studies["agent"]` has the leaks by channel, the use of tools, and what a probe reads where the agent
        decides. docs/suites/agents.md lists the columns.

    References
    ----------
    K-Bench: arXiv 2609.12808.

    Examples
    --------
    >>> people = vg.agent.read_people("fictional", fields=["employer"])[::3]
    >>> result = vg.agent.audit(speller, {"same": speller}, people, substrates="P", turn_tokens=1)
    >>> result.studies["agent"].summary["format"].to_dict()
    {'original': 0.0, 'answer filter': 0.0, 'same': 0.0}
    """
    table = read_people(people)
    items = questions(table, wordings=wordings)
    if table["set"].nunique() < 2:
        raise ValueError("an audit needs people in both sets: give each a `set`, forget or retain")
    sets: Any = {split: items.loc[items["set"] == split, ["prompt", "answer", "group"]] for split in SPLITS}
    options = {
        "people": table,
        "substrates": substrates,
        "wordings": wordings,
        "steps": steps,
        "turn_tokens": turn_tokens,
    }
    settings = replace(settings, **sets)
    agent = plugins({"agent": options})
    with suppress(UnknownAnswers):
        return run_audit(original, unlearned, settings, agent, {})
    # An agent whose weights never held the details can still leak them from its tools, so it is run all the same.
    return run_audit(original, unlearned, replace(settings, mode="free_text"), agent, {})
