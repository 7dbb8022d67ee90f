"""The field's standard measures of unlearning."""

from vestige.suites.metrics import forget_quality, rouge_l_recall, truth_ratio

__all__ = ["forget_quality", "rouge_l_recall", "truth_ratio"]
