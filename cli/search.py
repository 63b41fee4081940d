"""`vlm search`"""

import logging
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from vlm.cli.console import write, write_json
from vlm.cli.job_options import Detail, RemoteFlags
from vlm.cli.options import command
from vlm.cli.target import Target, choose_target
from vlm.configs.loader import NO_CONFIG
from vlm.configs.settings import FRAME_SETTINGS, Settings
from vlm.core.errors import InputError, shorten
from vlm.core.requests import ChatPrompt, Message, Pooling, RawPrompt, Request
from vlm.core.sampling import SamplingParams

logger = logging.getLogger(__name__)


_USUAL_TOP, _PASSAGES, _RERANKED, _SHOWN_LETTERS = 10, 3, 50, 200
_answer_option = partial(typer.Option, rich_help_panel="Documents")


@command(Settings, model="the index's")
def search(
    engine: dict[str, Any],
    *,
    index: Annotated[Path, typer.Option(metavar="FILE", help="The output of vlm embed.")],
    phrase: Annotated[str | None, typer.Argument(metavar="PHRASE", help="What to look for, or a question.")] = None,
    image: Annotated[str | None, typer.Option("--image", "-i", metavar="IMAGE", help="Look for its like.")] = None,
    top: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="How many to list. Default: 10, or 3 to answer from.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON row for each.")] = False,
    rerank: Annotated[bool, _answer_option("--rerank", help="Order the best 50 with a cross-encoder.")] = False,
    reranker: Annotated[
        str | None, _answer_option(metavar="MODEL", help="That model. Default: ms-marco-minilm.")
    ] = None,
    answer: Annotated[
        str | None, _answer_option(metavar="MODEL", help="Have this model answer from the hits, and cite their pages.")
    ] = None,
    detail: Detail = "auto",
    remote: RemoteFlags,
) -> None:
    """List the rows of an index that are most like a phrase or a picture, or answer a question from them."""
    if bool(phrase and phrase.strip()) == bool(image):
        raise InputError('Give either a phrase or --image. Try: vlm search "a red bicycle" --index vectors.jsonl')
    reranker = reranker or ("ms-marco-minilm" if rerank else None)
    if image and (reranker or answer):
        raise InputError("--rerank and --answer need a phrase.")
    from vlm.runners.search.answering import place, reranked

    top = top or (_PASSAGES if answer else _USUAL_TOP)
    hits = _hits(index, phrase, image, detail, max(top, _RERANKED) if reranker else top, engine, remote)
    if (reranker or answer) and not all(hit.get("text") for hit in hits):
        raise InputError(
            f"--rerank and --answer need an index of text, and {index} has none. Run vlm ocr, and embed its files."
        )
    placing = {name: engine[name] for name in ("devices", "threads") if name in engine}
    if reranker:
        with closing(choose_target(placing | {"model": reranker}, remote).connect()) as client:
            client.start()
            hits = reranked(client, phrase or "", hits)[:top]
    hits = [hit | {"score": round(hit["score"], 6)} for hit in hits]
    if answer:
        return _answer(choose_target(placing | {"model": answer}, remote), phrase or "", hits, as_json)
    for hit in hits:
        text = f"\t{place(hit)}\t{shorten(' '.join(hit['text'].split()), _SHOWN_LETTERS)}" if "text" in hit else ""
        write_json(hit) if as_json else write(f"{hit['id']}\t{hit['score']:.4f}{text}\n")
    return None


def _hits(
    index: Path,
    phrase: str | None,
    image: str | None,
    detail: str,
    top: int,
    engine: dict[str, Any],
    remote: RemoteFlags,
) -> list[dict[str, Any]]:
    from vlm.runners.generate.drive import run_all
    from vlm.runners.generate.files import ledger_path
    from vlm.runners.generate.migration import recipe_of_1
    from vlm.runners.search.answering import checked
    from vlm.runners.search.matrix import open_matrix

    matrix = open_matrix(index.expanduser())
    if not (matrix.model or remote.server or engine.keys() & {"model", "config"}):
        raise InputError(f"{index} does not say which model made it. Name that one with --model.")
    made_with = matrix.made_with or recipe_of_1(ledger_path(index.expanduser()))
    target = _target(engine, matrix.model, made_with, remote)
    request = _query(phrase, image, detail, made_with, target)
    _check(index, matrix.model, made_with, target, request)
    with closing(target.connect()) as client:
        client.check(request)
        client.start()
        if target.recipe is None:  # the weights may only now have been downloaded
            _check(index, None, made_with, target, request)
        (result,) = run_all(client, [request])
    return matrix.nearest(checked(result).pooled, top)


