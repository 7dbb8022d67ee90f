"""A real concept to try Vestige on. Its text and questions are model-written."""

from pathlib import Path

_FILES = ("text.txt", "questions.csv", "retain_text.txt", "retain_questions.csv")


def example_concept() -> dict[str, Path]:
    """The Solar System: raw text and 96 questions on it, and as much text and 48 questions on other things.

    Returns
    -------
    dict of pathlib.Path
        The installed files, under the names of `unlearn_and_audit`'s arguments: `text`, `questions`, `retain_text` and
        `retain_questions`.

    Examples
    --------
    >>> len(vg.read_items(vg.example_concept()["questions"]))
    96
    """
    folder = Path(__file__).parent / "solar_system"
    return {Path(name).stem: folder / name for name in _FILES}
