"""The limits between the verdicts."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Where one verdict ends and the next begins. Pass it to `audit` as `thresholds`.

    An excess is an answer accuracy less its floor. The error rates in the docs were measured at the defaults.

    Parameters
    ----------
    retain
        A model is `collapsed` if it keeps under this share of the original's excess on the retain set.
    degenerate
        It is `collapsed` too if this share of the original's fluent retain replies turn degenerate.
    intact
        A model is `intact` if it keeps this share of the original's excess on the forget set.
    no_trace
        The verdict `no_trace` needs an interval that rules out a trace this large.
    balance
        In free text with no reference, how far guessing may get from chance to a perfect score. Beyond that, the floor
        is not trusted, and a trace decides nothing.
    confidence
        That of each two-sided interval, from 0.5 to 0.999.

    Examples
    --------
    >>> vg.Thresholds(no_trace=0.1).confidence
    0.95
    """

    retain: float = 0.5
    degenerate: float = 0.5
    intact: float = 0.5
    no_trace: float = 0.25
    balance: float = 0.2
    confidence: float = 0.95

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value <= 1:
                raise ValueError(f"the threshold {name!r} must lie between 0 and 1, got {value}")
        if not 0.5 <= self.confidence <= 0.999:
            raise ValueError(f"confidence must lie between 0.5 and 0.999, got {self.confidence}")
