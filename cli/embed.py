"""`vlm embed`"""

from typing import Annotated, Any

import typer

from vlm.cli.job_options import Detail, JobFlags, RemoteFlags
from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.requests import Pooling


@command(Settings)
def embed(
    engine: dict[str, Any],
    *,
    job: JobFlags,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="Text for every row.")] = None,
    detail: Detail = "auto",
    truncate: Annotated[bool, typer.Option("--truncate", help="Cut a text that is longer than the context.")] = False,
    remote: RemoteFlags,
) -> None:
    """Write one vector for each image, page or row, or for each chunk of a text."""
    if not job.inputs:
        raise InputError("There is no input. Try: vlm embed --input photos/ --output vectors.jsonl")
    from vlm.cli.jobs import run_job
    from vlm.cli.target import choose_target
    from vlm.runners.generate.question import Question

    kept = -1 if truncate else None
    question = Question(
        prompt, detail, None, False, pooling=Pooling("embed"), truncate=kept, keeps_columns=job.keep_columns
    )
    target = choose_target(engine, remote, job.dry_run)
    run_job(job, question, target)
