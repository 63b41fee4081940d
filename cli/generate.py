"""`vlm generate`"""

from typing import Annotated, Any, Literal

import typer

from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.sampling import SamplingParams


@command(SamplingParams, Settings)
def generate(
    engine: dict[str, Any],
    sampling: dict[str, Any],
    text: Annotated[str | None, typer.Argument(metavar="PROMPT", help="The prompt. Without one, piped stdin.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", "-p", metavar="TEXT", help="The prompt, as a flag.")] = None,
    images: Annotated[
        list[str] | None,
        typer.Option("--image", "-i", metavar="IMAGE", help="A path, URL or data URI, or - for stdin. Repeatable."),
    ] = None,
    detail: Annotated[
        Literal["low", "high", "auto"],
        typer.Option(help="low looks at a small copy of each image, and is much faster."),
    ] = "auto",
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="The prompt is formatted already, image markers included.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a result row instead of the text.")] = False,
) -> None:
    """Answer a prompt about any number of images."""
    if text is not None and prompt is not None:
        raise InputError("The prompt is given twice, as an argument and as --prompt. Each image needs its own --image.")
    if raw and system is not None:
        raise InputError("--system cannot be added to a --raw prompt. Write it into the prompt.")
    params = SamplingParams(**sampling)
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise InputError("Log-probabilities are printed only in a result row. Add --json.")
    from vlm.cli.answer import Question, answer

    answer(Question(prompt if text is None else text, images or [], detail, system, raw), params, engine, as_json)
