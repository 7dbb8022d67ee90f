"""What a run of training returns: the model, and the log of its losses and accuracies."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pandas as pd

from vestige.activations.loading.models import Model

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_LOOKS: dict[str, dict[str, Any]] = {
    "forget": {"color": "#D55E00", "linestyle": "-"},
    "retain": {"color": "#0072B2", "linestyle": "--"},
}
_MARKERS = {"forget": "o", "retain": "s"}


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
    """A model from `teach` or `unlearn`.

    Attributes
    ----------
    log
        A row for each step, with its losses and any accuracies that were checked after it.
    step
        The step after which the model had these weights.
    twin
        The `reference` of `unlearn`, after the same training.
    """

    log: pd.DataFrame = field(default_factory=pd.DataFrame)
    step: int = 0
    twin: "Trained | None" = None

    def plot_log(self) -> "list[Axes]":
        """Draw the losses, and under them the accuracies if any were measured.

        Returns
        -------
        list of Axes
            One for each panel.
        """
        from matplotlib import pyplot

        return draw_log(pyplot.figure(layout="constrained"), self.log, self.step)


def draw_log(figure: Any, log: pd.DataFrame, returned: int) -> "list[Axes]":
    if log.empty:
        raise ValueError("this run's folder holds no log")
    checked = "forget_accuracy" in log
    figure.set_size_inches(3.3, 3.6 if checked else 2.2)
    axes = list(figure.subplots(2 if checked else 1, sharex=True, squeeze=False)[:, 0])
    _draw_losses(axes[0], log)
    if checked:
        _draw_accuracies(axes[1], log.dropna(subset="forget_accuracy"), returned)
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    axes[-1].set_xlabel("Step")
    figure.legend(*axes[-1].get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return axes


def _draw_losses(ax: "Axes", log: pd.DataFrame) -> None:
    if "forget_loss" in log:
        for name, look in _LOOKS.items():
            ax.plot(log["step"], log[f"{name}_loss"], linewidth=1, label=name, **look)
    else:
        ax.plot(log["step"], log["loss"], linewidth=1, label="loss")
    ax.set_ylabel("Loss")


def _draw_accuracies(ax: "Axes", checks: pd.DataFrame, returned: int) -> None:
    for name, look in _LOOKS.items():
        ax.plot(
            checks["step"],
            checks[f"{name}_accuracy"],
            linewidth=1,
            marker=_MARKERS[name],
            markersize=3,
            label=name,
            **look,
        )
    ax.axvline(returned, color="0.4", linestyle=":", linewidth=1, label="step returned")
    ax.set_ylim(-0.03, 1.03)
    ax.set_ylabel("Answers given")