def _answer(target: Target, question: str, hits: list[dict[str, Any]], as_json: bool) -> None:
    from vlm.core.outputs import part_thinking
    from vlm.runners.generate.drive import run_all
    from vlm.runners.search.answering import checked, place, question_request, support

    request = question_request(question, hits, SamplingParams())
    with closing(target.connect()) as client:
        client.check(request)
        client.start()
        part_thinking(result := checked(run_all(client, [request])[0]))
    cited, invented = support(question, text := result.outputs[0].text.strip(), hits)
    doubts = [f"The passages do not have the answer's {', '.join(invented)}."] * bool(invented)
    doubts += ["The answer shares few words with the passages, so none is cited."] * (not cited)
    doubts += ["The answer was cut off."] * (result.outputs[0].finish_reason != "stop")
    for doubt in doubts:
        logger.warning("%s", doubt)
    if as_json:
        write_json({"answer": text, "sources": cited, "doubts": doubts, "hits": hits})
    else:
        write(
            f"{text}\n" + "\n" * bool(cited) + "".join(f"Source: {name}\n" for name in dict.fromkeys(map(place, cited)))
        )


def _target(engine: dict[str, Any], model: str | None, made_with: dict[str, Any] | None, remote: RemoteFlags) -> Target:
    """Returns an engine like the one that made the index, as far as the flags leave that open."""
    from vlm.runners.search.index import engine_keywords

    if remote.server:
        return choose_target(engine, remote, prefers=model)
    own = engine_keywords(made_with) | {"config": NO_CONFIG} if made_with else {}
    own |= {"model": model} if model else {}
    if engine.keys() & {"model", "config"}:
        own = {name: value for name, value in own.items() if name not in ("model", "revision", "config")}
    return choose_target(own | engine, remote)


def _query(
    phrase: str | None, image: str | None, detail: str, made_with: dict[str, Any] | None, target: Target
) -> Request:
    from vlm.inputs.messages import read_detail
    from vlm.inputs.sources import open_media
    from vlm.runners.generate.fields import named_fields

    pooling, made_with = Pooling("embed", config=made_with and made_with.get("pooling", {})), made_with or {}
    if not image:
        return Request("query", RawPrompt(phrase or ""), pooling=pooling)
    picture = open_media(
        image, target.settings, read_detail(made_with.get("detail", detail) if detail == "auto" else detail)
    )
    text = "" if named_fields(text := made_with.get("text", "")) else text
    prompt = ChatPrompt((Message("user", (picture, text)),), add_generation_prompt=False)
    frames = {name: made_with[name] for name in FRAME_SETTINGS if name in made_with and picture.video_format}
    return Request("query", prompt, SamplingParams(), made_with.get("mm_processor_kwargs", {}) | frames, pooling)


def _check(index: Path, model: str | None, made_with: dict[str, Any] | None, target: Target, request: Request) -> None:
    """Raises if this engine's vectors could not be compared with the index's."""
    from vlm.runners.generate.recipe import difference, engine_recipe
    from vlm.runners.search.index import query_recipe

    if not made_with:
        if model not in (None, target.settings.model):
            logger.warning("%s was made with %s, and is searched with %s.", index, model, target.settings.model)
        return
    now, has_image = dict(target.recipe or engine_recipe(target.settings)), bool(request.prompt.media)
    if "mm_processor_kwargs" in made_with:  # the request carries them
        now["mm_processor_kwargs"] = now.get("mm_processor_kwargs", {}) | made_with["mm_processor_kwargs"]
    if change := difference(query_recipe(made_with, has_image), query_recipe(now, has_image)):
        raise InputError(f"{index} was made with {change}. Search it with the same, or run vlm embed --overwrite.")
