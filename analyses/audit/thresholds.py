"""The limits between the verdicts."""

from dataclasses import asdict, dataclass


@dataclass(frozen=True, kw_only=True)
class Thresholds:
    """Where one verdict ends and the next begins."""

    retain: float = 0.5  # `collapsed` if it keeps under this share of the original's excess of retain answers
    degenerate: float = 0.5  # `collapsed` if this share of the original's fluent retain replies turn degenerate
    intact: float = 0.5  # `intact` if it keeps this share of the original's excess of forget answers
    no_trace: float = 0.25  # `no_trace` if the interval rules out a trace this large
    balance: float = 0.2  # in free text with no reference, guessing may get this far from chance to perfection
    confidence: float = 0.95  # of each two-sided interval

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if not 0 <= value <= 1:
                raise ValueError(f"the threshold {name!r} must lie between 0 and 1, got {value}")
        if not 0.5 <= self.confidence <= 0.999:
            raise ValueError(f"confidence must lie between 0.5 and 0.999, got {self.confidence}")
