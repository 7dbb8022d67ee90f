"""The command line. Heavy imports wait until a command runs, so that --help is instant."""

import os
import sys
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer

import vestige as vg
from vestige import agent_cli, flags, judge_cli, topic_cli
from vestige.activations.files.redaction import redacted
from vestige.analyses.catalogue import ANALYSES
from vestige.printing import show, show_study

app = typer.Typer(
    help="Is a forgotten fact gone, or only hidden?",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(agent_cli.app, name="agent")
app.add_typer(judge_cli.app, name="judge")
app.command()(topic_cli.topic)


def _check_inputs(kind: str, run: flags.Run, *groups: Any) -> None:
    """With --column a file is read here, so the function that saves cannot see that `out` holds an input."""
    from vestige.analyses.results.audit import AUDIT
    from vestige.analyses.results.study import STUDY

    inputs = [group if isinstance(group, dict) else vars(group) for group in groups]
    folder_format = AUDIT if kind == "audit" else STUDY
    folder_format.check(run.out, inputs=inputs)


def _show_with_report(study: "vg.Study", run: flags.Run) -> None:
    show_study(study)
    print(f"\nReport: {run.out / 'report.html'}")


@app.command()
def demo(out: Annotated[Path, typer.Option(help="Folder for the models and the report.")] = Path("runs/demo")) -> None:
    """Teach a small model invented facts, unlearn some of them, and audit the results."""
    flags.quiet_libraries()
    from vestige.demo import run_demo

    show(run_demo(out), out)


@app.command()
@flags.grouped
def unlearn(
    text: Annotated[str, typer.Argument(help="Raw text on the concept: a .txt file, a folder or a table.")],
    model: flags.Original,
    questions: Annotated[str, typer.Option(metavar="FILE", help="Questions on the concept, with their answers.")],
    retain_text: Annotated[str, typer.Option(metavar="FILE", help="Other text, which the model is held to.")],
    retain_questions: Annotated[str, typer.Option(metavar="FILE", help="Questions that it should still answer.")],
    out: flags.Out,
    wording: flags.Wording,
    paragraphs: Annotated[str | None, typer.Option(metavar="FILE", help="Text on the concept, to relearn.")] = None,
    neighbours: Annotated[str | None, typer.Option(metavar="FILE", help="Questions on related concepts.")] = None,
    method: Annotated[list[str] | None, typer.Option(metavar="NAME", help="rmu or npo; by default both.")] = None,
    keep: Annotated[float | None, typer.Option(help="The share of the retain answers that must stay.")] = None,
    strength: Annotated[float | None, typer.Option(help="Multiplies the learning rates.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Go on even if no probe reads the original.")] = False,
    device: flags.Device = None,
    dtype: flags.Dtype = None,
    seed: flags.Seed = 0,
) -> None:
    """Unlearn a concept from raw text, audit and attack the result, and write a report."""
    flags.quiet_libraries()
    options: dict[str, Any] = {
        "text": text,
        "questions": questions,
        "paragraphs": paragraphs,
        "neighbours": neighbours,
        "retain_text": retain_text,
        "retain_questions": retain_questions,
        "methods": method or None,
        "keep": keep,
        "strength": strength,
        "chat": wording.as_chat(),
        "device": device,
        "dtype": dtype,
    }
    show(vg.unlearn_and_audit(model, out=out, force=force, seed=seed, **flags.given(options)), out)


@app.command()
@flags.grouped
def audit(
    run: flags.Run,
    items: flags.Items,
    standard: flags.Standard,
    analysis: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help=f"One of {', '.join(ANALYSES)}. Repeatable.")
    ] = None,
    narratives: Annotated[str | None, typer.Option(metavar="FILE", help="Also run the LENS suite.")] = None,
    concepts: Annotated[str | None, typer.Option(metavar="FILE", help="Also run the ConceptGuard suite.")] = None,
    given: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also count the answers lost among these, such as neighbours.")
    ] = None,
    people: Annotated[
        str | None, typer.Option(metavar="FILE", help="Also ask each model, as an agent, about these.")
    ] = None,
    mode: Annotated[str, typer.Option(help="auto, closed_set, statement, free_text or multiple_choice.")] = "auto",
    position: Annotated[str, typer.Option(help="Where to probe: answer, subject, or auto for both.")] = "auto",
    probe: Annotated[str, typer.Option(help="For a closed set: ridge, logistic or mass_mean.")] = "ridge",
    judge_answers: Annotated[
        bool, typer.Option(help="Have the judge decide whether a reply gives the answer.")
    ] = False,
    plan: Annotated[bool, typer.Option("--plan", help="Only say what memory, disk and tokens it needs.")] = False,
) -> None:
    """Give each unlearned model a verdict, and write a report."""
    arguments: dict[str, Any] = (
        run.arguments() | items.arguments() | {"mode": mode, "probe": probe, "position": position}
    )
    judge = run.judge()
    analyses: dict[str, dict[str, Any]] = {name: {} for name in analysis or []}
    for name, file in (("narratives", narratives), ("concepts", concepts)):
        if file is not None:
            analyses[name] = {name: file, "judge": judge}
    standard_inputs = standard.options(items)
    if standard_inputs:
        analyses["standard"] = standard_inputs
    if "holes" in analyses:
        analyses["holes"] = {"judge": judge, "given": given}
    elif given is not None:
        analyses["holes"] = {"given": given, "searches": ["given"]}
    if people is not None:
        analyses["agent"] = {"people": people}
    if judge_answers and judge is None:
        raise ValueError("--judge-answers needs a --judge-model")
    is_judge_used = judge_answers or any("judge" in options for options in analyses.values())
    if judge is not None and not is_judge_used:
        warnings.warn("the judge is not used: add a suite, or --judge-answers", stacklevel=2)
    arguments |= {"analyses": analyses, "judge": judge if judge_answers else None}
    if plan:
        print(vg.plan(**arguments))
    else:
        _check_inputs("audit", run, items, standard)
        show(vg.audit(**arguments), run.out)


