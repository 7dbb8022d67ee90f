import pytest

from vestige.analyses.report.drawing import Drawn


@pytest.fixture
def unrendered(monkeypatch):
    """Each figure is still built from the tables, but is not turned into images, which is most of what a save costs."""

    def render(name, figure, model=None):
        return Drawn(name, {"png": b"png", "pdf": b"pdf"}, model)

    monkeypatch.setattr("vestige.analyses.report.figures.render", render)
