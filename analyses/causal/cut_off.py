"""What a study advises where replies were cut off before they were decided."""

from vestige.analyses.measuring.asking import RAISE_OR_LEAVE_OUT

REMEDY = f"{RAISE_OR_LEAVE_OUT.capitalize()}."
