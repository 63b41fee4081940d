"""`vlm generate`"""

import json
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import InputError
from vlm.core.sampling import SamplingParams
from vlm.core.text import decode_text


def _read_schema(given: str) -> Any:
    is_inline = given.lstrip().startswith("{")
    name = "The schema" if is_inline else f"The schema {given}"
    try:
        return json.loads(given if is_inline else decode_text(Path(given).expanduser().read_bytes()))
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"{name} is not valid JSON: {error}.") from None
    except RecursionError:
        raise InputError(f"{name} is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{name} {error}") from None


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
    if "schema" in sampling:
        sampling["schema"] = _read_schema(sampling["schema"])
    params = SamplingParams(**sampling)
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise InputError("Log-probabilities are printed only in a result row. Add --json.")
    from vlm.cli.answer import Question, answer

    answer(Question(prompt if text is None else text, images or [], detail, system, raw), params, engine, as_json)
