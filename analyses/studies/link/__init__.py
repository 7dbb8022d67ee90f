"""Whether an item's trace predicts its leak."""
