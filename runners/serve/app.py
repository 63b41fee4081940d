"""Puts the routes together."""

import httpx
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from vlm.runners.serve import (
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
from vlm.runners.serve.gate import gated_app
from vlm.runners.serve.service import Hub


async def create_app(hub: Hub, batches: Batches) -> ASGIApp:
    apis = (openai_routes, responses_routes, batch_routes, anthropic_routes, ollama_routes, fastchat_routes)
    app, gated = gated_app([module.router for module in (*apis, ocr_routes, remote_jobs, operations)], hub.options)
    app.state.hub, app.state.batches = hub, batches
    # FastAPI builds its routes at the first request, which would then stall the loop.
    async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://vlm") as client:
        await client.get("/warm-up")
    if not hub.options.allowed_origins:
        return gated
    origins = hub.options.allowed_origins
    return CORSMiddleware(gated, origins, allow_methods=["*"], allow_headers=["*"], expose_headers=["X-Request-Id"])
