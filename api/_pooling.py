"""The arguments and results of `LLM.embed` and `LLM.encode`, shaped like vLLM's."""

from dataclasses import dataclass
from typing import Any

from vlm.core.errors import VlmError
from vlm.core.outputs import RequestOutput
from vlm.core.requests import Pooling, pooling_task


@dataclass
class PoolingParams:
    """The options of `LLM.embed` and `LLM.encode`."""

    dimensions: int | None = None
    normalize: bool | None = None
    truncate_prompt_tokens: int | None = None

    def for_task(self, task: str) -> Pooling:
        return Pooling(pooling_task(task), self.normalize, self.dimensions)


@dataclass
class PoolingOutput:
    """One prompt's vector, or its hidden states."""

    data: Any  # a float32 tensor, [width] or [tokens, width]

    @property
    def embedding(self) -> list[float]:
        return list(self.data.tolist())


@dataclass
class PoolingRequestOutput:
    """The result of embedding or encoding one prompt."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: PoolingOutput | None  # None if it failed
    error: VlmError | None
    finished: bool = True


def pooling_output(result: RequestOutput) -> PoolingRequestOutput:
    import torch

    outputs = None if result.pooled is None else PoolingOutput(torch.from_numpy(result.pooled))
    return PoolingRequestOutput(result.request_id, result.prompt, result.prompt_token_ids, outputs, result.error)
