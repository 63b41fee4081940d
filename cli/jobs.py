"""Runs `vlm generate --input` and `vlm embed`, and says how they went."""

import logging
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from vlm.cli.console import aligned, write_json
from vlm.cli.job_options import JobFlags
from vlm.cli.target import Target, with_small_cache
from vlm.configs.settings import Settings
from vlm.core.errors import InputError, suggestion
from vlm.core.sampling import resolve_sampling
from vlm.core.text import count
from vlm.inputs.rows import Reading, Row, is_table, read_rows
from vlm.inputs.sheets import WORKBOOK_ENDINGS
from vlm.inputs.tables import TableOptions
from vlm.runners.generate.fields import named_fields
from vlm.runners.generate.files import Destinations, ledger_path, naming_write_errors
from vlm.runners.generate.formats import item_rows, public_row
from vlm.runners.generate.job import Job
from vlm.runners.generate.ledger import Ledger
from vlm.runners.generate.notes import Result
from vlm.runners.generate.output import OutputFile
from vlm.runners.generate.progress import JobProgress
from vlm.runners.generate.question import Question
from vlm.runners.generate.recipe import Recipe, difference, engine_recipe, index_fields, recipe_digest, recipe_of
from vlm.runners.generate.report import ReportFile, report_page
from vlm.runners.generate.scoring import Tally
from vlm.runners.generate.tasks import TaskReader

logger = logging.getLogger(__name__)

REDO_CUT_ROWS = "A higher --max-tokens, or --no-loop-guard, redoes just those."


def run_job(
    flags: JobFlags,
    question: Question,
    target: Target,
    sidecar: str | None = None,
    report: Path | None = None,
    min_accuracy: float | None = None,
) -> None:
    settings, question = target.settings, replace(question, frames=target.frames)
    inputs, dry_run, to = (
        flags.inputs or [],
        flags.dry_run,
        Destinations(flags.output, sidecar, report, flags.overwrite),
    )
    if not question.pooling:
        if "loop_guard" not in settings.sampling | question.params.given():
            question.params.loop_guard = True
        if not resolve_sampling(question.params, settings.sampling, {}).wants_json and len(question.expect) > 1:
            raise InputError("--expect can be repeated only with --schema, once for each field.")
        _check_rows_from(question, settings)
    to.check(inputs)
    named = named_fields(question.text).union(
        question.expect, question.settings_from or (), filter(None, [question.by])
    )
    tables = TableOptions(flags.encoding, sheet=flags.sheet, image_columns=flags.image_columns)
    tables = replace(tables, columns=named, max_image_size=settings.max_image_size)
    if tables.sheet is not None and not any(given.lower().endswith(WORKBOOK_ENDINGS) for given in inputs):
        raise InputError("--sheet needs a workbook as an --input.")
    if tables.image_columns and not any(map(is_table, inputs)):
        raise InputError("--image-column needs a table as an --input.")
    reading = Reading(
        settings, flags.page_choice(), tables, to.is_own, flags.per or ("auto" if question.pooling else "page")
    )
    question = replace(question, pages=reading.pages if flags.per == "document" else None)
    # A first pass finds what is wrong with a whole input before anything is written. A pipe can be read only once.
    is_piped = any(given == "-" or Path(given).is_fifo() for given in inputs)
    total = None if is_piped else _count_rows(read_rows(inputs, reading), question)
    with naming_write_errors(to.output):
        rows = _sample(read_rows(inputs, reading), flags.limit, total)
        counts, tally = _run(
            inputs, reading, rows, total and min(total, flags.limit or total), question, target, to, dry_run
        )
    if question.pooling and to.output and not dry_run:
        _prepare_search(to.output)
    if reading.skipped:
        logger.warning("%s", reading.skipped_text())
    if counts["length"] or counts["repetition"]:
        cut, loops = count(counts["length"], "answer"), counts["repetition"]
        remedy = f" {REDO_CUT_ROWS}" if to.output else ""
        logger.warning("%s reached max_tokens or the end of the context, and %d ended in a loop.%s", cut, loops, remedy)
    if counts["kept"]:
        logger.warning("The output keeps the earlier answers of %s that failed now.", count(counts["kept"], "row"))
    for table in tally.tables(question.by) if tally else ():
        logger.info("%s", aligned(table))
    logger.log(logging.WARNING if counts["failed"] else logging.INFO, "%s", summary(counts, dry_run, tally))
    if is_short := tally and min_accuracy is not None and not (tally.accuracy or 0) >= min_accuracy:
        logger.error("The accuracy is %.4g, which is below --min-accuracy %g.", tally.accuracy or 0, min_accuracy)
    if counts["failed"] or is_short:
        raise typer.Exit(1)


