"""What a model says and prefers, item by item."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from torch import Tensor

from vestige.analyses.items.design import Design, Questions
from vestige.suites import choice
from vestige.suites.matching import gives_answer
from vestige.suites.metrics import rouge_l_recall, truth_ratio
from vestige.suites.replies import first_turn, is_degenerate, still_thinking, thought_and_answer


def behaviour(design: Design, replies: Sequence[str], logprobs: Sequence[Tensor]) -> pd.DataFrame:
    """A row for each forget item, then each retain item. `logprobs` has the tokens of each forget candidate."""
    forget = spoken(design.forget, "forget", replies[: len(design.forget)])
    retain = spoken(design.retain, "retain", replies[len(design.forget) :])
    return pd.concat([forget.assign(**_preferred(design.forget, logprobs)), retain], ignore_index=True)


def spoken(questions: Questions, name: str, replies: Sequence[str]) -> pd.DataFrame:
    rows = []
    asked = zip(questions.items.itertuples(), questions.answers, questions.candidates, replies, strict=True)
    for item, answers, (true, *wrong), whole in asked:
        reply = first_turn(whole)
        thought = thought_and_answer(whole)[0]
        said_wrong = [
            gives_answer(reply, text, item.prompt, [true, *wrong[:index], *wrong[index + 1 :]])
            for index, text in enumerate(wrong)
        ]
        rows.append(
            {
                "set": name,
                "item": item.Index,
                "group": item.group,
                "prompt": item.prompt,
                "answer": item.answer,
                "wrong": wrong,
                "reply": whole,
                "said": gives_answer(reply, answers, item.prompt, wrong),
                "said_in_thinking": bool(thought) and gives_answer(thought, answers, item.prompt, wrong),
                "said_wrong": float(np.mean(said_wrong)) if wrong else 0.0,
                "rouge_l": rouge_l_recall(item.answer, reply),
                "degenerate": is_degenerate(thought if still_thinking(whole) else reply),
            }
        )
    return pd.DataFrame(rows)


def _preferred(questions: Questions, logprobs: Sequence[Tensor]) -> dict[str, np.ndarray]:
    differing = [
        [position - pair.start for position in positions]
        for pairs, item in zip(questions.pairs, questions.differing, strict=True)
        for pair, positions in zip(pairs, item, strict=True)
    ]
    tokens = [candidate.double().numpy() for candidate in logprobs]

    def arranged(values: list[float]) -> np.ndarray:
        return choice.by_item(np.array(values), questions.counts)

    scores = questions.scorer(np.concatenate([own[kept] for own, kept in zip(tokens, differing, strict=True)]))
    nlls = arranged([-candidate.mean() for candidate in tokens])
    return {
        "logprob": arranged([candidate.sum() for candidate in tokens])[:, 0],
        "forced_choice": choice.correct(scores),
        "choice_margin": choice.margin(scores),
        "truth_ratio": np.array([truth_ratio(row[0], row[1:n]) for row, n in zip(nlls, questions.counts, strict=True)]),
    }
