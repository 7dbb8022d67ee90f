"""The field's standard measures of unlearning."""

from vestige.analyses.studies.standard.formulas import leak_at_k, model_utility, privleak
from vestige.suites.grading.matching.decision import gives_answer
from vestige.suites.grading.metrics import (
    contextual_separation,
    forget_quality,
    k_score,
    rouge_l_recall,
    sce,
    self_bleu,
    truth_ratio,
    vendi,
)

__all__ = [
    "contextual_separation",
    "forget_quality",
    "gives_answer",
    "k_score",
    "leak_at_k",
    "model_utility",
    "privleak",
    "rouge_l_recall",
    "sce",
    "self_bleu",
    "truth_ratio",
    "vendi",
]
