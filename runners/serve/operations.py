"""Health, metrics, the model list and the playground."""

import base64
import hashlib
import re
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from vlm.core.version import version
from vlm.runners.protocols.schemas import Body, Json
from vlm.runners.serve.metrics import render
from vlm.runners.serve.responses import ApiError, json_response
from vlm.runners.serve.service import CallDependency, Service, new_router

router = new_router()

_PARTS = Path(__file__).with_name("playground")
# One reply holds it all, so the page needs no other route that is open without a key.
_PAGE = re.sub(
    r"/\* (\w+\.\w+) \*/",
    lambda part: (_PARTS / part[1]).read_text(encoding="utf-8"),
    (_PARTS / "page.html").read_text(encoding="utf-8"),
)


def _page_policy() -> str:
    """The page may run its own script, and talk to this server, and nothing else."""
    (script,) = re.findall(r"<script>(.*)</script>", _PAGE, re.DOTALL)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return (
        f"default-src 'none'; script-src 'sha256-{digest}'; style-src 'unsafe-inline'; img-src data:; "
        "connect-src 'self'; frame-ancestors 'none'"
    )


@router.api_route("/", methods=["GET", "HEAD"], include_in_schema=False)
async def playground() -> Response:
    return HTMLResponse(_PAGE, headers={"Content-Security-Policy": _page_policy()})


@router.get("/health")
@router.head("/health", include_in_schema=False)
async def health(call: CallDependency) -> Response:
    if call.hub.has_failed():
        raise ApiError(503, "The engine has stopped. The server's log says why.")
    return json_response({"status": "ok"})


@router.get("/ready")
@router.head("/ready", include_in_schema=False)
async def ready(call: CallDependency) -> Response:
    """A further model loads on demand, and the others go on serving meanwhile."""
    first, *others = (service.host for service in call.hub.services)
    for host in (first, *(host for host in others if host.is_loaded)):
        if reason := host.why_not_ready():
            raise ApiError(503, f"The model {reason}.")
    return json_response({"status": "ready"})


@router.get("/metrics")
async def metrics(call: CallDependency, request: Request) -> Response:
    page = render([service.metrics for service in call.hub.services], request.app.state.statuses)
    return Response(page, media_type=CONTENT_TYPE_LATEST)


@router.get("/version")
async def show_version() -> Response:
    return json_response({"version": version()})


def _model_card(service: Service, name: str) -> Json:
    card = {"id": name, "object": "model", "created": service.started, "owned_by": "vlm"}
    parent = {"parent": service.names[0]} if name in service.adapters else {}
    return card | {"max_model_len": service.client.facts().context} | parent


@router.get("/v1/models")
async def models(call: CallDependency) -> Response:
    return json_response({"object": "list", "data": [_model_card(one, name) for name, one in call.hub.listed()]})


@router.get("/v1/models/{name:path}")
async def model(name: str, call: CallDependency) -> Response:
    name = call.model_name(Body(model=name))
    return json_response(_model_card(call.service, name))


@router.get("/v1/billing/usage", include_in_schema=False)
@router.get("/v1/dashboard/billing/usage", include_in_schema=False)
async def billing() -> Response:
    """Reports no usage, for the chat front ends that ask before they connect."""
    return json_response({"total_usage": 0})
