"""Runs `vlm generate --input` and `vlm embed`, and says how they went."""

import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from vlm.cli.console import aligned, write_json
from vlm.cli.target import Target, with_small_cache
from vlm.core.errors import InputError, suggestion
from vlm.core.sampling import resolve_sampling
from vlm.core.text import count
from vlm.inputs.documents import PageChoice, parse_pages
from vlm.inputs.rows import Reading, Row, is_table, read_rows
from vlm.runners.generate.fields import named_fields
from vlm.runners.generate.files import Destinations, OutputFile, ledger_path, naming_write_errors, replace_file, resume
from vlm.runners.generate.formats import public_row
from vlm.runners.generate.job import Job
from vlm.runners.generate.ledger import Ledger
from vlm.runners.generate.progress import JobProgress
from vlm.runners.generate.question import Question
from vlm.runners.generate.recipe import engine_recipe, recipe_of
from vlm.runners.generate.report import report_page
from vlm.runners.generate.scoring import Tally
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
    min_accuracy: float | None = None,
) -> None:
    settings, question = target.settings, replace(question, frames=target.frames)
    if not question.pooling:
        if "loop_guard" not in settings.sampling | question.params.given():
            question.params.loop_guard = True
        if not resolve_sampling(question.params, settings.sampling, {}).wants_json and len(question.expect) > 1:
            raise InputError("--expect can be repeated only with --schema, once for each field.")
    to.check(inputs)
    choice = PageChoice(parse_pages(pages) if pages else (), dpi or PageChoice.dpi)
    reading = Reading(settings, choice, encoding, named_fields(question.text).union(question.expect), to.is_own)
    # A first pass finds what is wrong with a whole input before anything is written. A pipe can be read only once.
    is_piped = any(given == "-" or Path(given).is_fifo() for given in inputs)
    total = None if is_piped else _count_rows(read_rows(inputs, reading), question.expect)
    with naming_write_errors(to.output):
        counts, tally = _run(inputs, reading, total, question, target, to, dry_run)
    if reading.skipped:
        logger.warning("%s", reading.skipped_text())
    if counts["length"] or counts["repetition"]:
        cut, loops = count(counts["length"], "answer"), counts["repetition"]
        logger.warning("%s reached max_tokens or the end of the context, and %d ended in a loop.", cut, loops)
    if tally and (table := tally.table()):
        logger.info("%s", aligned(table))
    logger.log(logging.WARNING if counts["failed"] else logging.INFO, "%s", summary(counts, dry_run, tally))
    if is_short := tally and min_accuracy is not None and not (tally.accuracy or 0) >= min_accuracy:
        logger.error("The accuracy is %.4g, which is below --min-accuracy %g.", tally.accuracy or 0, min_accuracy)
    if counts["failed"] or is_short:
        raise typer.Exit(1)


def _count_rows(rows: Iterable[Row], expect: Sequence[str]) -> int:
    """Counts the rows, and checks that each expected column is in some."""
    total, missing, names = 0, set(expect), dict[str, None]()
    for row in rows:
        total += 1
        if expect and row.is_batch:
            raise InputError("--expect cannot be used with a batch file, whose lines are answered in their own format.")
        if missing and isinstance(row.fields, dict):
            missing -= row.fields.keys()
            names = names or dict.fromkeys(row.fields)
    if missing:
        known = (
            ", ".join(names) if names.keys() - {"image", "video", "folder"} else "folder, for the name of its folder"
        )
        name = min(missing)
        raise InputError(f"--expect names '{name}', which no row has{suggestion(name, names)} A row has: {known}.")
    return total


def job_recipe(question: Question, target: Target) -> dict[str, Any]:
    return recipe_of(question, target.settings, target.recipe or engine_recipe(target.settings))


def _as_started(target: Target, question: Question, earlier: dict[str, Any] | None) -> Target:
    """Lets a job that began without the model's shipped config go on without it."""
    if earlier and target.without_config and job_recipe(question, target) != earlier:
        plain = target.without_config()
        if job_recipe(question, plain) == earlier:
            logger.info("This job began without the config %s, and goes on without it.", target.settings.config)
            return plain
    return target


def open_ledger(path: Path | None, dry_run: bool) -> Ledger:
    """A dry run works on a copy, so that it meets what the real run would."""
    return Ledger.copy_of(path) if path and dry_run else Ledger(path)


def run_rows(job: Job, rows: Iterator[Row], total: int | None, title: str) -> None:
    try:
        with JobProgress(total, title) as progress:
            job.run(rows, progress)
    except Exception:  # not an interrupt, which must not wait for the step to end
        job.close()
        raise
    job.close()


def _run(
    inputs: Sequence[str],
    reading: Reading,
    total: int | None,
    question: Question,
    target: Target,
    to: Destinations,
    dry_run: bool,
) -> tuple[Counter[str], Tally | None]:
    with ExitStack() as stack:
        ledger = stack.enter_context(closing(open_ledger(to.output and ledger_path(to.output), dry_run)))
        if to.output and to.output.exists() and not to.overwrite:
            target = _as_started(target, question, ledger.fact("recipe"))
        if not any(map(is_table, inputs)):
            target = with_small_cache(target)
        settings = target.settings
        if to.output:
            resume(to.output, ledger, job_recipe(question, target), to.overwrite)
        file = stack.enter_context(closing(OutputFile(to.output, ledger))) if to.output and not dry_run else None
        reader = TaskReader(question, settings, for_report=bool(to.report) and not dry_run)
        output = None if dry_run else file or (lambda row: write_json(public_row(row)))
        job = Job(reader, target.connect, settings, ledger, to, output)
        run_rows(job, read_rows(inputs, reading), total, "Checking" if dry_run else "Rows")
        if file:
            file.finish()
            if gone := ledger.unseen():
                logger.warning("The output leaves out %s no longer in the input.", count(gone, "earlier row"))
        tally = _tally(question, target, ledger) if question.expect and not dry_run else None
        if to.report and not dry_run:
            about = [summary(job.counts, False, tally), f"Model: {settings.model}"]
            about += [f"System: {question.system}"] if question.system else []
            about.append(f"Prompt: {question.text or settings.prompt}")
            replace_file(to.report, report_page(about, tally.table() if tally else [], ledger.in_order))
        return job.counts, tally


def _tally(question: Question, target: Target, ledger: Ledger) -> Tally:
    sampling = resolve_sampling(question.params, target.settings.sampling, {})
    blank = {"json": None} if sampling.wants_json else {}  # a failed row has none
    return Tally(sampling.choice, ((blank | row, notes.expected or {}) for row, notes in ledger.in_order()))


def summary(counts: Counter[str], dry_run: bool, tally: Tally | None = None, noun: str = "row") -> str:
    names = {"succeeded": "can run" if dry_run else "succeeded", "done before": "done before", "failed": "failed"}
    parts = [f"{counts[outcome]:,} {name}" for outcome, name in names.items() if counts[outcome]]
    return f"{count(counts['rows'], noun)}: {', '.join(parts)}.{f' {tally.summary()}' if tally else ''}"
