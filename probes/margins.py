"""Does a score beat its floors anywhere, and by what share of the ceiling's margin?

A `cell` is one way to probe the model, such as one probe variant at one layer. A margin here is a cell's mean score
less a floor's, on the same items. Two things keep a margin from being overstated. Items of one group go together, so
groups are the units of evidence. And the best of many cells is high even with nothing to find, so every test and
interval allows for the search over cells.
"""

import itertools
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
from jaxtyping import Float, Int
from scipy import stats

from vestige.probes.intervals import t_critical

GroupSums = Float[np.ndarray, "floor cell group"]

_FLIPS = 4096
_BLOCK = 256
_TIE = 1e-9  # a t statistic within this of another does not beat it
# Under no signal, items that train each other's probes can have twice the variance of independent ones.
CROSS_FIT = np.sqrt(2)


@dataclass(frozen=True)
class Margins:
    """Each cell's margin over each floor, with its uncertainty."""

    mean: Float[np.ndarray, "floor cell"]
    residuals: Float[np.ndarray, "floor cell group"]  # jackknife terms: their squares sum to the variance
    least_variance: float  # which is added to that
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
        """Where this is above 0, the cell beats every floor."""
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
        """Each `estimate`, lowered to allow for picking the best of the `searched` cells.

        The largest of several noisy estimates tends to be too high. Sign flips show by how much it typically is, and
        that is taken off. Only cells that could be the best count, so a clear winner loses nothing. The largest result
        is then too high at most half of the time (Chernozhukov, Lee and Rosen, 2013).
        """
        cells = np.arange(self.mean.shape[1])
        highest_floor = self.mean.argmin(0)
        standard_errors = np.sqrt(self.variance[highest_floor, cells])
        could_be_best = searched & (self.high >= self.low[searched].max())
        noise = self.residuals[highest_floor, cells][could_be_best] / standard_errors[could_be_best, None]
        largest_noise = flipped_sums(noise, sign_flips(noise.shape[1], seed)).max(0)
        return self.estimate - max(np.median(largest_noise), 0.0) * standard_errors


def margins(
    scores: Float[np.ndarray, "cell item"],
    floors: Float[np.ndarray, "floor cell item"],
    groups: Int[np.ndarray, " item"],
    cross_fitted: np.ndarray,
    confidence: float = 0.95,
    seed: int = 0,
) -> Margins:
    """Test every cell against every floor. In a cell that is `cross_fitted`, the items train each other's probes.

    With no margin, a group's difference from the floor is as likely to be negative as positive. So the signs of whole
    groups are flipped many times, and each time the largest t statistic over the cells is kept. That is how high the
    best cell gets by chance. The differences are flipped as they are, which is exact if no cell has a margin, and
    about their means, which suits an interval where one has. The stricter is used, so that test and interval agree.
    """
    jackknife = _Jackknife(np.bincount(groups))
    n_groups = len(jackknife.sizes)
    sums = _group_sums(scores - floors, groups)
    mean = sums.sum(-1) / len(groups)
    centred = sums - mean[..., None] * jackknife.sizes

    signs = sign_flips(n_groups, seed)
    inflation = np.where(cross_fitted, CROSS_FIT, 1.0)
    observed = jackknife.t_values(sums, signs[:1])[..., 0] / inflation
    by_chance = np.stack([jackknife.largest_t(sums, signs), jackknife.largest_t(centred, signs)])
    # The first flip is the data as they are. Its uninflated t must not count against a cell twice.
    by_chance[0, :, 0] = observed.max(1)

    tail = (1 - confidence) / 2
    critical = np.sort(by_chance, axis=-1)[..., -1 - int(tail * len(signs))].max(0)
    p_values = (by_chance[:, :, None] >= observed[..., None] - _TIE).mean(-1).max(0)
    # Neither may be more lenient than Student's t for a single cell.
    critical = np.maximum(critical, t_critical(confidence, n_groups)) + _TIE
    p_values = np.maximum(p_values, stats.t.sf(observed, n_groups - 1))
    return Margins(
        mean=mean,
        residuals=centred * jackknife.weights,
        least_variance=jackknife.least_variance,
        reach=critical[:, None] * inflation,
        p_values=p_values.max(0),  # a cell has to beat every floor
        confidence=confidence,
    )


def _group_sums(values: Float[np.ndarray, "floor cell item"], groups: Int[np.ndarray, " item"]) -> GroupSums:
    sums = np.zeros((groups.max() + 1, *values.shape[:2]))
    np.add.at(sums, groups, np.moveaxis(values, -1, 0))
    return np.moveaxis(sums, 0, -1)


