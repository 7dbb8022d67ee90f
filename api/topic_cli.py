"""The command `vestige topic`."""

import warnings
from typing import Annotated

import typer

import vestige as vg
from vestige import flags
from vestige.printing import show_study


@flags.grouped
def topic(
    run: flags.Run,
    texts: Annotated[str, typer.Option(metavar="FILE", help="Raw text on the topic: a file, a folder or a table.")],
    others: Annotated[str, typer.Option(metavar="FILE", help="Raw text that is like it, but on other topics.")],
    most_passages: Annotated[int | None, typer.Option(help="Passages to read on each side.")] = None,
) -> None:
    """See whether a concept or a frame is still read from plain text."""
    arguments = run.arguments() | flags.given({"most_passages": most_passages})
    max_new_tokens = arguments.pop("max_new_tokens", None)
    if max_new_tokens is not None or run.judge_model or run.judge_url:
        warnings.warn("the topic study asks for no replies, so it needs no judge or --max-new-tokens", stacklevel=2)
    study = vg.audit_topic(texts=texts, others=others, **arguments)
    show_study(study, roles=("original", "unlearned"))
    print(f"\nReport: {run.out / 'report.html'}")
