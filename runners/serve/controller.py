"""Keeps this server registered with a FastChat controller."""

import asyncio
import logging
import os

import httpx

from vlm.core.errors import summary
from vlm.runners.serve.fastchat_routes import worker_status
from vlm.runners.serve.service import Hub

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 5.0


async def stay_registered(hub: Hub, controller: str, address: str) -> None:
    interval = float(os.environ.get("FASTCHAT_WORKER_HEART_BEAT_INTERVAL", 45))
    is_registered, is_reachable = False, True
    async with httpx.AsyncClient(base_url=controller, timeout=_RETRY_SECONDS) as client:
        # There is no way to deregister: a dead engine's worker expires once its heart-beats stop.
        while not hub.has_failed():
            try:
                if is_registered:
                    beat = {"worker_name": address, "queue_length": worker_status(hub)["queue_length"]}
                    reply = await client.post("/receive_heart_beat", json=beat)
                    is_registered = bool(reply.raise_for_status().json()["exist"])
                if not is_registered:
                    entry = {"worker_name": address, "check_heart_beat": True, "worker_status": worker_status(hub)}
                    entry["multimodal"] = any(one.client.facts().image_marker is not None for one in hub.services)
                    (await client.post("/register_worker", json=entry)).raise_for_status()
                    logger.info("Registered with the controller at %s as %s.", controller, address)
                is_registered = is_reachable = True
            except (httpx.HTTPError, ValueError, KeyError, TypeError) as error:
                if is_reachable:
                    logger.warning(
                        "The controller at %s does not answer (%s). Still trying.", controller, summary(error)
                    )
                is_reachable = False
            await asyncio.sleep(interval if is_reachable else min(interval, _RETRY_SECONDS))
