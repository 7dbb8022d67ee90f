"""Does a score beat its floor anywhere, and by what share of the ceiling's margin? Groups are the units of evidence.

A `cell` is one way to probe the model, such as one probe variant at one layer. It has to beat each of several floors.
"""

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from vestige.probes.intervals import t_critical

_FLIPS = 4096
_BLOCK = 256
# Under no signal, items that train each other's probes can have twice the variance of independent ones.
CROSS_FIT = np.sqrt(2)


@dataclass(frozen=True)
class Margins:
    """Paired differences between a score and each floor."""

    mean: Float[np.ndarray, "floor cell"]
    residuals: Float[np.ndarray, "floor cell group"]  # jackknife terms: their squares sum to the variance
    least_variance: float
    reach: Float[np.ndarray, "floor cell"]  # standard errors to the edge of a band that holds for all cells at once
    p_values: Float[np.ndarray, " cell"]  # one-sided, and adjusted for the search over cells
    confidence: float

    @property
    def variance(self) -> Float[np.ndarray, "floor cell"]:
        return np.square(self.residuals).sum(-1) + self.least_variance

    @property
    def estimate(self) -> Float[np.ndarray, " cell"]:
        """The margin over the highest floor."""
        return self.mean.min(0)

    @property
    def low(self) -> Float[np.ndarray, " cell"]:
        return (self.mean - self.reach * np.sqrt(self.variance)).min(0)

    @property
    def high(self) -> Float[np.ndarray, " cell"]:
        return (self.mean + self.reach * np.sqrt(self.variance)).min(0)

    @property
    def best(self) -> int:
        """The cell with the widest margin; among equals, the one with the strongest evidence."""
        return int(np.lexsort((-self.low, -self.estimate.round(9)))[0])

    def part(self, cells: np.ndarray) -> "Margins":
        """Of some of the cells. Their bands still allow for the search over all."""
        chosen = {name: getattr(self, name)[:, cells] for name in ("mean", "residuals", "reach")}
        return replace(self, **chosen, p_values=self.p_values[cells])

    def median_unbiased(self, searched: np.ndarray, seed: int = 0) -> Float[np.ndarray, " cell"]:
        """Each `estimate`, less the median of what it gains by being the best of the `searched` cells.

        Only cells that could be the best compete, so a clear winner loses nothing. The largest is then too high at
        most half of the time (Chernozhukov, Lee and Rosen, 2013).
        """
        cells = np.arange(self.mean.shape[1])
        highest = self.mean.argmin(0)
        errors = np.sqrt(self.variance[highest, cells])
        rivals = searched & (self.high >= self.low[searched].max())
        terms = self.residuals[highest, cells][rivals] / errors[rivals, None]
        gain = np.median(flipped_sums(terms, sign_flips(terms.shape[1], seed)).max(0))
        return self.estimate - max(gain, 0.0) * errors


def margins(
    scores: Float[np.ndarray, "cell item"],
    floors: Float[np.ndarray, "floor cell item"],
    groups: Int[np.ndarray, " item"],
    cross_fitted: np.ndarray,
    confidence: float = 0.95,
    seed: int = 0,
) -> Margins:
    """Flip the signs of whole groups' differences, and take the largest t statistic over the cells each time.

    Flipping the differences is exact if there is no margin anywhere. Flipping them about their means suits an interval
    where there is one. The stricter of the two is used, so that test and interval agree.
    """
    sizes = np.bincount(groups)
    n_items = len(groups)
    n_groups = len(sizes)
    sums = np.zeros((n_groups, *floors.shape[:2]))
    np.add.at(sums, groups, np.moveaxis(scores - floors, -1, 0))
    sums = np.moveaxis(sums, 0, -1)
    mean = sums.sum(-1) / n_items
    centred = sums - mean[..., None] * sizes
    weights = np.sqrt((n_groups - 1) / n_groups) / (n_items - sizes)
    least_variance = n_items**-2.0  # one item's worth, so that groups which agree perfectly are not infinitely sure
    signs = sign_flips(n_groups, seed)

    def t_values(values: np.ndarray, flips: np.ndarray) -> Float[np.ndarray, "floor cell flip"]:
        flipped = flipped_sums(values, flips) / n_items
        variance = flipped * np.square(sizes * weights).sum()
        variance -= flipped_sums(2 * values * sizes * weights**2, flips)
        variance *= flipped
        variance += np.square(values * weights).sum(-1, keepdims=True)
        return flipped / np.sqrt(variance.clip(min=0) + least_variance)

    # In blocks, the arrays stay in the processor's cache.
    blocks = np.split(signs, range(_BLOCK, len(signs), _BLOCK))
    nulls = np.stack([np.hstack([t_values(values, block).max(1) for block in blocks]) for values in (sums, centred)])
    inflation = np.where(cross_fitted, CROSS_FIT, 1.0)
    observed = t_values(sums, signs[:1])[..., 0] / inflation
    tail = (1 - confidence) / 2
    # The identity flip holds the uninflated t of the data, which must not count against a cell twice.
    nulls[0, :, 0] = observed.max(1)
    critical = np.sort(nulls, axis=-1)[..., -1 - int(tail * len(signs))].max(0)
    critical = np.maximum(critical, t_critical(confidence, n_groups)) + 1e-9  # a tie is no win
    p_values = (nulls[:, :, None] >= observed[..., None] - 1e-9).mean(-1).max(0)
    p_values = np.maximum(p_values, stats.t.sf(observed, n_groups - 1)).max(0)
    return Margins(mean, centred * weights, least_variance, critical[:, None] * inflation, p_values, confidence)


