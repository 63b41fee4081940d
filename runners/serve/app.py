"""Puts the routes together."""

import httpx
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from vlm.runners.serve import (
    adapter_routes,
    anthropic_routes,
    batch_routes,
    fastchat_routes,
    ocr_routes,
    ollama_routes,
    openai_routes,
    operations,
    remote_jobs,
    responses_routes,
)
from vlm.runners.serve.batches import Batches
from vlm.runners.serve.gate import Gate, gated_app
from vlm.runners.serve.service import Hub


async def create_app(hub: Hub, batches: Batches) -> tuple[ASGIApp, Gate]:
    apis = (openai_routes, responses_routes, batch_routes, anthropic_routes, ollama_routes, fastchat_routes)
    modules = (*apis, ocr_routes, adapter_routes, remote_jobs, operations)
    app, gate = gated_app([module.router for module in modules], hub.options, hub.keys)
    app.state.hub, app.state.batches = hub, batches
    # FastAPI builds its routes at the first request, which would then stall the loop.
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://vlm") as client:
        await client.get("/warm-up")
    if not hub.options.allowed_origins:
        return gate, gate
    origins = hub.options.allowed_origins
    return CORSMiddleware(
        gate, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["X-Request-Id"]
    ), gate
