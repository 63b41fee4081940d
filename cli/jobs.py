"""Runs `vlm generate --input` and `vlm embed`, and says how they went."""

import logging
import sqlite3
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from vlm.cli.console import write_json
from vlm.cli.target import Target, with_small_cache
from vlm.core.errors import VlmError
from vlm.core.sampling import resolve_sampling
from vlm.core.text import count
from vlm.inputs.documents import PageChoice, parse_pages
from vlm.inputs.rows import Reading, is_table, read_rows
from vlm.runners.generate.fields import named_fields
from vlm.runners.generate.files import Destinations, OutputFile, ledger_path, replace_file, why_unwritable
from vlm.runners.generate.formats import public_row, report_page
from vlm.runners.generate.job import Job
from vlm.runners.generate.ledger import Ledger
from vlm.runners.generate.progress import JobProgress
from vlm.runners.generate.question import Question
from vlm.runners.generate.recipe import engine_recipe, recipe_of
from vlm.runners.generate.tasks import TaskReader

logger = logging.getLogger(__name__)


def run_job(
    inputs: Sequence[str],
    question: Question,
    target: Target,
    to: Destinations,
    pages: str | None,
    dpi: int | None,
    encoding: str | None,
    dry_run: bool,
) -> None:
    settings, question = target.settings, replace(question, frames=target.frames)
    if not question.pooling:
        if "loop_guard" not in settings.sampling | question.params.given():
            question.params.loop_guard = True
        resolve_sampling(question.params, settings.sampling, {})
    to.check(inputs)
    choice = PageChoice(parse_pages(pages) if pages else (), dpi or PageChoice.dpi)
    reading = Reading(settings, choice, encoding, named_fields(question.text), to.is_own)
    # A first pass finds what is wrong with a whole input before anything is written. A pipe can be read only once.
    is_piped = any(given == "-" or Path(given).is_fifo() for given in inputs)
    total = None if is_piped else sum(1 for _ in read_rows(inputs, reading))
    try:
        counts = _run(inputs, reading, total, question, target, to, dry_run)
    except (OSError, sqlite3.Error) as error:
        place = getattr(error, "filename", None) or to.output or "the results"
        resume = " Run the same command again to carry on." if to.output else ""
        raise VlmError(f"Cannot write {place}: {why_unwritable(error, to.output)}.{resume}") from error
    if reading.skipped:
        logger.warning("%s", reading.skipped_text())
    if counts["length"] or counts["repetition"]:
        cut, loops = count(counts["length"], "answer"), counts["repetition"]
        logger.warning("%s reached max_tokens or the end of the context, and %d ended in a loop.", cut, loops)
    logger.log(logging.WARNING if counts["failed"] else logging.INFO, "%s", _summary(counts, dry_run))
    if counts["failed"]:
        raise typer.Exit(1)


def _recipe(question: Question, target: Target) -> dict[str, Any]:
    return recipe_of(question, target.settings, target.recipe or engine_recipe(target.settings))


def _as_started(target: Target, question: Question, earlier: dict[str, Any] | None) -> Target:
    """Lets a job that began without the model's shipped config go on without it."""
    if earlier and target.without_config and _recipe(question, target) != earlier:
        plain = target.without_config()
        if _recipe(question, plain) == earlier:
            logger.info("This job began without the config %s, and goes on without it.", target.settings.config)
            return plain
    return target


def _run(
    inputs: Sequence[str],
    reading: Reading,
    total: int | None,
    question: Question,
    target: Target,
    to: Destinations,
    dry_run: bool,
) -> Counter[str]:
    with ExitStack() as stack:
        keeps_output = to.output if not dry_run else None
        ledger = stack.enter_context(closing(Ledger(keeps_output and ledger_path(keeps_output))))
        if keeps_output and keeps_output.exists() and not to.overwrite:
            target = _as_started(target, question, ledger.fact("recipe"))
        if not any(map(is_table, inputs)):
            target = with_small_cache(target)
        settings = target.settings
        file = keeps_output and stack.enter_context(
            closing(OutputFile(keeps_output, ledger, _recipe(question, target), to.overwrite))
        )
        job = Job(
            TaskReader(question, settings, with_thumbnails=bool(to.report) and not dry_run),
            target.connect,
            settings,
            ledger,
            Destinations() if dry_run else to,
            None if dry_run else file or (lambda row: write_json(public_row(row))),
        )
        try:
            with JobProgress(total, "Checking" if dry_run else "Rows") as progress:
                job.run(read_rows(inputs, reading), progress)
        except Exception:  # not an interrupt, which must not wait for the step to end
            job.close()
            raise
        job.close()
        if file:
            file.finish()
            if gone := ledger.unseen():
                logger.warning("The output leaves out %s no longer in the input.", count(gone, "earlier row"))
        if to.report and not dry_run:
            replace_file(to.report, report_page(_summary(job.counts, False), ledger.in_order(errors_first=True)))
        return job.counts


def _summary(counts: Counter[str], dry_run: bool) -> str:
    names = {"succeeded": "can run" if dry_run else "succeeded", "done before": "done before", "failed": "failed"}
    parts = [f"{counts[outcome]:,} {name}" for outcome, name in names.items() if counts[outcome]]
    return f"{count(counts['rows'], 'row')}: {', '.join(parts)}."
