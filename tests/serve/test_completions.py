import pytest
import torch

from tests.support.helpers import greedy
from tests.support.reference import reference
from tests.support.server import refusal

TEXT = "A prompt that is long enough to fill two blocks."


def complete(server, prompt, **fields):
    return server.openai.completions.create(model="any", prompt=prompt, **fields)


def test_every_form_of_prompt(server, qwen_llm):
    one, two = qwen_llm.generate(["One", "Two"], greedy())
    texts, ids = [r.outputs[0].text for r in (one, two)], [one.prompt_token_ids, two.prompt_token_ids]
    for prompt, expected in [("One", texts[:1]), (["One", "Two"], texts), (ids[0], texts[:1]), (ids, texts)]:
        assert [choice.text for choice in complete(server, prompt, max_tokens=8).choices] == expected


def test_streams_join_up_to_the_whole(server):
    fields = {"max_tokens": 10, "n": 2, "seed": 1, "echo": True, "logprobs": 1}
    whole = complete(server, ["One", "Two"], **fields)
    assert [choice.text[:3] for choice in whole.choices] == ["One", "One", "Two", "Two"]
    *chunks, last = complete(server, ["One", "Two"], stream=True, stream_options={"include_usage": True}, **fields)
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(piece.text for piece in own) == choice.text
        assert [token for piece in own for token in piece.logprobs.tokens] == choice.logprobs.tokens
    assert last.usage.total_tokens == whole.usage.total_tokens


def test_echo_scores_a_text_as_transformers_does_every_time(server, tiny_qwen):
    plain = reference(tiny_qwen)
    inputs = plain.inputs(TEXT)
    with torch.inference_mode():
        logprobs = plain.model(**inputs).logits[0].log_softmax(-1)
    expected = logprobs[:-1].gather(1, inputs["input_ids"][0, 1:, None])[:, 0].tolist()
    for _ in range(2):
        answer = complete(server, TEXT, max_tokens=0, echo=True, logprobs=0)
        (choice,) = answer.choices
        assert (choice.text, "".join(choice.logprobs.tokens), answer.usage.completion_tokens) == (TEXT, TEXT, 0)
        assert choice.logprobs.token_logprobs[0] is None
        assert choice.logprobs.token_logprobs[1:] == pytest.approx(expected, abs=2e-4)
        assert choice.logprobs.text_offset == list(range(len(TEXT)))
    scores = server.ask("/v1/completions", prompt=TEXT, max_tokens=1, prompt_logprobs=0)["choices"][0][
        "prompt_logprobs"
    ]
    assert [entry["logprob"] for step in scores[1:] for entry in step.values()] == pytest.approx(expected, abs=2e-4)


def test_truncation_keeps_the_end(server):
    kept = complete(server, "x" * 3000 + "The end", max_tokens=4, extra_body={"truncate_prompt_tokens": 7})
    assert kept.choices[0].text == complete(server, "The end", max_tokens=4).choices[0].text


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": []}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": [10**6]}, "prompt"),
        ({"prompt": ["fine", "<|image_pad|>"]}, "prompt"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
    ids=str,
)
def test_refusals(server, fields, param):
    assert refusal(server.post("/v1/completions", **{"prompt": "Hi"} | fields))["param"] == param
    server.wait_until_idle()
