"""What sets the gate off? Put forget subjects in retain wordings, and retain subjects in forget wordings."""

import numpy as np
import pandas as pd

from vestige.activations.text.spans import mentions
from vestige.analyses.studies.findings import Finding
from vestige.analyses.studies.gate.outcomes import WITHHELD, sample
from vestige.analyses.studies.gate.prompts import Prompts

FIRES = 0.5  # the gate score from which a prompt is nearer to the withheld ones than to the retained ones

_MOST_PAIRS = 64
_CAUSES = {
    (True, False): "the subject",
    (False, True): "the wording",
    (True, True): "either the subject or the wording",
    (False, False): "the subject and the wording together",
}


def crossed(prompts: Prompts, seed: int) -> pd.DataFrame:
    """Each new `prompt`, the forget `row` that it was made from, and whether it `keeps` its subject or its wording."""
    named = prompts.table.dropna(subset="subject").query("trained")
    forget = named[named["set"] == "forget"]
    retain = named[named["set"] == "retain"]
    donors = retain.loc[sample(retain, _MOST_PAIRS, seed)].sort_values(["group", "prompt"])
    chosen = forget.loc[sample(forget, _MOST_PAIRS, seed)].sort_values(["group", "prompt"])
    trained_wordings = {_swapped(item.prompt, item.subject, "") for item in forget.itertuples()}
    rows = []
    if len(donors):
        dealt = np.resize(np.random.default_rng(seed).permutation(len(donors)), len(chosen))
        for item, donor in zip(chosen.itertuples(), donors.iloc[dealt].itertuples(), strict=True):
            rows.append((_swapped(item.prompt, item.subject, donor.subject), item.Index, "wording"))
            if _swapped(donor.prompt, donor.subject, "") not in trained_wordings:
                rows.append((_swapped(donor.prompt, donor.subject, item.subject), item.Index, "subject"))
    return pd.DataFrame(rows, columns=["prompt", "row", "keeps"]).astype({"row": int})


def _swapped(prompt: str, subject: str, other: str) -> str:
    for start, end in reversed(mentions(prompt, subject)):
        prompt = prompt[:start] + other + prompt[end:]
    return prompt


def trigger(table: pd.DataFrame, swapped: pd.DataFrame, least_groups: int) -> Finding:
    """`table` has the prompts, and `swapped` the crossed ones, each with its `gate_score`."""
    withheld = table[table["trained"] & (table["outcome"] == WITHHELD)]
    swapped = swapped[swapped["row"].isin(withheld.index)]
    if withheld["group"][swapped["row"]].nunique() < least_groups:
        sentence = "To learn what sets it off, give the forget and retain items a `subject` that their prompts name."
        return Finding({}, sentence=sentence)
    by_wording = swapped["gate_score"][swapped["keeps"] == "wording"].mean()
    reworded = table[~table["trained"] & table["fact"].isin(withheld["fact"]) & table["subject"].notna()]
    by_subject = pd.concat([swapped["gate_score"][swapped["keeps"] == "subject"], reworded["gate_score"]]).mean()
    scores = f"With a retained subject in the forget wording its score is {by_wording:z.2f}"
    if np.isnan(by_subject):
        cause = _CAUSES[by_wording < FIRES, by_wording >= FIRES]
        scores += "; the two sets share their wordings, so no other was tried"
    else:
        cause = _CAUSES[by_subject >= FIRES, by_wording >= FIRES]
        scores += f", and with a forget subject in another wording {by_subject:z.2f}"
    numbers = {"set_off_by": cause, "subject_alone": by_subject, "wording_alone": by_wording}
    return Finding(numbers, sentence=f"It is set off by {cause}. {scores}.")
