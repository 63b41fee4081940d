"""Runs the app under uvicorn until a signal, which gives the running requests some time to finish."""

import asyncio
import logging
import math
import socket
import sys
from collections.abc import Sequence

import uvicorn

from vlm.configs.server import ServerSettings
from vlm.runners.serve.app import create_app
from vlm.runners.serve.batches import Batches
from vlm.runners.serve.controller import stay_registered
from vlm.runners.serve.gate import Gate
from vlm.runners.serve.keys import ApiKey
from vlm.runners.serve.listening import base_url
from vlm.runners.serve.service import Hub, Served

logger = logging.getLogger(__name__)

_EVERY_ADDRESS = ("0.0.0.0", "::", "[::]")
_LAST_WORDS_SECONDS = 3  # for errors to reach their clients
_KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that they never write to a closed one


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, gate: Gate, seconds: float) -> None:
        super().__init__(config)
        self._gate, self._seconds = gate, seconds

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logger.info("Shutting down. Requests have %g s to finish.", self._seconds)
        self._gate.drain(self._seconds)
        await super().shutdown(sockets)


def run_server(
    models: Sequence[Served], options: ServerSettings, keys: Sequence[ApiKey], listener: socket.socket
) -> None:
    if options.log_level != "info":
        logging.getLogger("vlm").setLevel(options.log_level.upper())
    # The loop gives up the GIL at every socket call, and each thread that decodes an image may then keep it this long.
    sys.setswitchinterval(0.0005)
    asyncio.run(_serve(Hub(models, options, keys), listener))


async def _serve(hub: Hub, listener: socket.socket) -> None:
    options, batches = hub.options, Batches(hub)
    app, gate = await create_app(hub, batches)
    config = uvicorn.Config(
        app,
        log_config=None,
        access_log=False,
        lifespan="off",
        ws="none",
        root_path=options.root_path or "",
        ssl_certfile=options.ssl_certfile,
        ssl_keyfile=options.ssl_keyfile,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=math.ceil(options.shutdown_timeout) + _LAST_WORDS_SECONDS,
    )
    # The probes are answered while the model loads. Other requests wait for it.
    loading = asyncio.create_task(hub.services[0].host.load())
    serving = asyncio.create_task(_Server(config, gate, options.shutdown_timeout).serve([listener]))
    await asyncio.wait((loading, serving), return_when=asyncio.FIRST_COMPLETED)
    if serving.done():
        return serving.result()
    loading.result()
    chores = []
    if options.unload_timer:
        chores.append(asyncio.create_task(hub.memory.unload_when_idle(options.unload_timer)))
    if options.controller_address and options.register:
        host = socket.gethostname() if options.host in _EVERY_ADDRESS else options.host
        address = options.worker_address or base_url(listener, options, host)
        chores.append(asyncio.create_task(stay_registered(hub, options.controller_address, address)))
    elif options.worker_address and options.register:
        logger.warning("worker_address has no effect without controller_address.")
    if options.host in _EVERY_ADDRESS and not hub.keys and not options.uds:
        logger.warning("Anyone who can reach this port can use the server. --api-key asks for a key.")
    batches.resume()
    logger.info("Serving on %s", options.uds or base_url(listener, options, options.host))
    return await serving
