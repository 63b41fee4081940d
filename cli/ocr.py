"""`vlm ocr`"""

import logging
import os
from collections import Counter
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vlm.cli.console import write
from vlm.cli.job_options import Detail, DryRun, Overwrite, Pages, RemoteFlags, job_option
from vlm.cli.options import command
from vlm.cli.sampling_files import read_sampling
from vlm.configs.settings import Settings
from vlm.core.sampling import SamplingParams
from vlm.core.text import count

logger = logging.getLogger(__name__)

_USUAL_MODEL = "granite-docling"


@command(
    SamplingParams, Settings, model=_USUAL_MODEL, temperature="0", repetition_penalty="1", loop_guard="on",
    skip_special_tokens="on, and off for DocTags", encoder_cache_size="4MiB",
)  # fmt: skip
def ocr(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    *,
    inputs: Annotated[list[str], typer.Argument(metavar="INPUT...", help="PDFs, scans, photos, folders or globs.")],
    output: Annotated[
        Path | None,
        job_option("--output", "-o", metavar="FOLDER", help="It gets a file for each document. Running again resumes."),
    ] = None,
    to: Annotated[
        Literal["markdown", "html", "json", "text"] | None, typer.Option(help="The format. Default: markdown.")
    ] = None,
    prompt: Annotated[
        str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="In place of the config's.")
    ] = None,
    report: Annotated[
        Path | None,
        job_option(metavar="FILE", help="Write a page that shows each page beside its reading and its doubts."),
    ] = None,
    no_text_layer: Annotated[
        bool, typer.Option("--no-text-layer", help="Draft no answer from the PDF's own text. It changes speed only.")
    ] = False,
    detail: Detail = "auto",
    pages: Pages = None,
    dpi: Annotated[int | None, job_option(min=10, max=1200, metavar="N", help="Default: the config's, or 150.")] = None,
    overwrite: Overwrite = False,
    dry_run: DryRun = False,
    remote: RemoteFlags,
) -> None:
    """Turn PDFs, scans and photos into Markdown, HTML, JSON or text."""
    from vlm.cli.jobs import REDO_CUT_ROWS, job_recipe, run_rows
    from vlm.cli.target import choose_target, with_small_cache
    from vlm.inputs.documents import PageChoice, parse_pages
    from vlm.inputs.rows import Reading, Row
    from vlm.runners.generate.files import Destinations, naming_write_errors
    from vlm.runners.generate.job import Job
    from vlm.runners.generate.ledger import Ledger
    from vlm.runners.generate.question import Question
    from vlm.runners.generate.report import ReportFile
    from vlm.runners.ocr.asking import Asking
    from vlm.runners.ocr.documents import find_documents
    from vlm.runners.ocr.output import DocumentFile, DocumentWriter, Place, check_recipe
    from vlm.runners.ocr.page_tasks import PageReader
    from vlm.runners.ocr.report import report_page
    from vlm.runners.ocr.writing import ENDINGS

    target = with_small_cache(choose_target(engine, remote, dry_run, _USUAL_MODEL))
    asking = replace(Asking.of(target.settings, read_sampling(sampling), prompt, dpi), drafts=not no_text_layer)
    # As the config's prompt, it is no template for a row's fields.
    target = replace(target, settings=(settings := replace(target.settings, prompt=asking.prompt)))
    question = Question(None, detail, None, False, asking.params)
    by_ending = next((name for name, ending in ENDINGS.items() if output and output.suffix.lower() == ending), None)
    place = Place(output, to or by_ending or "markdown", overwrite)
    choice = PageChoice(parse_pages(pages) if pages else (), asking.dpi)
    reading = Reading(settings, choice, is_ours=lambda path: bool(output and path.suffix in ENDINGS.values()))
    documents = find_documents(inputs, reading)
    place.check(documents, report)
    if page_file := report and ReportFile(
        report, [os.path.relpath(p, report.parent) for p in ([output] if output else inputs)], overwrite
    ):
        page_file.check()
    with naming_write_errors(output):
        if place.ledger and not dry_run:
            place.ledger.parent.mkdir(parents=True, exist_ok=True)
        with closing(Ledger(place.ledger, as_copy=dry_run)) as ledger:
            reader = PageReader(question, settings, asking)

            def is_answered(row: Row) -> bool:
                return ledger.is_done(row.id, reader.read(row, lambda *_: True).fingerprint, None)

            def check_model(afresh: bool = False) -> None:
                if output:
                    check_recipe(ledger, job_recipe(question, target), documents, place, afresh)

            for document in documents:
                if path := place.file_of(document):
                    DocumentFile(document, path, place, ledger).check(is_answered)
            check_model(afresh=overwrite)
            writer = DocumentWriter(documents, place, asking.markup, ledger, reader.sheet, write)
            job = Job(
                reader, target.connect, settings, ledger, Destinations(), None if dry_run else writer, check_model
            )
            run_rows(
                job, iter(writer.rows), sum(row.is_wanted for row in writer.rows), "Checking" if dry_run else "Pages"
            )
            closing_line = _summary(job.counts, dry_run, len(writer.doubtful))
            if page_file and not dry_run:
                about = [
                    closing_line,
                    f"Model: {settings.model}",
                    *([reading.skipped_text()] if reading.skipped else []),
                ]
                page_file.write(report_page(about, writer.doubtful_first()))
    if reading.skipped:
        logger.warning("%s", reading.skipped_text())
    if job.counts["length"] + job.counts["repetition"] and output:
        logger.warning("Some pages are cut short. %s", REDO_CUT_ROWS)
    has_failed = job.counts["failed"] or writer.problems
    advice = " --report FILE shows why." if writer.doubtful and not report else ""
    logger.log(logging.WARNING if has_failed or writer.doubtful else logging.INFO, "%s%s", closing_line, advice)
    if has_failed:
        raise typer.Exit(1)


def _summary(counts: Counter[str], dry_run: bool, doubtful: int) -> str:
    from vlm.cli.jobs import summary

    counts = counts.copy()
    for outcome in ("succeeded", "done before"):
        counts[outcome] -= (cut := counts[f"{outcome}, but cut short"])
        counts["cut short"] += cut
    doubts = f" {count(doubtful, 'page')} {'is' if doubtful == 1 else 'are'} doubtful." if doubtful else ""
    return summary(counts, dry_run, noun="page") + doubts
