"""`recover` is defined with the attacks."""

from vestige.analyses.studies.attacks.analysis import recover as recover
