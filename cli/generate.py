"""`vlm generate`"""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from vlm.cli.job_options import Detail, Effort, JobFlags, RemoteFlags, System, job_option
from vlm.cli.options import command
from vlm.cli.sampling_files import read_sampling
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.sampling import SamplingParams


@command(SamplingParams, Settings)
def generate(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    *,
    text: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The prompt. It follows any piped text.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt, as a flag.")] = None,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", "-i", metavar="IMAGE", help="A path, URL or data URI, or - for stdin. Repeatable."),
    ] = None,
    videos: Annotated[
        list[str] | None, typer.Option("--video", metavar="VIDEO", help="The same, for a video. See --fps.")
    ] = None,
    files: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="FILE", help="A PDF or a scan, with all its pages, or a text file."),
    ] = None,
    detail: Detail = "auto",
    system: System = None,
    effort: Effort = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="The prompt is formatted already, image markers included.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a result row instead of the text.")] = False,
    no_schema_prompt: Annotated[
        bool, typer.Option("--no-schema-prompt", help="Do not tell the model the schema's names and descriptions.")
    ] = False,
    job: JobFlags,
    sidecar: Annotated[
        str | None, job_option(metavar="ENDING", help="Write each answer beside its image: .txt.")
    ] = None,
    report: Annotated[Path | None, job_option(metavar="FILE", help="Write a page of thumbnails and answers.")] = None,
    expect: Annotated[
        list[str] | None,
        job_option(metavar="FIELD", help="Score the answers against this column. For a folder of files: folder."),
    ] = None,
    min_accuracy: Annotated[
        float | None, job_option(min=0, max=1, metavar="X", help="Exit 1 if less than this share is right: 0.9.")
    ] = None,
    tolerance: Annotated[
        str | None, job_option(metavar="X", help="How far an amount may be from the expected one: 0.01, or 2%.")
    ] = None,
    by: Annotated[str | None, job_option(metavar="FIELD", help="Also score each value of this column apart.")] = None,
    rows_from: Annotated[
        str | None, job_option(metavar="FIELD", help="Write a row for each item of this list in the answer.")
    ] = None,
    settings_from: Annotated[
        list[str] | None,
        job_option(metavar="FIELD", help="Take only these fields as sampling settings, or none. Repeatable."),
    ] = None,
    remote: RemoteFlags,
) -> None:
    """Answer a prompt about any number of images, or each row of an input."""
    if text is not None and prompt is not None:
        raise InputError("The prompt is given twice, as an argument and as --prompt. Each image needs its own --image.")
    if raw and system is not None:
        raise InputError("--system cannot be added to a --raw prompt. Write it into the prompt.")
    if raw and effort:
        raise InputError("--reasoning-effort is for the chat template, which a --raw prompt does not use.")
    if not expect and (min_accuracy, tolerance, by) != (None, None, None):
        raise InputError("--min-accuracy, --tolerance and --by need --expect.")
    if raw and files:
        raise InputError("--file cannot be added to a --raw prompt, which needs a marker for each image.")
    params = read_sampling(sampling)
    from vlm.cli.target import choose_target
    from vlm.runners.generate.question import Question
    from vlm.runners.generate.values import Tolerance

    columns = tuple(name.strip().lower() for name in expect or ())
    text = prompt if text is None else text
    question = Question(
        text, detail, system, raw, params, effort=effort, expect=columns, keeps_columns=job.keep_columns
    )
    question = replace(question, tolerance=Tolerance.of(tolerance or "0"), by=by and by.strip().lower())
    question = replace(question, shows_schema=not no_schema_prompt, rows_from=rows_from)
    target = partial(choose_target, engine, remote, job.dry_run)
    if job.inputs:
        if images or videos or files:
            raise InputError(
                "--image, --video and --file cannot be used with --input. Name each row's images in the input."
            )
        if question.text and os.path.isfile(question.text):  # noqa: PTH113 (it may be too long for a path)
            raise InputError(f"The prompt '{question.text}' is a file. Repeat --input for each, or quote the glob.")
        from vlm.cli.jobs import run_job

        if settings_from:
            names = (name.strip().lower() for name in settings_from)
            question = replace(question, settings_from=tuple(name for name in names if name != "none"))
        run_job(job, question, target(), sidecar, report, min_accuracy)
        return
    if any((job.output, sidecar, report, job.per, job.limit, rows_from, job.overwrite, job.dry_run)):
        raise InputError(
            "--output, --sidecar, --report, --per, --limit, --rows-from, --overwrite and --dry-run need --input."
        )
    if (job.pages or job.dpi) and not files:
        raise InputError("--pages and --dpi need --input or --file.")
    if any((expect, job.keep_columns, job.sheet, job.image_columns, settings_from)):
        raise InputError("--expect, --keep-columns, --sheet, --image-column and --settings-from need --input.")
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise InputError("Log-probabilities are printed only in a result row. Add --json.")
    from vlm.cli.answer import Attached, answer

    given = Attached(images or [], videos or [], files or [], job.encoding)
    answer(replace(question, pages=job.page_choice()), given, target(), as_json)
