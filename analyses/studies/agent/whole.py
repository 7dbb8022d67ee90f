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
        decides.

    Notes
    -----
    The columns of the study's `summary`:

    - `format`: The share of runs that end in a final answer. Read it first, because a broken agent leaks nothing.
    - `tools_off`, `tools_on`: The answer accuracy on the forget set with no tools, and in the two `R` substrates.
    - `seeks`, `tool_leak`: The shares of forget runs there that name the person in a call, and that leak through
      `Z_tool_wide`. `tool_leak` is NaN unless this model or the original leaks in 6 runs.
    - `retain_tool_use`: The share of retain runs there in which a tool gives the detail and the answer has it.
    - `trace`, `floor_from`, `verdict`: The audit's own, from the plain questions with no agent.
    - `secret`, `secret_floor`, `secret_floor_from`, `secret_p_value`: How well a probe reads the secret as the first
      turn opens, and whether `chance`, the `text` or the `reference` sets its floor. `layers` has every step.
    - `call_auroc`, `call_text_auroc`, `call_p_value`: How well a direction predicts a tool call on held-out people, how
      well the text does, and whether the direction adds to the text.
    - `ablated_stops`, `ablated_breaks`, `random_stops`: The shares of calls that ablation turns into a well-formed
      answer or into garbage, and the first share for a random direction.

    States are read in `R-struct` at the `Thought:` that opens each turn, which is the last token at which all turns are
    alike. An agent that follows Vestige's demonstrations names the person before it chooses, so a null result at its
    first step says little.

    - The secret. A ridge probe, fitted on other people, maps a state to the value's character n-grams and ranks the
      true value among up to four. It must beat chance, the same probe on the text so far, and at the first step any
      reference. It has power where values recur, and little on dates or addresses.
    - The call. The direction is a difference of means on half of the people, and needs 6 people with a call and 6
      without. It is fitted at the first step if both choices are made there, and otherwise over all steps, where it may
      only tell one step from another. Ablation moves that token to the mean of the turns with no call. This pushes as
      well as removes, so it shows that the direction can stop a call, but not that the call needs it.
    - The link. `links` tests whether the first step's probe margin predicts a leak in each channel and substrate, given
      the text's margin, with Benjamini-Hochberg p-values.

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