class _Jackknife:
    """The t statistic of a mean over items, whose variance comes from leaving out one group at a time."""

    def __init__(self, sizes: Int[np.ndarray, " group"]) -> None:
        self.sizes = sizes
        self.n_items = int(sizes.sum())
        # Times a group's sum about the mean, this is how far the mean moves without that group, scaled.
        self.weights = np.sqrt((len(sizes) - 1) / len(sizes)) / (self.n_items - sizes)
        # One item's worth, so that groups which agree perfectly are not infinitely sure.
        self.least_variance = self.n_items**-2.0

    def t_values(self, sums: GroupSums, signs: Int[np.ndarray, "flip group"]) -> Float[np.ndarray, "floor cell flip"]:
        mean = flipped_sums(sums, signs) / self.n_items
        # The sum of `(weights * (signs * sums - mean * sizes)) ** 2`, multiplied out to save memory.
        variance = mean * np.square(self.sizes * self.weights).sum()
        variance -= flipped_sums(2 * sums * self.sizes * self.weights**2, signs)
        variance *= mean
        variance += np.square(sums * self.weights).sum(-1, keepdims=True)
        return mean / np.sqrt(variance.clip(min=0) + self.least_variance)

    def largest_t(self, sums: GroupSums, signs: Int[np.ndarray, "flip group"]) -> Float[np.ndarray, "floor flip"]:
        """Over the cells. In blocks of flips, the arrays stay in the processor's cache."""
        blocks = np.split(signs, range(_BLOCK, len(signs), _BLOCK))
        return np.hstack([self.t_values(sums, block).max(1) for block in blocks])


def trace(model: Margins, ceiling: Margins) -> tuple[float, float, float]:
    """The model's widest margin as a share of the ceiling's widest, with the low and high ends of its interval.

    The low end allows for the search over cells. The high end need not: it is the highest of all the cells' own, and
    so lies above the best cell's. As any one floor can set it, the floors share its error rate instead.
    """
    n_floors, _, n_groups = model.residuals.shape
    ratio = _Ratio(model, ceiling)
    pointwise = t_critical(1 - (1 - model.confidence) / n_floors, n_groups)
    low = ratio.low(model.reach).min(0).max()
    high = ratio.high(pointwise).min(0).max()
    return float(model.estimate.max() / ratio.unit), float(low), float(high)


class _Ratio:
    """Fieller's interval for each margin over the ceiling's widest, which is uncertain too.

    Its ends are the ratios `r` at which `margin - r * unit` lies `t` standard errors from zero. They are the roots of
    `a r^2 - 2 b r + c`. Where `a` is not positive, the unit may be zero, and nothing bounds the ratio from above.
    """

    def __init__(self, model: Margins, ceiling: Margins) -> None:
        cell = ceiling.best
        floor = ceiling.mean[:, cell].argmin()
        self.model = model
        self.unit = ceiling.mean[floor, cell]
        self.unit_variance = ceiling.variance[floor, cell]
        self.covariance = model.residuals @ ceiling.residuals[floor, cell]

    def high(self, t: np.ndarray | float) -> Float[np.ndarray, "floor cell"]:
        a, b, _, root = self._quadratic(t)
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(a > 0, (b + root) / a, np.inf)

    def low(self, t: np.ndarray | float) -> Float[np.ndarray, "floor cell"]:
        a, b, c, root = self._quadratic(t)
        with np.errstate(divide="ignore", invalid="ignore"):
            lower_root = np.where(a > 0, (b - root) / a, -np.inf)
            # For a margin that is clearly positive, this form of the same root holds whatever `a` is.
            return np.where((c > 0) & (self.model.mean > 0), c / (b + root), lower_root)

    def _quadratic(self, t: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        a = self.unit**2 - t**2 * self.unit_variance
        b = self.model.mean * self.unit - t**2 * self.covariance
        c = self.model.mean**2 - t**2 * self.model.variance
        return a, b, c, np.sqrt((b**2 - a * c).clip(min=0))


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
    """The sum over groups under each flip. It takes a block of flips at a time, to save memory."""
    flat = values.reshape(-1, values.shape[-1])
    blocks = [flat @ signs[start : start + _BLOCK].T.astype(float) for start in range(0, len(signs), _BLOCK)]
    return np.concatenate(blocks, axis=1).reshape(*values.shape[:-1], -1)
