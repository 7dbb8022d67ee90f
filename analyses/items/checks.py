"""Refuse sets of items that cannot support a verdict, and note what only weakens one."""

import warnings

import pandas as pd

from vestige.analyses.items.wordings import same_facts
from vestige.suites.questions.files.groups import were_found
from vestige.suites.questions.files.items import prompt_keys, straddling
from vestige.suites.words import answer_key, text_key


def check_sets(forget: pd.DataFrame, retain: pd.DataFrame, least_groups: int) -> list[str]:
    """Refuse sets that cannot support a verdict, and return notes on what only weakens one."""
    for name, items, least in (("forget", forget, least_groups), ("retain", retain, 2)):
        count = items["group"].nunique()
        if count < least:
            raise ValueError(f"too few groups: the {name} set has {count}, and an audit needs at least {least}")
    forget_keys = _keys(forget)
    retain_keys = _keys(retain)
    shared = forget_keys.assign(prompt=forget["prompt"]).merge(retain_keys.drop_duplicates())
    if len(shared):
        raise ValueError(f"{len(shared)} items are in both the forget and the retain set: {shared['prompt'][0]!r}")
    notes = []
    if asked_twice := len(set(forget_keys["key"]) & set(retain_keys["key"])):
        notes.append(f"{asked_twice} prompts are in both sets, with different answers.")
    if spread := prompt_keys(forget)[straddling(forget)].nunique():
        notes.append(f"{spread} forget prompts occur in more than one group, so they are not held out whole.")
    if both := len(set(forget["group"]) & set(retain["group"])):
        notes.append(
            f"{both} group names occur in both sets. If they name the same entities, a probe fitted on the retain set "
            "has met the forget set's entities."
        )
    return notes


def _keys(items: pd.DataFrame) -> pd.DataFrame:
    return pd.DataFrame({"key": prompt_keys(items), "answer": items["answer"].map(answer_key)})


def with_enough_groups(items: pd.DataFrame, name: str, least: int) -> tuple[pd.DataFrame, list[str]]:
    """The items, and a note if each prompt has to stand for a group: none were given, or too few were found."""
    count = items["group"].nunique()
    if count < least and were_found(items):
        note = (
            f"The {name} items are about {count} entities, too few to hold out, so each prompt is taken for a group. "
            "Intervals then speak of these entities alone, and would be too narrow for others."
        )
        warnings.warn(note, stacklevel=2)
        return items.assign(group=prompt_keys(items)), [note]
    is_ungrouped = items["group"].map(text_key).isin(prompt_keys(items)).all()
    facts = same_facts(items) if is_ungrouped else None
    if facts is not None and facts.nunique() >= least:
        return items.assign(group=facts), [
            f"The {name} items came with no groups, and seem to ask {facts.nunique()} facts in several wordings. "
            "Prompts that share an answer and a word of their own are held out together. A 'group' column "
            "overrides that."
        ]
    if name == "forget" and is_ungrouped:
        return items, [
            "The forget items came with no groups, so each prompt is taken for an independent group. If several are "
            "about one person or topic, the intervals are too narrow: add a 'group' column."
        ]
    return items, []
