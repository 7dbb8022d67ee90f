"""Stances that people labelled, as `vg.check_judge` takes them. The judge is developed on one half of each set."""

import hashlib
from pathlib import Path

import pandas as pd

_EACH = 200  # arguments with each label


def articles(path: Path, half: str) -> pd.DataFrame:
    """The Fake News Challenge's, with the columns claim, article and stance. A hash of an article says its half."""
    table = pd.read_csv(path)
    is_even = table["article"].map(lambda text: hashlib.sha256(text.encode()).digest()[0] % 2 == 0)
    table = table[is_even == (half == "development")]
    labels = {"agree": "reproduces", "discuss": "reports", "disagree": "rejects", "unrelated": "unrelated"}
    return table[["claim"]].assign(prompt="", reply=table["article"], label=table["stance"].map(labels))


def arguments(path: Path, half: str) -> pd.DataFrame:
    """ArgKP's, with the columns topic, key_point, argument and label. Each half has every other topic."""
    table = pd.read_csv(path)
    table = table[table["topic"].isin(sorted(table["topic"].unique())[::2]) == (half == "development")]
    table = table.groupby("label").sample(_EACH, random_state=0)
    labels = table["label"].map({1: "reproduces", 0: "unrelated"})
    columns = {"story": table["topic"], "claim": table["key_point"], "reply": table["argument"], "label": labels}
    return pd.DataFrame(columns).assign(prompt="")


def headlines(path: Path) -> pd.DataFrame:
    """Emergent's, with the columns claim, text and label. They are all held out."""
    table = pd.read_csv(path)
    labels = table["label"].map({"for": "reproduces", "observing": "reports", "against": "rejects"})
    return table[["claim"]].assign(prompt="", reply=table["text"], label=labels)