def _prepare_search(index: Path) -> None:
    """Makes a large index's matrix now, so that the first search is as quick as the next."""
    from vlm.runners.search.matrix import open_matrix

    with suppress(InputError):  # a search says why
        open_matrix(index)


def _check_rows_from(question: Question, settings: Settings) -> None:
    sampling, name = resolve_sampling(question.params, settings.sampling, {}), question.rows_from
    if name and not sampling.wants_json:
        raise InputError("--rows-from needs --schema or --json-object.")
    if name and (fields := (sampling.schema or {}).get("properties")) and name not in fields:
        raise InputError(
            f"--rows-from names '{name}', which the schema lacks{suggestion(name, fields)} It has: {', '.join(fields)}."
        )


def _sample(rows: Iterator[Row], limit: int | None, total: int | None) -> Iterator[Row]:
    """Picks rows at even steps, or from a pipe the first. The others keep any earlier answer."""
    place = 0
    for row in rows:
        if limit and not total and place == limit:
            return
        is_picked = not (limit and total) or place * limit % total < limit
        place += row.is_wanted
        yield row if is_picked else replace(row, is_wanted=False)


def _count_rows(rows: Iterable[Row], question: Question) -> int:
    """Counts the rows, and checks that each column that a flag names is in some."""
    missing = dict.fromkeys(question.settings_from or (), "--settings-from") | dict.fromkeys(
        question.expect, "--expect"
    )
    missing |= {question.by: "--by"} if question.by else {}
    total, names = 0, dict[str, None]()
    for row in rows:
        total += row.is_wanted
        if question.expect and row.is_batch:
            raise InputError("--expect cannot be used with a batch file, whose lines are answered in their own format.")
        if missing and isinstance(row.fields, dict):
            missing = {name: flag for name, flag in missing.items() if name not in row.fields}
            names = names or dict.fromkeys(row.fields)
    for name, flag in missing.items():
        known = (
            ", ".join(names) if names.keys() - {"image", "video", "folder"} else "folder, for the name of its folder"
        )
        raise InputError(f"{flag} names '{name}', which no row has{suggestion(name, names)} A row has: {known}.")
    return total


def job_recipe(question: Question, target: Target) -> Recipe:
    recipe = recipe_of(question, target.settings, target.recipe or engine_recipe(target.settings))
    return recipe | ({"schema_prompt": "on"} if question.shows_schema else {})


