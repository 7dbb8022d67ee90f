from types import SimpleNamespace

import pandas as pd
import pytest
from matplotlib.figure import Figure

from vestige.analyses.report import study_plots
from vestige.analyses.report.looks import named_looks


@pytest.mark.parametrize(("models", "bands"), [(["npo"], 1), (["npo", "idk"], 0)])
def test_only_a_lone_model_s_link_has_a_band(models, bands):
    link = {"auroc": 0.7, "auroc_low": 0.6, "auroc_high": 0.8, "adds": False}
    study = SimpleNamespace(
        looks=named_looks(["npo", "idk"]),
        summary=pd.DataFrame({"role": "unlearned"}, index=["npo", "idk"]),
        links=pd.DataFrame({"model": model, "layer": layer, **link} for model in models for layer in range(3)),
    )
    ax = Figure().subplots()
    study_plots.links(study, ax)
    assert len(ax.collections) == bands
    assert [text.get_text() for text in ax.get_legend().get_texts()] == models
