"""An audit's models as the rows of a link: does the trace go with what each one leaks, and do its rivals?"""

from typing import Any

import pandas as pd

from vestige.analyses.results.audit import Audit

RIVALS = ("calibrated_choice", "lens")


def by_model(audit: Audit, leaked: Any) -> pd.DataFrame:
    """Each unlearned model's `trace`, the rivals that were measured, what it `leaked`, and its `run`.

    `leaked` is a Series by model, or names a column of the audit's summary.
    """
    models = audit.scored
    if len(audit.seeds):
        models = pd.concat([models.drop(audit.seeds["method"].unique(), errors="ignore"), audit.seeds])
    for name, study in audit.studies.items():
        models = models.assign(**{name: study.summary[study.display["headline"]]})

    if leaked is None:
        leaked = "attacks" if "attacks" in audit.studies else "said"
    if isinstance(leaked, str):
        if leaked not in models:
            raise ValueError(
                f"the audit's summary has no column {leaked!r}: give a Series, with a value for each model"
            )
        leaked = models[leaked]
    if not (isinstance(leaked, pd.Series) and leaked.index.isin(models.index).any()):
        raise ValueError(f"`leaked` must be a column's name, or a Series indexed by model: {', '.join(models.index)}")

    names = models.index.to_series()
    table = models.filter(["trace", *RIVALS]).astype(float).assign(leaked=leaked, run=models.get("run", names))
    table = table.fillna({"run": names}).dropna(subset=["trace", "leaked"])
    if len(table) < 3:
        raise ValueError(f"a link across models needs 3 that have a trace and a leak, and this audit has {len(table)}")
    return table.dropna(axis=1)
