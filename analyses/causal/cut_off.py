"""What a study advises where replies were cut off before they were decided."""

REMEDY = "Raise `max_new_tokens`, or leave it out."
