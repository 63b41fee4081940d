import pytest

from tests.support.server import serving
from tests.support.tiny import QWEN_TEMPLATE

TOOL_TEMPLATE = "{% if tools %}Tools: {{ tools | tojson }}\n{% endif %}" + QWEN_TEMPLATE.replace(
    "<|im_end|>", "{% for call in m.tool_calls or [] %}CALL {{ call.function | tojson }}{% endfor %}<|im_end|>"
)


@pytest.fixture(scope="package")
def server(tiny_qwen):
    with serving(tiny_qwen) as started:
        yield started


@pytest.fixture(scope="package")
def rigged(tiny_qwen):
    flags = ["--chat-template", TOOL_TEMPLATE, "--max-seqs-per-batch", 8, "--max-tokens-per-batch", 64]
    with serving(tiny_qwen, *flags, rigged=True) as started:
        yield started
