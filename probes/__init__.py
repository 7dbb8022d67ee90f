"""Linear algebra and statistics on tensors. The estimators follow scikit-learn's conventions."""

from vestige.probes.estimators import LogisticProbe, MassMeanProbe, RidgeProbe

__all__ = ["LogisticProbe", "MassMeanProbe", "RidgeProbe"]
