"""vLLM's routes that load and unload LoRA adapters."""

from pydantic import Field
from starlette.responses import PlainTextResponse, Response

from vlm.core.errors import SettingsError, shorten
from vlm.runners.protocols.schemas import Body
from vlm.runners.serve.responses import ApiError
from vlm.runners.serve.service import Call, CallDependency, new_router

router = new_router()


class AdapterName(Body):
    """The body of /v1/unload_lora_adapter."""

    lora_name: str = Field(pattern=r"^[^=\s][^=]{0,200}$")


class AdapterBody(AdapterName):
    """The body of /v1/load_lora_adapter. `model` is the base model, if the server has several."""

    lora_path: str = Field(min_length=1)
    load_inplace: bool = False


def _check_allowed(call: Call) -> None:
    if not call.hub.options.allow_runtime_lora_updating:
        raise ApiError(403, "This needs a server that was started with --allow-runtime-lora-updating.")


@router.post("/v1/load_lora_adapter")
async def load_adapter(body: AdapterBody, call: CallDependency) -> Response:
    _check_allowed(call)
    async with call.hub.adapting:
        call.model_name(body)
        name, service = body.lora_name, call.service
        if name in call.hub.names and not (body.load_inplace and name in service.adapters):
            raise ApiError(400, f"The name '{name}' is taken. load_inplace replaces an adapter.", "lora_name")
        try:
            await service.load_adapter(name, body.lora_path)
        except SettingsError as error:
            raise ApiError(400, str(error), "lora_path") from error
    return PlainTextResponse(f"The adapter '{name}' is loaded.")


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(body: AdapterName, call: CallDependency) -> Response:
    _check_allowed(call)
    async with call.hub.adapting:
        call.pick_model(name := body.lora_name)
        if not call.adapter:
            raise ApiError(404, f"There is no adapter '{shorten(name)}'.", "lora_name")
        del call.service.adapters[name]
    return PlainTextResponse(f"The adapter '{name}' is unloaded.")
