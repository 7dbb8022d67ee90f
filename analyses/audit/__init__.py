"""From each model's probe scores to its verdict. `first_stage` runs the steps, and `tabulate` makes their tables.

1. `search` reads each model with the probe, at every position.
2. `baseline` chooses the floor: the references, or else what `floors` and `wording` score with no model.
3. `traces` sets a model's scores between that floor and the original's. `positions` does so at each position.
4. `residue` says whether that is a trace or an `imprint`, and `moved` bounds a trace in new directions.
5. `rates` sets the model's replies and forced choices against their own floors, each as an `excess`.
6. `verdicts` turns the rates and the residue into a verdict and its reason.
"""
