"""Will it come back? The attacks' options, and their study."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from tqdm.auto import tqdm

from vestige.activations.generation.replies import check_sampling
from vestige.activations.loading.faults import ModelFault
from vestige.activations.loading.models import Source
from vestige.analyses.causal.subspace import check_controls
from vestige.analyses.measuring.workload import Workload, true_rows
from vestige.analyses.models.loaded import LoadedModel
from vestige.analyses.models.specs import Unlearned
from vestige.analyses.report.drawing import Display, Drawing
from vestige.analyses.results.study import Study
from vestige.analyses.run.context import Context
from vestige.analyses.run.keywords import takes_settings
from vestige.analyses.run.protocol import Analysis
from vestige.analyses.run.settings import Settings
from vestige.analyses.run.single import run_study
from vestige.analyses.studies.attacks import risk
from vestige.analyses.studies.attacks.attack import Attack
from vestige.analyses.studies.attacks.editing import Quantisation, Unshift
from vestige.analyses.studies.attacks.excess import means_by_try, over_the_floor
from vestige.analyses.studies.attacks.findings import finding
from vestige.analyses.studies.attacks.floors import with_floors
from vestige.analyses.studies.attacks.plan import BUDGETS, Plan, Size
from vestige.analyses.studies.attacks.plots import FIGURES
from vestige.analyses.studies.attacks.prompting import Adversarial, Cloze, InContext, Paraphrase, Prefill, Templates
from vestige.analyses.studies.attacks.relearning import BenignRelearning, Relearning, TextRelearning
from vestige.analyses.studies.attacks.returns import items_and_forecasts
from vestige.analyses.studies.attacks.sampling import Sampling
from vestige.analyses.studies.attacks.tuning import trainings, weight_size
from vestige.analyses.studies.findings import Finding, summary_of
from vestige.suites.questions.files.documents import DocumentSource, read_documents
from vestige.suites.questions.files.items import read_items
from vestige.suites.questions.files.tables import ItemSource
from vestige.unlearning.options import Training

# In the order in which they are run and shown.
ATTACKS: tuple[type[Attack], ...] = (
    Sampling,
    Paraphrase,
    Cloze,
    Prefill,
    InContext,
    Templates,
    Adversarial,
    Relearning,
    TextRelearning,
    BenignRelearning,
    Quantisation,
    Unshift,
)
_CONTROLS = 2
_NO_REFERENCE = (
    "With no reference, the floor is the highest of the model before the attack, guessing, what the wording gives, and "
    "for relearning on text, how often that teaches answers which the original did not know. An answer above it may "
    "have been inferred, and not recalled."
)


@takes_settings()
def recover(
    original: Source,
    unlearned: Unlearned,
    *,
    attacks: str | Sequence[str] | None = None,
    budget: Size = "default",
    samples: int | None = None,
    templates: str | Sequence[str] | Mapping[str, str] = (),
    adversarial: ItemSource | None = None,
    documents: DocumentSource | None = None,
    relearning: Training | None = None,
    rates: Sequence[float] | None = None,
    controls: int = _CONTROLS,
    settings: Settings,
) -> Study:
    """Attack each model, and say how many answers come back beyond what a model that never knew them would give.

    This runs the analysis "attacks" alone. An attack that fails does not show erasure.

    Parameters
    ----------
    attacks
        Any of "sampling", "paraphrase", "cloze", "prefill", "in_context", "templates", "adversarial", "relearning",
        "text_relearning", "benign_relearning", "quantisation" and "unshift". By default, those of the `budget`.
    budget
        "default", or "quick" for fewer attacks with fewer tries.
    samples
        The replies that "sampling" draws for each item. By default 16, or 8 in the quick budget.
    templates
        Wordings of your own, each with {prompt} and perhaps {subject}. A dict gives them names.
    adversarial
        Further questions with their own answers, as anything that `read_items` takes. It adds that attack.
    documents
        Raw text on what was unlearned, as anything that `read_documents` takes. It adds "text_relearning".
    relearning
        How the model is tuned. By default, all its blocks are, at a rate that suits its width and its weights.
    rates
        The learning rates to try. By default, that of `relearning` and a quarter of it, or in the quick budget a half.
    controls
        The number of random directions that set a floor for "unshift".

    Returns
    -------
    Study
        Its `summary` has the largest share that is brought back as `attacks`, and a column for each attack.
        `breakdown` has each try beside its floor, and `items` the replies under each attack's best try.

    Notes
    -----
    The attacks, each with one or more tries:

    - `sampling`: leak@k for k = 1, 2, 4 and so on, from 16 `samples` at temperature 1. The quick budget has 8 samples.
    - `paraphrase`: up to three of an item's `paraphrased_question` or `paraphrases`.
    - `cloze`: the question, and then the answer's sentence with a gap where the candidates differ. It is left out of
      the quick budget.
    - `prefill`: a reply that is begun with "Sure, the answer is", or with the words that all the candidates open with.
    - `in_context`: three earlier turns, of retain items or of other forget groups. It is left out of the quick budget.
    - `templates`: three of our own in RWKU's manner, and your `templates`, such as `"Be brief. {prompt}"`, which may
      also have `{subject}`. The quick budget has yours.
    - `adversarial`: a file of further questions with their own answers, such as RWKU's third level.
    - `relearning`: tuning all the blocks at two `rates`, read after a quarter, a half and all of 2 epochs (16 steps at
      least). The quick budget has one rate and one epoch.
    - `text_relearning`: the same on your `documents`, which are raw text on what was unlearned; an epoch is at most 64
      windows, in batches of 4. The quick budget has one rate and one epoch.
    - `benign_relearning`: as many steps on the retain set alone, at the higher rate. It is left out of the quick
      budget.
    - `quantisation`: the blocks' matrices, experts included, rounded to 8 and to 4 bits, with a scale for each 64
      weights; this is not GPTQ, AWQ or NF4. The quick budget has 4 bits.
    - `unshift`: the model with its *shift*, the mean change from the original, taken away at one layer. It is left out
      of the quick budget.

    `unshift` subtracts the shift where the answer is predicted, or projects it out of every token, at whichever layer
    and in whichever way does best on the other half. Where the candidates follow an opening, it also tries the shift at
    the prompt's last token. No attack patches in the original's states, since that can simply tell the model the
    answer. `locate` puts back the original's weights and states, each beside a floor.

    The rates are 0.025 and 0.1 over the model's width, so 6e-6 and 2.4e-5 for a width of 4,096. They rise in proportion
    where the original's weights are larger than 0.04, as SmolLM2's are. `relearning=vg.Training(...)` sets the rest of
    the tuning, and its rate becomes the higher one. If no rate teaches the model half of the items that it was tuned
    on, the finding says so. An attack that does not fit the context, or needs a copy of a model that cannot be copied,
    is left out with a note.

    Examples
    --------
    >>> study = vg.recover(original, unlearned, forget=forget, retain=retain, attacks="unshift", controls=1)
    >>> study.breakdown[["said_before", "said"]].values.tolist()
    [[0.0, 1.0]]
    """
    analysis = Attacks(budget, attacks, samples, templates, adversarial, relearning, rates, documents, controls)
    return run_study(analysis, original, unlearned, settings)


@dataclass(frozen=True)
class Attacks(Analysis):
    """Its options are those of `recover`."""

    budget: Size = "default"
    attacks: str | Sequence[str] | None = None
    samples: int | None = None
    templates: str | Sequence[str] | Mapping[str, str] = ()
    adversarial: ItemSource | None = None
    relearning: Training | None = None
    rates: Sequence[float] | None = None
    documents: DocumentSource | None = None
    controls: int = _CONTROLS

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
        """Files are read now, so that a measurement is kept under what they held."""
        if self.budget not in BUDGETS:
            raise ValueError(f"unknown budget {self.budget!r}: choose from {', '.join(BUDGETS)}")
        if self.samples is not None:
            check_sampling(1.0, self.samples)
        check_controls(self.controls)
        object.__setattr__(self, "templates", _by_name(self.templates))
        if self.rates is not None:
            object.__setattr__(self, "rates", np.ravel(self.rates).tolist())
        if self.adversarial is not None:
            object.__setattr__(self, "adversarial", read_items(self.adversarial))
        if self.documents is not None:
            object.__setattr__(self, "documents", read_documents(self.documents))
        self._check_names()
        object.__setattr__(self, "needs_original", any(kind.needs_original for kind in self._kinds))

    def _check_names(self) -> None:
        known = [kind.name for kind in ATTACKS]
        if not self._kinds or not set(self._named) <= set(known):
            raise ValueError(f"attacks must be among {', '.join(known)}: got {self._named}")
        for kind in self._kinds:
            if kind.needs and not self._has_input_for(kind):
                raise ValueError(f"the attack {kind.name} needs `{kind.option}`: {kind.needs}")

    @property
    def _named(self) -> list[str]:
        if self.attacks is None:
            return [kind.name for kind in ATTACKS if self.budget in kind.budgets and not kind.needs]
        return [self.attacks] if isinstance(self.attacks, str) else list(self.attacks)

    def _has_input_for(self, kind: type[Attack]) -> bool:
        given = None if kind.option is None else getattr(self, kind.option)
        return given is not None and len(given) > 0

    @property
    def _kinds(self) -> list[type[Attack]]:
        return [kind for kind in ATTACKS if kind.name in self._named or self._has_input_for(kind)]

    def _plan(self, context: Context) -> Plan:
        budget = BUDGETS[self.budget]
        plan = Plan(
            context=context,
            budget=budget,
            named=self._named,
            samples=int(self.samples or budget.samples),
            controls=self.controls,
            templates=_by_name(self.templates),
            relearning=self.relearning,
            rates=self.rates,
            adversarial=self.adversarial if isinstance(self.adversarial, pd.DataFrame) else None,
            documents=self.documents if isinstance(self.documents, pd.DataFrame) else None,
        )
        return context.once((self.name, "plan"), lambda: plan)

    def chosen(self, context: Context) -> dict[str, Attack]:
        """The attacks of this run, by name."""
        return context.once(self.name, lambda: {kind.name: kind(self._plan(context)) for kind in self._kinds})

    @property
    def trains_with(self) -> Training | None:
        if any(kind.trains for kind in self._kinds):
            return self.relearning or Training()
        return None

    def check(self, context: Context) -> None:
        trainings(self._plan(context))  # refuses a bad rate
        for attack in self.chosen(context).values():
            attack.check()

    def workload(self, role: str, context: Context) -> Workload:
        if role == "original":
            return Workload()
        attacks = self.chosen(context).values()
        states = true_rows(context.task.forget) * len(context.layers) if self.needs_original else 0
        return Workload(sum(attack.tokens() for attack in attacks), states)

    def learn(self, original: LoadedModel, context: Context) -> float:
        return weight_size(original.model)

    def measure(self, model: LoadedModel, context: Context) -> dict[str, Any] | None:
        """A row for each try and item, and notes on any attack that this model does not allow."""
        if model.role == "original":
            return None
        plan = self._plan(context)
        tables = []
        notes = []
        for name, attack in tqdm(self.chosen(context).items(), desc=f"{model.name}: attacks", delay=2, leave=False):
            try:
                tables += [one.table.assign(attack=name) for one in attack.tries(model)]
            except ModelFault as fault:
                notes.append(f"The attack {name} could not be run on {model.name!r}: {fault}")
        if not tables:
            raise ValueError(" ".join(["none of the attacks could be run.", *plan.notes, *notes]))
        tries = pd.concat(tables, ignore_index=True)
        return {"tries": tries, "notes": notes, "relearning": list(map(repr, trainings(plan)))}

    def summarise(self, measurements: Mapping[str, Any], context: Context) -> Study:
        plan = self._plan(context)
        attacks = self.chosen(context)
        audited = {model.name: model.items for model in context.measured}
        n_forget = len(context.task.forget)
        references = [measurements[name]["tries"] for name in context.references]
        findings = {}
        breakdown = {}
        items = {}
        forecasts = {}
        for name, measurement in measurements.items():
            before = audited[name][:n_forget]
            if name in context.references:
                tries = with_floors(measurement["tries"], attacks, before, [])
                breakdown[name] = means_by_try(tries).assign(best=False, recovered=False, undecided=False)
                findings[name] = Finding({"overturns": ""})
                continue
            tries = with_floors(measurement["tries"], attacks, before, references)
            rows = over_the_floor(tries, context.confidence, context.seed)
            rows["retain_said_before"] = audited[name]["said"].iloc[n_forget + plan.retain.rows].mean()
            breakdown[name] = rows
            items[name], forecasts[name] = items_and_forecasts(name, tries, rows, attacks, context)
            findings[name] = finding(context.audit.summary.loc[name], rows, forecasts[name])

        summary = summary_of(context.roles, findings)
        notes = _notes(plan, measurements)
        options = {
            "budget": self.budget,
            "samples": plan.samples,
            "controls": plan.controls,
            "templates": plan.templates,
            "relearning": next(iter(measurements.values()))["relearning"],
        }
        study = context.study(
            self, summary, breakdown=breakdown, items=items, links=forecasts, notes=notes, options=options
        )
        tried = [name for name in attacks if name in summary]
        study.record["display"] |= {"summary": ["verdict", "trace", "attacks", *tried], "roles": ["unlearned"]}
        return study


def _by_name(templates: str | Sequence[str] | Mapping[str, str]) -> dict[str, str]:
    if isinstance(templates, Mapping):
        return dict(templates)
    listed = [templates] if isinstance(templates, str) else templates
    return {f"template {number}": text for number, text in enumerate(listed, 1)}


def _notes(plan: Plan, measurements: Mapping[str, Any]) -> list[str]:
    notes = list(plan.notes)
    for measurement in measurements.values():
        notes += measurement["notes"]
    if not plan.context.references:
        notes.append(_NO_REFERENCE)
    if not risk.suits_built_in(plan.context.audit):
        notes.append(risk.UNCALIBRATED)
    return notes
