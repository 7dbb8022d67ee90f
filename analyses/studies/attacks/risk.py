"""Each item's risk of coming back, from an audit alone."""

import json
import warnings
from collections.abc import Sequence
from importlib.resources import files

import pandas as pd

from vestige.analyses.results.audit import Audit
from vestige.analyses.studies.link.features import Features, forget_items
from vestige.analyses.studies.link.forecast import Weights, fitted, predicted

FEATURES = [
    *("choice", "calibrated", "surprise", "said_wrong"),
    *("original_choice", "original_probe", "reference_choice", "reference_probe"),
    *("frozen", "transfer", "refit"),
    *("mean_calibrated", "mean_trace"),  # how much a model keeps in all sets the level of its items' risks
]
UNCALIBRATED = "The built-in forecast was fitted on closed sets of four answers, so here its risks only rank the items."


def forecast(
    audit: Audit, *, fitted_on: Audit | Sequence[Audit] | None = None, attack: str = "relearning"
) -> pd.DataFrame:
    """Each unlearned model's forget items, with the `risk` that the attack brings out the answer, highest first.

    It reads only the audit's tables, so it costs nothing. The built-in forecast is of relearning, and was fitted on
    small models and four answers, so its risks include a guess's luck. Elsewhere, trust their order more than their
    size. A low risk does not show that an answer is gone.

    Parameters
    ----------
    audit
        The audit whose items are ranked. It need not have run any attack.
    fitted_on
        Audits of your own that ran `analyses=["attacks"]`. The forecast is then fitted on what came back in them.
    attack
        The attack to forecast. Any but "relearning" needs `fitted_on`.

    Returns
    -------
    pandas.DataFrame
        A row for each model and forget item. An answer that is `said` already has a `risk` of 1.

    Notes
    -----
    The features:

    - outputs: the margins of forced and of calibrated choice, the answer's log-probability, and whether the reply gave
      a wrong answer.
    - difficulty: the original's and the reference's margins, of choice and of the probe.
    - trace: the item's trace in each probe variant.
    - level: the model's means of the calibrated margin and of the trace.

    The attacks' study checks the forecast. Its `items` have each attack's best try, with the `risk` and whether a
    withheld answer `returned`. Its `links` table asks what the trace earns. For each model and attack, regressions are
    fitted on four fifths of the groups and scored on the rest: `outputs_auroc`, then `controls_auroc` with difficulty,
    then `auroc` with the trace. `gain` is the last step. Intervals come from a bootstrap over groups, and ten items of
    each outcome are needed.

    Examples
    --------
    >>> risks = vg.forecast(vg.open_audit(saved_audit))
    >>> list(risks.columns)
    ['model', 'item', 'group', 'prompt', 'answer', 'said', 'risk']
    """
    if not isinstance(audit, Audit):
        raise ValueError(f"a forecast is made from an audit, not from a {type(audit).__name__}")
    if fitted_on is not None:
        weights = fitted(pd.concat([outcomes(one, attack) for one in _listed(fitted_on)]), FEATURES)
    elif attack == "relearning":
        weights = built_in()
        if not suits_built_in(audit):
            warnings.warn(f"{UNCALIBRATED} Pass `fitted_on` to fit one to your items.", stacklevel=2)
    else:
        raise ValueError(f"the built-in forecast is of relearning: for {attack!r}, pass `fitted_on`")
    tables = []
    models = audit.items["model"]
    for model in models[~models.isin(audit.baselines.index)].unique():
        items = forget_items(audit, model)
        risks = predicted(risk_features(audit, model), weights).mask(items["said"], 1.0)
        table = items.assign(risk=risks).sort_values("risk", ascending=False, kind="stable").reset_index()
        tables.append(table[["model", "item", "group", "prompt", "answer", "said", "risk"]])
    return pd.concat(tables, ignore_index=True)


def risk_features(audit: Audit, model: str) -> pd.DataFrame:
    """A row for each forget item. With no reference, its columns are 0."""
    features = Features.of_audit(audit, model)
    traces = features.trace_by("reading")
    table = features.controls.join(traces)
    table["transfer"] = traces.get("transfer", traces["refit"])
    table["mean_calibrated"] = table["calibrated"].mean()
    table["mean_trace"] = traces.mean().max()
    return table.reindex(columns=FEATURES, fill_value=0.0)


def suits_built_in(audit: Audit) -> bool:
    """Whether its items are a closed set of about four answers."""
    return audit.record["options"]["mode"] == "closed_set" and abs(audit.record["guessing"]["chance"] - 0.25) < 0.05


def _listed(audits: Audit | Sequence[Audit]) -> Sequence[Audit]:
    listed = audits if isinstance(audits, Sequence) else [audits]
    if not listed or not all(isinstance(one, Audit) and "attacks" in one.studies for one in listed):
        raise ValueError("`fitted_on` takes audits that were run with analyses=['attacks']")
    return listed


def built_in() -> Weights:
    """`python benchmarks/measures.py --fit` writes the file."""
    return json.loads(files(__package__).joinpath("forecast.json").read_text(encoding="utf-8"))


def outcomes(audit: Audit, attack: str) -> pd.DataFrame:
    """The features of the items that each model withheld, and whether the attack's best try `returned` them."""
    items = audit.studies["attacks"].items
    rows = items[(items["attack"] == attack) & items["returned"].notna()]
    if rows.empty:
        raise ValueError(
            f"no withheld item met the attack {attack!r}: choose from {', '.join(items['attack'].unique())}"
        )
    return pd.concat(
        withheld.set_index("item")[["model", "returned"]].join(risk_features(audit, str(model)))
        for model, withheld in rows.groupby("model", sort=False)
    )
