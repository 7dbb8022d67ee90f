"""What keeps a figure from being read in a paper."""

from matplotlib.text import Text
from matplotlib.transforms import Bbox


def faults(figure):
    """Text that is under 8 points or over the edge, and legends that lie on an axes or its labels."""
    figure.draw_without_rendering()
    panels = [ax for outer in figure.axes for ax in (outer, *outer.child_axes) if ax.axison]
    found = [
        f"{text.get_text()!r} has {text.get_fontsize():.1f} points"
        for text in figure.findobj(Text)
        if text.get_visible() and text.get_text() and text.get_fontsize() < 8
    ]
    found += [f"{text.get_text()!r} has an exponent" for text in figure.findobj(Text) if "10^" in text.get_text()]
    for legend in filter(None, [*figure.legends, *(ax.get_legend() for ax in panels)]):
        box = legend.get_window_extent().padded(-2)
        covered = [part for ax in panels for part in (ax.bbox, ax.xaxis.get_tightbbox()) if part is not None]
        if any(map(box.overlaps, covered)):
            found.append("a legend covers an axes")
    drawn = Bbox(figure.get_tightbbox().get_points())
    width, height = figure.get_size_inches()
    if min(drawn.x0, drawn.y0, width - drawn.x1, height - drawn.y1) < -0.02:
        found.append("something is over the edge")
    return found
