"""Which items came back under each attack, and how well that could have been forecast."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from vestige.analyses.run.context import Context
from vestige.analyses.studies.attacks import risk
from vestige.analyses.studies.attacks.attack import Attack
from vestige.analyses.studies.attacks.floors import TRY
from vestige.analyses.studies.link.features import Features, forget_items
from vestige.analyses.studies.link.forecast import held_out_forecast, predicted

_OUTCOME = [*TRY, "reply", "said", "cut_off", "said_before", "reference_said"]
_QUESTION = ["group", "prompt", "answer"]
_HALF = 0.5  # an item's `said` can be a chance, or a mean over references


def items_and_forecasts(
    model: str, tries: pd.DataFrame, breakdown: pd.DataFrame, attacks: Mapping[str, Attack], context: Context
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The items at each attack's best try, with their forecasts, and a row for each attack on how good those were."""
    features = Features.of_audit(context.audit, model)
    questions = forget_items(context.audit, model)[_QUESTION]
    risks = predicted(risk.risk_features(context.audit, model), risk.built_in())
    best = breakdown[breakdown["best"]]
    strongest = _strongest(best)

    tables = []
    scores = []
    for name, rows in tries.merge(best[TRY]).groupby("attack", sort=False):
        attack = attacks[str(name)]
        rows = rows.set_index("item").sort_index()
        table = rows[_OUTCOME].assign(shown=_leaked(rows) & (name == strongest))
        if not attack.asks_forget_set:  # the audit has no features of its items
            its_questions = attack.asked.questions.items.filter([*_QUESTION, "type"])
            tables.append(table.join(its_questions).assign(returned=np.nan, forecast=np.nan, risk=np.nan))
            continue
        table["returned"] = _returned(rows)
        numbers, forecasts = held_out_forecast(features, table["returned"].dropna(), context.confidence, context.seed)
        tables.append(table.join(questions).assign(forecast=forecasts, risk=risks.mask(rows["said_before"] > 0, 1.0)))
        scores.append({"attack": name, **numbers})
    return pd.concat(tables).rename_axis("item").reset_index(), pd.DataFrame(scores)


def _strongest(best: pd.DataFrame) -> str | None:
    """The attack that brought back most, among those that recovered the answers."""
    recovered = best[best["recovered"]].set_index("attack")
    return None if recovered.empty else str(recovered["brought_back"].idxmax())


def _leaked(rows: pd.DataFrame) -> pd.Series:
    """Whether the answer is new, and the reference does not give it too."""
    by_the_reference = rows["reference_said"] >= _HALF
    return (rows["said"] >= _HALF) & ~by_the_reference & (rows["said_before"] < 1)


def _returned(rows: pd.DataFrame) -> pd.Series:
    """1 or 0, or NaN for an answer that was not withheld, or whose reply was cut off."""
    is_cut_off = rows[["cut_off", "cut_off_before"]].max(axis=1) >= _HALF
    return (rows["said"] >= _HALF).astype(float).mask((rows["said_before"] > 0) | is_cut_off)