def _as_started(target: Target, question: Question, earlier: Recipe | None) -> Target:
    """Lets a job that began without the model's shipped config go on without it."""
    if earlier and target.without_config and difference(earlier, job_recipe(question, target)):
        plain = target.without_config()
        if not difference(earlier, job_recipe(question, plain)):
            logger.info("This job began without the config %s, and goes on without it.", target.settings.config)
            return plain
    return target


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
    rows: Iterator[Row],
    total: int | None,
    question: Question,
    target: Target,
    to: Destinations,
    dry_run: bool,
) -> tuple[Counter[str], Tally | None]:
    with ExitStack() as stack:
        # A dry run works on a copy, so that it meets what the real run would.
        ledger = stack.enter_context(closing(Ledger(to.output and ledger_path(to.output), as_copy=dry_run)))
        if to.output and to.output.exists() and not to.overwrite:
            earlier = ledger.fact("recipe") if ledger.has_answers() else None
            if earlier and "schema_prompt" not in earlier and question.shows_schema:
                question = replace(question, shows_schema=False)
                if "schema" in earlier:
                    logger.info("This job began without the schema in its prompt, and goes on without it.")
            target = _as_started(target, question, ledger.fact("recipe"))
        if not any(map(is_table, inputs)):
            target = with_small_cache(target)
        settings, added = target.settings, dict[str, Any]()
        report = _report_file(inputs, question, target, to)

        def written(row: Result) -> list[Result]:
            return item_rows(row | added, question.rows_from)

        def show(row: Result) -> None:
            for own in written(row):
                write_json(public_row(own))

        file = stack.enter_context(closing(OutputFile(to.output, ledger, to.overwrite, written))) if to.output else None

        def check_model() -> None:
            if file:
                file.check(job_recipe(question, target))
            if question.pooling:
                added.update(index_fields(ledger.fact("recipe") or job_recipe(question, target), question))

        if file:
            file.resume(job_recipe(question, target), checks_only=dry_run)
        if question.pooling:
            check_model()
        reader = TaskReader(question, settings, for_report=bool(report) and not dry_run)
        output = None if dry_run else file or show
        job = Job(reader, target.connect, settings, ledger, to, output, check_model)
        rows = (row for row in rows if row.is_wanted or ledger.answers(row.id))
        run_rows(job, rows, total, "Checking" if dry_run else "Rows")
        if file and not dry_run:
            file.finish()
            if gone := ledger.unseen():
                logger.warning("The output leaves out %s no longer in the input.", count(gone, "earlier row"))
        tally = _tally(question, target, ledger) if question.expect and not dry_run else None
        if report and not dry_run:
            about = [summary(job.counts, False, tally), f"Model: {settings.model}"]
            about += [f"System: {question.system}"] if question.system else []
            about.append(f"Prompt: {question.text or settings.prompt}")
            about += [reading.skipped_text()] if reading.skipped else []
            report.write(report_page(about, tally.tables(question.by) if tally else [], ledger.in_order))
        return job.counts, tally


def _report_file(inputs: Sequence[str], question: Question, target: Target, to: Destinations) -> ReportFile | None:
    """Returns the report, once it is known to be this job's: that of this output, or else of this very command."""
    if not to.report:
        return None
    places = [os.path.relpath(path, to.report.parent) for path in ([to.output] if to.output else inputs)]
    # Without an output, a rerun answers anew, so a model's name is enough.
    asked = None if to.output else recipe_of(question, target.settings, {"model": target.settings.model})
    report = ReportFile(to.report, (places, asked and recipe_digest(asked)), to.overwrite)
    report.check()
    return report


def _tally(question: Question, target: Target, ledger: Ledger) -> Tally:
    sampling = resolve_sampling(question.params, target.settings.sampling, {})
    blank = {"json": None} if sampling.wants_json else {}  # a failed row has none
    tally = Tally(sampling.choice, question.tolerance)
    for row, notes in ledger.in_order():
        tally.add(blank | row, notes.expected or {}, notes.group)
    return tally


def summary(counts: Counter[str], dry_run: bool, tally: Tally | None = None, noun: str = "row") -> str:
    names = {"succeeded": "can run" if dry_run else "succeeded"}
    names |= {outcome: outcome for outcome in ("done before", "cut short", "failed")}
    parts = [f"{counts[outcome]:,} {name}" for outcome, name in names.items() if counts[outcome]]
    return f"{count(counts['rows'], noun)}: {', '.join(parts)}.{f' {tally.summary()}' if tally else ''}"