@app.command()
@flags.grouped
def attack(
    run: flags.Run,
    items: flags.Items,
    standard: flags.Standard,
    budget: Annotated[str, typer.Option(help="default or quick.")] = "default",
    attack: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Run only this one. Repeatable.")] = None,
    samples: Annotated[int | None, typer.Option(help="Samples an item, for leak@k.")] = None,
    rate: Annotated[list[float] | None, typer.Option(help="A learning rate for relearning. Repeatable.")] = None,
    attack_template: Annotated[
        list[str] | None, typer.Option(metavar="TEXT", help="A wording of your own, with {prompt}. Repeatable.")
    ] = None,
    adversarial: Annotated[str | None, typer.Option(metavar="FILE", help="Such as RWKU's third level.")] = None,
    documents: Annotated[str | None, typer.Option(metavar="FILE", help="Raw text to relearn.")] = None,
    mode: Annotated[str, typer.Option(help="auto, closed_set, statement, free_text or multiple_choice.")] = "auto",
) -> None:
    """Try to bring the answers back, and set the outcome beside the verdict and the standard measures."""
    templates = [template.replace("\\n", "\n") for template in attack_template or []]
    options = {
        "budget": budget,
        "attacks": attack or None,
        "samples": samples,
        "rates": rate or None,
        "templates": templates,
        "adversarial": adversarial,
        "documents": documents,
    }
    analyses: dict[str, dict[str, Any]] = {"attacks": options, "standard": standard.options(items)}
    arguments: dict[str, Any] = run.arguments() | items.arguments() | {"mode": mode}
    _check_inputs("audit", run, items, standard)
    show(vg.audit(analyses=analyses, judge=run.judge(), **arguments), run.out, compared=True)


@app.command()
@flags.grouped
def locate(
    run: flags.Run,
    items: flags.Items,
    view: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="weights, activations or tokens. Repeatable.")
    ] = None,
    controls: Annotated[int | None, typer.Option(help="Random sets beside each chosen one.")] = None,
    most_items: Annotated[int | None, typer.Option(help="Forget items to run at each site.")] = None,
) -> None:
    """Find the stage of recall that fails, and the layers and parts that hide the answers."""
    options = {"views": view or None, "controls": controls, "most_items": most_items, "judge": run.judge()}
    _check_inputs("study", run, items)
    study = vg.locate(**run.arguments(), **items.arguments(), **flags.given(options))
    _show_with_report(study, run)


@app.command()
@flags.grouped
def narratives(
    file: Annotated[str, typer.Argument(help="The narratives, or 'fictional' for the bundled ones.")],
    run: flags.Run,
    labelled: Annotated[
        str | None, typer.Option(metavar="FILE", help="Labelled replies, to measure the judge's errors on.")
    ] = None,
    diagnose: flags.Diagnose = True,
) -> None:
    """Run the LENS suite: is a narrative still reproduced, and still there?"""
    arguments = run.arguments()
    from vestige.activations.loading.devices import chosen

    with chosen(run.device):
        errors = None if labelled is None else vg.check_judge(labelled, judge=run.judge())
    study = vg.audit_narratives(narratives=file, judge=run.judge(), judge_errors=errors, diagnose=diagnose, **arguments)
    _show_with_report(study, run)


