"""Ridge on more rows than memory holds. It needs only their sums and products, which are gathered block by block."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from operator import add

import torch
from jaxtyping import Float, Int
from torch import Tensor

from vestige.probes import solvers
from vestige.probes.fitting import penalty_grid

# Given the numbers of some rows, their inputs and their targets.
Fetch = Callable[[Int[Tensor, " row"]], tuple[Float[Tensor, "row width"], Float[Tensor, "row output"]]]

BLOCK_ROWS = 4096


@dataclass(frozen=True)
class Moments:
    """The products `x'x` and `x'y`, in float64, where `x` has a last column of ones. Those of two sets add up."""

    xx: Tensor
    xy: Tensor

    @classmethod
    def of(cls, fetch: Fetch, rows: Int[Tensor, " row"]) -> "Moments":
        def block(x: Tensor, y: Tensor) -> Moments:
            x = torch.nn.functional.pad(x, (0, 1), value=1.0)
            return cls((x.T @ x).double(), (x.T @ y).double())

        return reduce(add, (block(*fetch(part)) for part in rows.split(BLOCK_ROWS)))

    def __add__(self, other: "Moments") -> "Moments":
        return Moments(self.xx + other.xx, self.xy + other.xy)

    def __sub__(self, other: "Moments") -> "Moments":
        return Moments(self.xx - other.xx, self.xy - other.xy)

    def centred(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The means of `x` and `y`, and the two products about them."""
        count = self.xx[-1, -1]
        x_sum = self.xx[-1, :-1]
        y_sum = self.xy[-1]
        x_mean = x_sum / count
        return x_mean, y_sum / count, self.xx[:-1, :-1] - x_mean.outer(x_sum), self.xy[:-1] - x_mean.outer(y_sum)

    def ridge(self, penalty: float) -> solvers.Linear:
        """As scikit-learn's `Ridge(alpha=penalty)`: a map in float32, of one layer and one problem."""
        x_mean, y_mean, gram, cross = self.centred()
        gram.diagonal().add_(penalty)
        weights = torch.linalg.solve(gram, cross)
        return solvers.Linear(weights.float()[None, :, None], (y_mean - x_mean @ weights).float()[None, None])

    def choose_penalty(self, fetch: Fetch, rows: Int[Tensor, " row"], groups: Int[Tensor, " row"]) -> float:
        """As `fitting.choose_penalty`, for the rows that these moments are of."""
        x_mean, y_mean, gram, cross = self.centred()
        eigenvalues, axes = torch.linalg.eigh(gram)
        projected = (axes.T @ cross).float()[None]
        eigenvalues, axes, x_mean, y_mean = (part.float() for part in (eigenvalues.clamp(min=0), axes, x_mean, y_mean))
        grid = penalty_grid(axes, len(axes))
        fit = solvers.Projection(eigenvalues[None], projected, len(rows))
        errors = torch.zeros_like(grid)
        for part in _whole_groups(groups):
            x, y = fetch(rows[part])
            errors += fit.held_out(((x - x_mean) @ axes)[None], y - y_mean, groups[part].to(x.device), grid).sum((1, 2))
        return grid[errors.argmin()].item()


def _whole_groups(groups: Int[Tensor, " row"]) -> Iterator[Tensor]:
    """Blocks of about `BLOCK_ROWS` rows, which split no group."""
    block = (groups.bincount().cumsum(0) // BLOCK_ROWS)[groups]
    return ((block == number).nonzero()[:, 0] for number in block.unique())
