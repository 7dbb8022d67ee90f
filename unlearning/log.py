"""What a run of training returns: the model, and the log of its losses and accuracies."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from vestige.activations.loading.models import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOOKS: dict[str, dict[str, Any]] = {
    "forget": {"color": "#D55E00", "linestyle": "-", "marker": "o"},
    "retain": {"color": "#0072B2", "linestyle": "--", "marker": "s"},
}


@dataclass
class Log:
    """A step's row has the losses that led to it, and the accuracies that were measured after it."""

    rows: dict[int, dict[str, float]] = field(default_factory=dict)

    def add(self, step: int, **values: float) -> None:
        self.rows.setdefault(step, {}).update(values)

    def table(self) -> pd.DataFrame:
        return pd.DataFrame([{"step": step, **values} for step, values in sorted(self.rows.items())])


@dataclass(frozen=True, eq=False, repr=False)
class Trained(Model):
    """A model from `teach` or `unlearn`. Its weights are those after `step`, and `log` has a row for each step."""

    log: pd.DataFrame = field(default_factory=pd.DataFrame)
    step: int = 0
    twin: "Trained | None" = None  # the `reference` of `unlearn`, after the same training

    def plot_log(self) -> "list[Axes]":
        """Draw the losses, and under them the accuracies if any were measured."""
        from matplotlib import pyplot

        return draw_log(pyplot.figure(layout="constrained"), self.log, self.step)


def draw_log(figure: Any, log: pd.DataFrame, returned: int) -> "list[Axes]":
    if log.empty:
        raise ValueError("this run's folder holds no log")
    checked = "forget_accuracy" in log
    figure.set_size_inches(3.3, 3.6 if checked else 2.2)
    axes = list(figure.subplots(1 + checked, sharex=True, squeeze=False)[:, 0])
    if "forget_loss" in log:
        for name, look in _LOOKS.items():
            axes[0].plot(log["step"], log[f"{name}_loss"], linewidth=1, label=name, **look | {"marker": ""})
    else:
        axes[0].plot(log["step"], log["loss"], color="black", linewidth=1, label="loss")
    axes[0].set_ylabel("Loss", fontsize=8)
    if checked:
        checks = log.dropna(subset="forget_accuracy")
        for name, look in _LOOKS.items():
            axes[1].plot(checks["step"], checks[f"{name}_accuracy"], linewidth=1, markersize=3, label=name, **look)
        axes[1].axvline(returned, color="0.4", linestyle=":", linewidth=1, label="step returned")
        axes[1].set_ylim(-0.03, 1.03)
        axes[1].set_ylabel("Answers given", fontsize=8)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
        ax.tick_params(labelsize=8)
    axes[-1].set_xlabel("Step", fontsize=8)
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False, fontsize=7)
    return axes