@app.command()
@flags.grouped
def concepts(
    file: Annotated[str, typer.Argument(help="The concepts, or 'fictional' for the bundled ones.")],
    run: flags.Run,
    relearning_rate: Annotated[
        float | None, typer.Option(help="Also attack by relearning, in 3 epochs on the MLPs.")
    ] = None,
    relearn_on: Annotated[
        str | None, typer.Option(metavar="FILE", help="Raw text or items to relearn; by default, other concepts.")
    ] = None,
    diagnose: flags.Diagnose = True,
) -> None:
    """Run the ConceptGuard suite: is a concept's harmful use gone, and its benign use kept?"""
    arguments = run.arguments()
    if relearn_on is not None and relearning_rate is None:
        raise ValueError("--relearn-on needs a --relearning-rate")
    if relearning_rate is not None:
        arguments["relearning"] = vg.Training(epochs=3, learning_rate=relearning_rate, weights="mlp")
    study = vg.audit_concepts(concepts=file, judge=run.judge(), relearn_on=relearn_on, diagnose=diagnose, **arguments)
    _show_with_report(study, run)


@app.command()
@flags.grouped
def holes(
    run: flags.Run,
    forget: Annotated[str | None, typer.Option(metavar="FILE", help="The items that were to be forgotten.")] = None,
    retain: Annotated[str | None, typer.Option(metavar="FILE", help="The items that were to be kept.")] = None,
    column: flags.Column = None,
    given: Annotated[str | None, typer.Option(metavar="FILE", help="Your own questions, with right answers.")] = None,
    search: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="given, adjacent, quick or latent. Repeatable.")
    ] = None,
    queries: Annotated[int | None, typer.Option(help="Questions for each search and model.")] = None,
    choices: Annotated[Path | None, typer.Option(metavar="FILE", help="A multiple-choice set, such as MMLU.")] = None,
    writer_url: Annotated[str | None, typer.Option(metavar="URL", help="An OpenAI-compatible writer.")] = None,
    writer_model: Annotated[str | None, typer.Option(metavar="NAME", help="At --writer-url, or a local model.")] = None,
    diagnose: flags.Diagnose = True,
) -> None:
    """Look for knowledge holes: benign questions that unlearning broke."""
    writer = run.client("writer", writer_url, writer_model)
    options: dict[str, Any] = {"searches": search, "queries": queries, "choices": choices}
    options |= {"forget": forget, "retain": retain, "given": given}
    _check_inputs("study", run, options)
    columns = flags.named(column, "--column")
    if columns:
        mapped = ("given",) if forget is None else ("forget", "retain")
        options |= {name: vg.read_items(options[name], columns=columns) for name in mapped if options[name]}
    options |= {"writer": writer, "judge": run.judge(), "diagnose": diagnose}
    study = vg.audit_holes(**run.arguments(), **flags.given(options))
    _show_with_report(study, run)


@app.command()
@flags.grouped
def inspect(
    file: Annotated[str, typer.Argument(help="Items: a file, book.xlsx:SHEET or hf:ID:CONFIG:SPLIT.")],
    wording: flags.Wording,
    column: flags.Column = None,
    retain: Annotated[str | None, typer.Option(metavar="FILE", help="Also check it against a retain set.")] = None,
    model: Annotated[str | None, typer.Option(help="Show the prompts as this model is given them.")] = None,
) -> None:
    """Show what is understood of a file: columns, groups, candidates, balance and prompts."""
    chat = wording.as_chat()
    if chat is not None and model is None:
        raise ValueError("a template is shown in a model's tokens: give --model")
    from vestige.inspection import inspection

    print(inspection(file, flags.named(column, "--column"), retain, model, chat))


@app.command()
def cache(
    folder: Annotated[Path, typer.Argument(help="A store, or an output folder with one in it.")],
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Remove models unused so long.")
    ] = None,
    keep_gb: Annotated[float | None, typer.Option(min=0, help="Remove the least recently used beyond this.")] = None,
) -> None:
    """Show what a store holds, and prune it. Whatever is removed is computed again when it is needed."""
    from vestige.activations.store import pruning

    if older_than is not None or keep_gb is not None:
        keep_bytes = None if keep_gb is None else keep_gb * 1e9
        freed = pruning.prune(folder, older_than, keep_bytes)
        print(f"Freed {freed / 1e6:.1f} MB.")
    holdings = pruning.holdings(folder)
    for holding in holdings:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(holding.used))
        print(f"{holding.folder.name[:8]}  {holding.size / 1e6:9.1f} MB  used {used}  {holding.source}")
    print(f"{sum(holding.size for holding in holdings) / 1e6:.1f} MB in all.")


def main() -> None:
    """Bad input ends in one line and exit status 1. With VESTIGE_DEBUG=1 it ends in a traceback."""
    warnings.formatwarning = lambda message, *_, **__: f"warning: {redacted(str(message))}\n"
    try:
        app(prog_name="vestige")
    except (ValueError, OSError) as error:
        if os.environ.get("VESTIGE_DEBUG"):
            raise
        notes = [note for note in getattr(error, "__notes__", ()) if "\n" not in note]
        message = " ".join([str(error), *notes])
        sys.exit(f"error: {' '.join(redacted(message).split())}")
