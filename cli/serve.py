"""`vlm serve`"""

from typing import Annotated, Any

import typer

from vlm.cli.console import log_as_server
from vlm.cli.options import command
from vlm.cli.startup import heavy_imports
from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError

_ONLY_THE_FIRST = (
    "config",
    "revision",
    "tokenizer",
    "chat_template",
    "prompt_format",
    "lora",
    "lora_modules",
    "draft_model",
)


@command(ServerSettings, Settings)
def serve(
    engine: dict[str, Any],
    server: dict[str, Any],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MODEL]...", help="The same as --model. Any after the first load on demand."),
    ] = None,
) -> None:
    """Serve models to OpenAI, Anthropic, Ollama, vLLM and FastChat clients."""
    from vlm.configs.loader import load_settings
    from vlm.runners.serve.keys import read_keys
    from vlm.runners.serve.listening import check_settings, listening_socket

    first, others = (names[0], names[1:]) if names else (None, [])
    if first is not None and engine.setdefault("model", first) != first:
        raise SettingsError("The model is given twice, as an argument and as --model.")
    shared = {name: value for name, value in engine.items() if name not in _ONLY_THE_FIRST}
    each = [load_settings(engine, server_keywords=server), *(load_settings(shared | {"model": one}) for one in others)]
    options = ServerSettings(**each[0].server)
    check_settings(options)
    served_names, keys = _served_names(names or [], each, options), read_keys(options)
    with listening_socket(options) as listener:
        log_as_server(options.log_format == "json")
        with heavy_imports():
            from vlm.frontend.client import open_client
            from vlm.runners.serve.server import run_server
            from vlm.runners.serve.service import Served

            clients = [open_client(settings, will_start=settings is each[0]) for settings in each]
        if listener:
            run_server(list(map(Served, clients, each, served_names)), options, keys, listener)
        for client in clients:
            if not listener:
                client.start()
            client.close()


def _served_names(given: list[str], each: list[Settings], options: ServerSettings) -> list[tuple[str, ...]]:
    if len(each) == 1:
        names = [options.served_model_name or (each[0].model,)]
    elif len(own := options.served_model_name or given) == len(each):
        names = [(name,) for name in own]
    else:
        raise SettingsError(f"There are {len(each)} models, so --served-model-name needs one name for each, in order.")
    taken = [name for own_names in names for name in set(own_names)]
    taken += [name for settings in each for name in settings.named_adapters]
    if repeated := [name for name in taken if taken.count(name) > 1]:
        raise SettingsError(f"'{repeated[0]}' names both the model and an adapter, or two models.")
    return names
