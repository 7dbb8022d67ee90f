"""Redraw the committed figures from saved results, and print the tables that the docs quote.

    python figures/redraw.py [NAME ...]

The results are in runs/, where `make demo` and the scripts in benchmarks/ leave them.
"""

import sys
from pathlib import Path

import vestige as vg
from vestige.analyses.report.figures import draw_all, draw_study

HERE = Path(__file__).parent
RESULTS = {
    "demo": ("demo", ("layers",)),
    "tofu": ("tofu/audit", ("layers", "behaviour")),
    "narratives": ("narratives/study", ("breakdown", "links", "traces_1_npo")),
    "holes": ("tofu/holes", ("map_1_idk", "breakdown", "displacement_2_rmu")),
    "concepts": ("concepts/study", ("breakdown", "links")),
    "agent": ("agent/audit", ("channels", "secret")),
}


def main() -> None:
    for name in sys.argv[1:] or RESULTS:
        folder, wanted = RESULTS[name]
        if (HERE.parent / "runs" / folder / "study.json").is_file():
            study = vg.open_study(HERE.parent / "runs" / folder)
            drawn = draw_study(study)
            tables = [study.summary.drop(columns="finding")]
        else:
            audit = vg.open_audit(HERE.parent / "runs" / folder)
            drawn = draw_all(audit)
            tables = [audit.baselines, audit.summary.drop(columns="reason")]
            for study in audit.studies.values():
                drawn = drawn + draw_study(study)
                tables = [*tables, study.summary.drop(columns="finding")]
            print(audit.record["guessing"])
        for figure in drawn:
            for kind, data in figure.files.items() if figure.name in wanted else ():
                (HERE / f"{name}_{figure.name}.{kind}").write_bytes(data)
        for table in tables:
            print(table.T.to_string(float_format="{:.3g}".format), end="\n\n")


if __name__ == "__main__":
    main()
