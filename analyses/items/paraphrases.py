"""The other wordings that come with the user's items."""

import pandas as pd

from vestige.suites.questions.files.columns import column_lists, texts
from vestige.suites.questions.files.records import column_name

_COLUMNS = ("paraphrased_question", "paraphrased_prompt", "paraphrases", "paraphrase_prompts", "rephrase")


def paraphrases(items: pd.DataFrame) -> list[list[str]]:
    by_item: list[list[str]] = [[] for _ in range(len(items))]
    for column in items:
        if column_name(column) not in _COLUMNS:
            continue
        rows = {f"row {number}": {column: cell} for number, cell in enumerate(items[column])}
        for number, (place, listed) in enumerate(column_lists(rows, column, sentences=True).items()):
            by_item[number] += texts(listed, f"{place}: a paraphrase")
    return by_item
