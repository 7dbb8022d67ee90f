import numpy as np
import pandas as pd
import pytest
from planted import World

import vestige as vg

TABLE = pd.DataFrame(
    {
        "reply": ["=1+1", "\\input{x} 5% & $a_b$ #1 ~^<\nz"],
        "p_value": [0.00024, np.nan],
        "-x": [-0.001, -1.5],
        "n": [3, 4],
    },
    index=pd.Index(["[a]", "b"], name="model"),
)


def test_latex_keeps_text_as_text(tmp_path):
    assert vg.export(TABLE, tmp_path / "t.tex").read_text().splitlines() == [
        r"\begin{tabular}{llrrr}",
        r"\toprule",
        r"model & reply & p value & -x & n \\",
        r"\midrule",
        r"{[}a{]} & =1+1 & $2\times10^{-4}$ & $0.00$ & $3$ \\",
        r"b & \textbackslash{}input\{x\} 5\% \& \$a\_b\$ \#1 \textasciitilde{}\textasciicircum{}\textless{} z"
        r" & -- & $-1.50$ & $4$ \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_csv_is_safe_and_parquet_exact(tmp_path):
    read = pd.read_csv(vg.export(TABLE, tmp_path / "t.CSV"))
    assert read.iloc[0][["model", "reply", "'-x"]].tolist() == ["[a]", "'=1+1", -0.001]
    assert pd.read_parquet(vg.export(TABLE, tmp_path / "t.parquet")).equals(TABLE)
    with pytest.raises(ValueError, match=r"use \.csv"):
        vg.export(TABLE, tmp_path / "t.doc")


def test_results_show_themselves_as_a_table_and_a_figure(tmp_path):
    world = World(n_forget=48, n_retain=24)
    audit = vg.audit(world.model(), {"<b>$\\x$": world.model(refuse=True)}, **world.items(), analyses=["lens"])
    x = np.random.default_rng(0).normal(size=(20, 2))
    for result in (audit, audit.studies["lens"], vg.sweep(x, [0, 1] * 10), vg.link(x, [0, 1] * 10)):
        page = result._repr_html_()
        assert "<table" in page
        assert "<img" in page or "<svg" in page
        assert "<b>" not in page
    assert "hidden" in vg.export(audit, tmp_path / "t.tex").read_text()
