"""From a model's rates and its residue to a verdict, with its reason in plain words. Start at `rules`."""
