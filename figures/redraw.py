"""Redraw the committed figures from saved audits, and print the tables that the docs quote.

    python figures/redraw.py [NAME ...]

The audits are in runs/, where `make demo` and the scripts in benchmarks/ leave them.
"""

import sys
from pathlib import Path

import vestige as vg
from vestige.analyses.figures import draw_all

HERE = Path(__file__).parent
AUDITS = {"demo": ("demo", ("layers",)), "tofu": ("tofu/audit", ("layers", "behaviour"))}


def main() -> None:
    for name in sys.argv[1:] or AUDITS:
        folder, wanted = AUDITS[name]
        audit = vg.open_audit(HERE.parent / "runs" / folder)
        for figure in draw_all(audit):
            for kind, data in figure.files.items() if figure.name in wanted else ():
                (HERE / f"{name}_{figure.name}.{kind}").write_bytes(data)
        for table in (audit.baselines, audit.summary.drop(columns="reason")):
            print(table.T.to_string(float_format="{:.3g}".format), end="\n\n")
        print(audit.record["guessing"], end="\n\n")


if __name__ == "__main__":
    main()
