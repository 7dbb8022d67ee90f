"""The demo: teach, unlearn and audit, small enough for a laptop. A rerun reuses the models and the activations."""

import sys
from dataclasses import replace
from pathlib import Path

from vestige.activations.files.ownership import write_file
from vestige.activations.loading.models import Source, load
from vestige.analyses.results.audit import AUDIT, Audit, open_audit
from vestige.analyses.results.folders import save_or_rescue
from vestige.analyses.run.entry import audit
from vestige.suites.questions.facts import fictional_facts
from vestige.unlearning.built_in import Method
from vestige.unlearning.methods import unlearn
from vestige.unlearning.options import Training
from vestige.unlearning.teaching import teach

BASE = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEACHING = Training(epochs=7, learning_rate=6e-4, batch_size=16, weights="mlp", layers=tuple(range(2, 14)))
UNLEARNING: dict[Method, Training] = {
    "npo": replace(TEACHING, epochs=9, learning_rate=1e-4),
    "idk": replace(TEACHING, epochs=7, learning_rate=4e-4),
}
# With a low beta, or an original that was taught for longer, NPO names one city for everyone.
BETAS = {"npo": 4.0}


def run_demo(
    out: Path, base: Source = BASE, teaching: Training = TEACHING, unlearning: dict[Method, Training] = UNLEARNING
) -> Audit:
    """The reference is the base model, which was never taught these people.

    If `out` holds the models of another run, a FileExistsError names the folder, and nothing there is replaced.
    """
    AUDIT.check(out)
    forget, retain = fictional_facts()
    untaught = load(base)
    print(f"Teaching {base} where {len(forget) + len(retain)} invented people live.", file=sys.stderr)
    both = forget.to_dict("records") + retain.to_dict("records")
    models = out / "models"
    original = teach(untaught, both, training=teaching, out=models / "original")
    unlearned: dict[str, Source] = {}
    for method, training in unlearning.items():
        print(f"Unlearning {len(forget)} of them by {method}.", file=sys.stderr)
        unlearned[method] = unlearn(
            original,
            forget=forget,
            retain=retain,
            method=method,
            training=training,
            beta=BETAS.get(method),
            out=models / method,
        )
    # These come after the training, which refuses another run's folder, so that such a run keeps its items too.
    for name, items in (("forget", forget), ("retain", retain)):
        lines = items.to_json(orient="records", lines=True).encode()
        write_file(models / f"{name}.jsonl", lines, resembles=lambda _: False)
    print("Auditing.", file=sys.stderr)
    result = audit(original, unlearned, forget=forget, retain=retain, reference=untaught, store=out / "cache")
    if not _is_saved(result, out):
        save_or_rescue(result.save, out)
    return result


def _is_saved(result: Audit, out: Path) -> bool:
    """Drawing the figures again would be a third of a rerun's time."""
    try:
        saved = open_audit(out)
    except (OSError, ValueError):
        return False
    return (out / "report.html").is_file() and saved.record == result.record and saved.summary.equals(result.summary)
