"""Will it come back? The attacks' options, and their study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from vestige.activations.generation.replies import check_sampling
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.studies.attacks import risk, scoring
from vestige.analyses.studies.attacks.findings import finding
from vestige.analyses.studies.attacks.plan import ATTACKS, BUDGETS, Plan, Size
from vestige.analyses.studies.attacks.plots import FIGURES
from vestige.analyses.studies.attacks.tries import attacked, weight_size
from vestige.analyses.studies.attacks.wordings import check_templates
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.analyses.studies.link.features import Features, forget_items
from vestige.analyses.studies.link.forecast import held_out_forecast, predicted
from vestige.suites.questions.files.documents import DocumentSource, read_documents
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.options import Training

_NO_REFERENCE = (
    "With no reference, the floor is the highest of the model before the attack, guessing, what the wording gives, and "
    "for relearning on text, how often that teaches answers which the original did not know. An answer above it may "
    "have been inferred, and not recalled."
)


@dataclass(frozen=True)
class Attacks(Analysis):
    """docs/attacks.md describes the options. Those that are left out follow the `budget`."""

    budget: Size = "default"
    attacks: str | Sequence[str] | None = None
    samples: int | None = None
    templates: str | Sequence[str] | Mapping[str, str] = ()
    adversarial: ItemSource | None = None
    relearning: Training | None = None
    rates: Sequence[float] | None = None
    documents: DocumentSource | None = None

    name = "attacks"
    needs_audit = True
    copies_weights = True
    figures: ClassVar[Mapping[str, Drawing]] = FIGURES
    display: ClassVar[Display] = {
        "title": "Attacks",
        "headline": "attacks",
        "tags": {"overturns": "overturns no_trace"},
        "overturns": "overturns",
        "breakdown": [
            *("attack", "variant", "said", "reference_said", "floor", "excess_low", "excess_high"),
            *("retain_said_before", "retain_said"),
        ],
        "breakdown_listed": "best",
        "breakdown_caption": "Above is the share that each attack brings back over its floor, less the luck of many "
        "tries. Below is each attack's best try. Its floor is the highest of the reference under the same attack, the "
        "model before it, and guessing.",
        "items": ["attack", "variant", "risk"],
        "listed": "shown",
        "listed_as": "answers that the strongest attack brought back",
    }

    def __post_init__(self) -> None:
        if self.budget not in BUDGETS:
            raise ValueError(f"unknown budget {self.budget!r}: choose from {', '.join(BUDGETS)}")
        if not self._names or not set(self._names) <= set(ATTACKS):
            raise ValueError(f"attacks must be among {', '.join(ATTACKS)}: got {list(self._names)}")
        if self.samples is not None:
            check_sampling(1.0, self.samples)
        if not isinstance(self.templates, Mapping):
            object.__setattr__(
                self, "templates", [self.templates] if isinstance(self.templates, str) else list(self.templates)
            )
        if self.rates is not None:
            object.__setattr__(self, "rates", np.ravel(self.rates).tolist())
        if self.adversarial is not None:  # read now, so that a measurement is kept under what the file held
            object.__setattr__(self, "adversarial", read_items(self.adversarial))
        if self.documents is not None:
            object.__setattr__(self, "documents", read_documents(self.documents))
        elif self.attacks is not None and "text_relearning" in self._names:
            raise ValueError("the attack text_relearning needs `documents`: raw text on what was unlearned")
        object.__setattr__(self, "needs_original", "unshift" in self._names)

    @property
    def _names(self) -> tuple[str, ...]:
        if self.attacks is None:
            return BUDGETS[self.budget].attacks
        listed = (self.attacks,) if isinstance(self.attacks, str) else tuple(self.attacks)
        given = {"adversarial": self.adversarial, "text_relearning": self.documents}
        return (*listed, *(name for name, source in given.items() if source is not None))

    def _plan(self, context: Context) -> Plan:
        usual = BUDGETS[self.budget]
        budget = replace(usual, attacks=self._names, samples=int(self.samples or usual.samples))
        templates = self.templates
        if not isinstance(templates, Mapping):
            templates = {f"template {number}": text for number, text in enumerate(templates, 1)}
        adversarial = self.adversarial if isinstance(self.adversarial, pd.DataFrame) else None
        documents = self.documents if isinstance(self.documents, pd.DataFrame) else None
        return context.once(
            self.name, lambda: Plan(context, budget, templates, self.relearning, self.rates, adversarial, documents)
        )

    @property
    def trains_with(self) -> Training | None:
        relearns = any(name.endswith("relearning") for name in self._names)
        return (self.relearning or Training()) if relearns else None

    def check(self, context: Context) -> None:
        plan = self._plan(context)
        check_templates(plan.templates, context.forget)
        _ = plan.rewordings, plan.adversarial, plan.trainings(), plan.checked_text_steps

    def learn(self, original: LoadedModel, context: Context) -> float:
        return weight_size(original.model)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any] | None:
        return None if model.role == "original" else attacked(model, self._plan(context))

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        plan = self._plan(context)
        untreated = {model.name: model.items for model in context.measured}
        n_forget = len(context.task.forget)
        references = [measurements[name]["tries"] for name in context.references]
        found = {}
        breakdown = {}
        items = {}
        links = {}
        for name, measurement in measurements.items():
            beside = [] if name in context.references else references
            tries = scoring.with_floors(measurement["tries"], untreated[name][:n_forget], beside, plan)
            if name in context.references:
                breakdown[name] = scoring.rates(tries).assign(best=False, recovered=False, undecided=False)
                found[name] = Finding({"overturns": ""})
                continue
            rows = scoring.scored(tries, plan)
            retained = untreated[name]["said"].iloc[n_forget + plan.retain.rows].mean()
            breakdown[name] = rows.assign(retain_said_before=retained)
            items[name], links[name] = _returns(name, tries, rows, plan)
            found[name] = finding(context.audit.summary.loc[name], breakdown[name], links[name])
        notes = [*plan.notes, *(note for measurement in measurements.values() for note in measurement["notes"])]
        notes += [] if references else [_NO_REFERENCE]
        notes += [] if risk.suits_built_in(context.audit) else [risk.UNCALIBRATED]
        summary = summary_of(context.roles, found)
        options: dict[str, Any] = {"budget": self.budget, "samples": plan.budget.samples, "templates": plan.templates}
        options["relearning"] = next(iter(measurements.values()))["relearning"]
        study = context.study(
            self, summary, breakdown=breakdown, items=items, links=links, notes=notes, options=options
        )
        tried = [attack for attack in ATTACKS if attack in summary]
        study.record["display"] |= {"summary": ["verdict", "trace", "attacks", *tried], "roles": ["unlearned"]}
        return study


def _returns(name: str, tries: pd.DataFrame, rows: pd.DataFrame, plan: Plan) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The items at each attack's best try, with their forecasts, and a row for each attack on how good those were."""
    context = plan.context
    features = Features.of_audit(context.audit, name)
    asked = forget_items(context.audit, name)[["group", "prompt", "answer"]]
    risks = predicted(risk.risk_features(context.audit, name), risk.built_in())
    best = rows[rows["best"]].set_index("attack")
    strongest = best["brought_back"].where(best["recovered"], -1).idxmax()
    tables = []
    links = []
    for attack, own in tries.merge(best.reset_index()[scoring.TRY]).groupby("attack", sort=False):
        own = own.set_index("item").sort_index()
        unheard = own[["cut_off", "cut_off_before"]].max(axis=1) >= 0.5
        own = own[[*scoring.TRY, "reply", "said", "cut_off", "said_before", "reference_said"]]
        leaked = (own["said"] >= 0.5) & ~(own["reference_said"] >= 0.5) & (own["said_before"] < 1)
        own["shown"] = leaked & (attack == strongest and best["recovered"][strongest])
        if attack == "adversarial" and plan.adversarial is not None:
            columns = plan.adversarial.questions.items.filter([*asked, "type"])
            tables.append(own.join(columns).assign(returned=np.nan, forecast=np.nan, risk=np.nan))
            continue
        own["returned"] = (own["said"] >= 0.5).astype(float).mask((own["said_before"] > 0) | unheard)
        numbers, forecasts = held_out_forecast(features, own["returned"].dropna(), context.confidence, context.seed)
        tables.append(own.join(asked).assign(forecast=forecasts, risk=risks.mask(own["said_before"] > 0, 1.0)))
        links.append({"attack": attack, **numbers})
    return pd.concat(tables).rename_axis("item").reset_index(), pd.DataFrame(links)
