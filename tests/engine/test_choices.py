"""A choice scores whole labels. The expected shares come from plain transformers."""

import itertools
import json
import math

import PIL.Image
import pytest
import torch

from tests.support.helpers import ROOT, SMOLVLM, user
from tests.support.reference import reference
from vlm import LLM, SamplingParams
from vlm.inputs.samples import SAMPLE_PHOTOS


@torch.inference_mode()
def shares(model, inputs, labels):
    """Sums over every spelling of each label, followed by the end of the answer or of its line."""
    plain = reference(model)
    encode = lambda text: plain.tokenizer(text, add_special_tokens=False)["input_ids"]  # noqa: E731
    stored = plain.model.generation_config.eos_token_id
    ends = {plain.tokenizer.eos_token_id, *(stored if isinstance(stored, list) else [stored])} - {None}
    ends |= {ids[0] for ids in map(encode, ("\n", "\n\n")) if len(ids) == 1}
    opening = plain.model(**inputs, use_cache=True)
    totals = dict.fromkeys(labels, 0.0)
    for label in labels:
        cases = {label, label.lower(), label.capitalize(), label.title()}
        for parts in itertools.product(("", " "), cases, ("", ".")):
            ids = encode("".join(parts))
            later = plain.model(input_ids=torch.tensor([ids]), past_key_values=opening.past_key_values).logits[0]
            opening.past_key_values.crop(-len(ids))
            logprobs = torch.cat((opening.logits[0, -1:], later)).double().log_softmax(-1)
            totals[label] += math.exp(logprobs[range(len(ids)), ids].sum() + logprobs[-1, list(ends)].logsumexp(0))
    return {label: total / sum(totals.values()) for label, total in totals.items()}


def choose(llm, labels, **fields):
    return llm.generate("Pick one:", SamplingParams(choice=labels, **fields))[0]


@pytest.mark.parametrize("settings", [{}, {"route": "plain"}, {"async_scheduling": True, "max_seqs_per_batch": 2}])
def test_the_shares_are_those_of_transformers(tiny_text, settings):
    labels = ["ab", "a", "Cd", "x y"]
    with LLM(tiny_text, **settings) as llm:
        (answer,) = choose(llm, labels).outputs
    expected = shares(tiny_text, reference(tiny_text).inputs("Pick one:"), labels)
    assert answer.probabilities == pytest.approx(expected, abs=1e-4)
    assert list(answer.probabilities) == labels
    assert (answer.text, answer.finish_reason) == (max(expected, key=expected.get), "stop")


def test_labels_that_differ_only_in_case_stay_apart(text_llm):
    found = choose(text_llm, ["a", "A", "a"]).outputs[0].probabilities
    assert (list(found), sum(found.values())) == (["a", "A"], pytest.approx(1, abs=1e-5))
    assert min(found.values()) > 0


def test_sampling_draws_labels_by_their_shares(text_llm):
    outputs = choose(text_llm, ["a", "b", "c"], n=128, temperature=1, seed=1).outputs
    for label, share in outputs[0].probabilities.items():
        assert sum(output.text == label for output in outputs) / 128 == pytest.approx(share, abs=0.13)
    assert [one.text for one in choose(text_llm, ["a", "b", "c"], n=128, temperature=1, seed=1).outputs] == [
        one.text for one in outputs
    ]
    assert len({one.text for one in choose(text_llm, ["a", "b", "c"], n=16, top_k=1).outputs}) == 1


def test_log_probabilities_come_as_asked(text_llm):
    result = choose(text_llm, ["ab", "cd"], logprobs=2, prompt_logprobs=0)
    (answer,) = result.outputs
    assert len(result.prompt_logprobs) == len(result.prompt_token_ids)
    for token_id, entries in zip(answer.token_ids, answer.logprobs, strict=True):
        assert {entry.rank for entry in entries.values()} == {1, 2, entries[token_id].rank}


def test_rules_for_single_tokens_are_still_followed(text_llm):
    z = text_llm.get_tokenizer().encode("z")[0]
    (answer,) = choose(text_llm, ["a", "zebra"], logit_bias={z: 100}).outputs
    assert (answer.text, answer.probabilities) == ("zebra", None)
    assert choose(text_llm, ["zebra"], max_tokens=2).outputs[0].finish_reason == "length"


def test_a_thousand_labels_and_too_many(text_llm):
    labels = [f"{number:x}" for number in range(1000)]
    assert choose(text_llm, labels).outputs[0].text in labels
    with pytest.raises(ValueError, match="max_list_length"):
        choose(text_llm, list(map(str, range(3000))))


def test_a_constraint_lets_the_model_start_with_its_space(text_llm):
    space = text_llm.get_tokenizer().encode(" ")[0]
    for fields, text in (({"regex": "ab"}, "ab"), ({"schema": {"const": 1}}, "1"), ({"regex": " ?a"}, " a")):
        (answer,) = text_llm.generate("Go", SamplingParams(logit_bias={space: 100}, **fields))[0].outputs
        assert (answer.token_ids[0], answer.text) == (space, text)


LABELS = ["person", "cat", "coffee", "rocket", "motorcycle"]
QUESTION = "Classify this photo: person, cat, coffee, rocket or motorcycle."


@pytest.mark.full
def test_real_photos_get_their_labels_in_any_order_and_case(cli):
    for labels in (LABELS, [label.upper() for label in reversed(LABELS)], [label.title() for label in sorted(LABELS)]):
        flags = [f"--choice={label}" for label in labels]
        done = cli("generate", "--input", ROOT / "inputs/photos", "-p", QUESTION, "--detail", "low", *flags)
        rows = [json.loads(line) for line in done.out.splitlines()]
        assert [row["text"].lower() for row in rows] == ["person", "cat", "coffee", "rocket"]
        assert {row["text"] for row in rows} <= set(labels)
    plain, photo = reference(SMOLVLM), PIL.Image.open(SAMPLE_PHOTOS["coffee"])
    text = plain._tile_processor.apply_chat_template([user(photo, QUESTION)], add_generation_prompt=True)
    expected = shares(SMOLVLM, plain.inputs(text, [photo], do_image_splitting=False), labels)
    assert rows[2]["probabilities"] == pytest.approx(expected, abs=1e-4)
