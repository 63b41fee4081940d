"""Puts the routes together."""

import httpx
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from vlm.core.errors import VlmError
from vlm.core.version import version
from vlm.runners.serve import (
    anthropic_routes,
    batch_routes,
    fastchat_routes,
    ollama_routes,
    openai_routes,
    operations,
    remote_jobs,
    responses_routes,
)
from vlm.runners.serve.batches import Batches
from vlm.runners.serve.gate import Gate
from vlm.runners.serve.responses import handle_error
from vlm.runners.serve.service import Hub


async def create_app(hub: Hub, batches: Batches) -> ASGIApp:
    # FastAPI's own pages load their scripts from a CDN.
    app = FastAPI(title="vlm", version=version(), docs_url=None, redoc_url=None)
    app.state.hub, app.state.batches = hub, batches
    apis = (openai_routes, responses_routes, batch_routes, anthropic_routes, ollama_routes, fastchat_routes)
    for module in (*apis, remote_jobs, operations):
        app.include_router(module.router)
    for kind in (HTTPException, RequestValidationError, VlmError, Exception):
        app.add_exception_handler(kind, handle_error)
    # FastAPI builds its routes at the first request, which would then stall the loop.
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://vlm") as client:
        await client.get("/warm-up")
    gated = Gate(app, hub.options)
    if not hub.options.allowed_origins:
        return gated
    origins = hub.options.allowed_origins
    return CORSMiddleware(gated, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["X-Request-Id"])
