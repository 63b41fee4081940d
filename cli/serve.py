"""`vlm serve`"""

from typing import Annotated, Any

import typer

from vlm.cli.options import command
from vlm.cli.startup import heavy_imports
from vlm.configs.server import ServerSettings
from vlm.configs.settings import Settings
from vlm.core.errors import SettingsError


@command(ServerSettings, Settings)
def serve(
    engine: dict[str, Any],
    server: dict[str, Any],
    name: Annotated[str | None, typer.Argument(metavar="MODEL", help="The same as --model.")] = None,
) -> None:
    """Serve a model to OpenAI, vLLM and FastChat clients."""
    from vlm.configs.loader import load_settings
    from vlm.runners.serve.listening import check_settings, listening_socket

    if name is not None and engine.setdefault("model", name) != name:
        raise SettingsError("The model is given twice, as an argument and as --model.")
    settings = load_settings(engine, server_keywords=server)
    options = ServerSettings(**settings.server)
    check_settings(options)
    if taken := set(settings.named_adapters).intersection(options.served_model_name or [settings.model]):
        raise SettingsError(f"'{min(taken)}' names both the model and an adapter.")
    with listening_socket(options) as listener:
        with heavy_imports():
            from vlm.launch.client import open_client
            from vlm.runners.serve.server import run_server

            client = open_client(settings, will_start=True)
        client.start()
        if listener:
            run_server(client, settings, options, listener)
        client.close()