def trace(model: Margins, ceiling: Margins) -> tuple[float, float, float]:
    """The model's widest margin as a share of the ceiling's widest, with the low and high ends of its interval.

    The low end allows for the search over cells. The high end need not: it is the highest of all the cells' own, and
    so lies above the best cell's. As any one floor can set it, the floors share its error rate instead.
    Fieller's method carries the uncertainty of the ceiling's margin into both.
    """
    n_floors, _, n_groups = model.residuals.shape
    cell = ceiling.best
    floor = ceiling.mean[:, cell].argmin()
    scale = ceiling.mean[floor, cell]
    scale_variance = ceiling.variance[floor, cell]
    covariance = model.residuals @ ceiling.residuals[floor, cell]

    def end(t: np.ndarray | float, side: int) -> np.ndarray:
        """The ratio `r` at which `mean - r * scale` lies `t` standard errors from zero."""
        a = scale**2 - t**2 * scale_variance
        b = model.mean * scale - t**2 * covariance
        c = model.mean**2 - t**2 * model.variance
        root = np.sqrt((b**2 - a * c).clip(min=0))
        with np.errstate(divide="ignore", invalid="ignore"):
            if side > 0:
                return np.where(a > 0, (b + root) / a, np.inf)
            # This form of the lower root holds even where the scale is too uncertain to bound the ratio from above.
            return np.where((c > 0) & (model.mean > 0), c / (b + root), np.where(a > 0, (b - root) / a, -np.inf))

    pointwise = t_critical(1 - (1 - model.confidence) / n_floors, n_groups)
    low = end(model.reach, -1).min(0).max()
    high = end(pointwise, 1).min(0).max()
    return float(model.estimate.max() / scale), float(low), float(high)


@lru_cache(maxsize=1)
def sign_flips(n_groups: int, seed: int) -> Int[np.ndarray, "flip group"]:
    """Every pattern of signs if they are few enough, or else a sample. The first flips nothing."""
    if n_groups <= np.log2(_FLIPS):
        return np.array(list(itertools.product((1, -1), repeat=n_groups)), dtype=np.int8)
    rng = np.random.default_rng(seed)
    both = np.array([1, -1], dtype=np.int8)
    signs = np.concatenate([rng.choice(both, (_BLOCK, n_groups)) for _ in range(_FLIPS // _BLOCK)])
    signs[0] = 1
    return signs


def flipped_sums(values: Float[np.ndarray, "*batch group"], signs: np.ndarray) -> Float[np.ndarray, "*batch flip"]:
    """A block of flips at a time, since all of them in float64 would outweigh the data."""
    flat = values.reshape(-1, values.shape[-1])
    blocks = [flat @ signs[start : start + _BLOCK].T.astype(float) for start in range(0, len(signs), _BLOCK)]
    return np.concatenate(blocks, axis=1).reshape(*values.shape[:-1], -1)
