"""`vlm search`"""

import logging
from contextlib import closing
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import typer

from vlm.cli.console import write, write_json
from vlm.cli.job_options import ApiKey, Detail, KeepAlive, Server
from vlm.cli.options import command
from vlm.configs.settings import Settings
from vlm.core.errors import InputError, VlmError
from vlm.core.requests import ChatPrompt, Message, Pooling, Prompt, RawPrompt, Request

logger = logging.getLogger(__name__)


@command(Settings)
def search(
    engine: dict[str, Any],
    index: Annotated[Path, typer.Option(metavar="FILE", help="The output of vlm embed.")],
    phrase: Annotated[str | None, typer.Argument(metavar="PHRASE", help="What to look for.")] = None,
    image: Annotated[str | None, typer.Option("--image", "-i", metavar="IMAGE", help="Look for its like.")] = None,
    top: Annotated[int, typer.Option(min=1, metavar="N", help="How many to list.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON row for each.")] = False,
    detail: Detail = "auto",
    keep_alive: KeepAlive = None,
    server_url: Server = None,
    api_key: ApiKey = None,
) -> None:
    """List the rows of an index that are most like a phrase or a picture."""
    if bool(phrase and phrase.strip()) == bool(image):
        raise InputError('Give either a phrase or --image. Try: vlm search "a red bicycle" --index vectors.jsonl')
    from vlm.cli.target import choose_target
    from vlm.inputs.messages import read_detail
    from vlm.inputs.sources import open_media
    from vlm.runners.generate.drive import run_all
    from vlm.runners.search import nearest, read_index

    entries = read_index(index.expanduser())
    if (first := next(entries, None)) is None:
        raise InputError(f"{index} has no embeddings.")
    if not (first.model or server_url or engine.keys() & {"model", "config"}):
        raise InputError(f"{index} does not say which model made it. Name that one with --model.")
    own = {"model": first.model} if first.model and not server_url and "config" not in engine else {}
    target = choose_target(own | engine, keep_alive, server_url, api_key)
    if first.model not in (None, target.settings.model):
        logger.warning("%s was made with %s, and is searched with %s.", index, first.model, target.settings.model)
    prompt: Prompt = RawPrompt(phrase or "")
    if image:
        picture = open_media(image, target.settings, read_detail(detail))
        prompt = ChatPrompt((Message("user", (picture, "")),), add_generation_prompt=False)
    request = Request("query", prompt, pooling=Pooling("embed"))
    with closing(target.connect()) as client:
        client.check(request)
        client.start()
        (result,) = run_all(client, [request])
    if result.pooled is None:
        raise result.error or VlmError("The engine stopped before the query was embedded.")
    for row_id, score in nearest(chain([first], entries), result.pooled, top, first.model):
        write_json({"id": row_id, "score": round(score, 6)}) if as_json else write(f"{row_id}\t{score:.4f}\n")
