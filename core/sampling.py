"""How a request chooses its tokens and when it stops."""

import copy
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vlm.core.errors import InputError, suggestion
from vlm.core.json_grammar import check_constrains
from vlm.core.options import options_of, unset_option
from vlm.core.values import BIASES, BOOLEAN, SCHEMA, TEXT, TEXTS, TOKEN_IDS, integer, number

_SHAPE_OF_DISTRIBUTION = ("temperature", "top_p", "top_k", "min_p")
CONSTRAINTS = ("schema", "json_object", "regex", "choice", "grammar")
CARD_FIELDS = (*_SHAPE_OF_DISTRIBUTION, "presence_penalty", "repetition_penalty")  # what a model's card recommends
SPEED_ONLY = ("prediction", "cache_salt")  # they never change an answer
# Fields of vLLM and xLLM that we accept only at the value that asks for nothing.
_NEUTRAL_ONLY: dict[str, object] = {
    "beam_width": 0,
    "echo": False,
    "is_embeddings": False,
    "num_return_sequences": 0,
    "request_id": "",
    "spaces_between_special_tokens": True,
    "use_beam_search": False,
}


@dataclass(init=False, repr=False)
class SamplingParams:
    """Sampling and stop rules, with vLLM's names. None is unset: the YAML config, the model or a default fills it."""

    max_tokens: int | None = unset_option(
        integer(1), None, "The most tokens to generate. Unset: the rest of the context.", "max_new_tokens"
    )
    temperature: float | None = unset_option(
        number(0), None, "0 is greedy. Unset: greedy, or 1 if top_p, top_k, min_p or n asks for sampling."
    )
    top_p: float | None = unset_option(
        number(0, 1, exclusive=True), 1.0, "Sample from the likeliest tokens that hold this much probability."
    )
    top_k: int | None = unset_option(integer(-1), 0, "Sample from this many tokens; 0 or -1 means all.")
    min_p: float | None = unset_option(number(0, 1), 0.0, "Drop tokens less likely than this share of the best.")
    seed: int | None = unset_option(integer(), None, "Makes sampling repeatable, whatever else is running.")
    n: int | None = unset_option(integer(1), 1, "How many answers to sample.")
    stop: list[str] | str | None = unset_option(TEXTS, [], "Text that ends the answer. Repeatable.")
    stop_token_ids: list[int] | None = unset_option(TOKEN_IDS, [], "Token ids that end the answer.")
    include_stop_str_in_output: bool | None = unset_option(BOOLEAN, False, "Keep the stop text in the answer.")
    min_tokens: int | None = unset_option(integer(0), 0, "Do not stop before this many tokens.")
    ignore_eos: bool | None = unset_option(BOOLEAN, False, "Go on past the model's end-of-answer token.")
    loop_guard: bool | None = unset_option(
        BOOLEAN, None, "End an answer that is stuck in a loop. Unset: on for jobs, and wherever max_tokens is unset."
    )
    presence_penalty: float | None = unset_option(number(-2, 2), 0.0, "Penalty on tokens already in the answer.")
    frequency_penalty: float | None = unset_option(number(-2, 2), 0.0, "Penalty for each use of a token in the answer.")
    repetition_penalty: float | None = unset_option(
        number(0, exclusive=True), 1.0, "Above 1, makes tokens of the prompt and the answer less likely."
    )
    logit_bias: dict[int, float] | None = unset_option(BIASES, {}, "Added to the logits, by token id.")
    allowed_token_ids: list[int] | None = unset_option(TOKEN_IDS, None, "The only token ids that may be generated.")
    bad_words: list[str] | None = unset_option(TEXTS, [], "A word whose tokens are never generated. Repeatable.")
    schema: dict[str, Any] | None = unset_option(
        SCHEMA,
        None,
        "Answer with JSON that fits this schema: a file, or the JSON itself.",
        "json_schema",
        "guided_json",
    )
    json_object: bool | None = unset_option(BOOLEAN, False, "Answer with any JSON object.")
    regex: str | None = unset_option(TEXT, None, "Answer with text that matches this pattern.", "guided_regex")
    choice: list[str] | None = unset_option(
        TEXTS, None, "Answer with the likeliest of these. Repeatable.", "guided_choice"
    )
    grammar: str | None = unset_option(TEXT, None, "Answer by this Lark or GBNF grammar.", "guided_grammar")
    no_repeat_ngram_size: int | None = unset_option(
        integer(0), 0, "Never write the same run of this many tokens twice."
    )
    thinking_token_budget: int | None = unset_option(
        integer(0), None, "End a thinking model's thought after this many tokens.", "thinking_budget"
    )
    prediction: str | None = unset_option(
        TEXT, None, "Text that the answer is likely to resemble; as a flag, a file. It changes speed only."
    )
    cache_salt: str | None = unset_option(TEXT, None, "Share cached prompts only with requests that have this salt.")
    logprobs: int | None = unset_option(
        integer(-1), None, "Report the log-probability of each token and of this many best ones; -1 means all."
    )
    prompt_logprobs: int | None = unset_option(integer(-1), None, "The same for the prompt's tokens.")
    skip_special_tokens: bool | None = unset_option(BOOLEAN, True, "Leave special tokens out of the text.")
    add_special_tokens: bool | None = unset_option(
        BOOLEAN, None, "Add the tokenizer's start token. Unset: yes for a raw prompt that lacks it."
    )
    detokenize: bool | None = unset_option(BOOLEAN, True, "Turn the tokens into text.")

    def __init__(self, **values: Any) -> None:
        vars(self).update(_checked(values))

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"

    def given(self) -> dict[str, Any]:
        """Returns the fields that are set, checked again because scripts assign to them."""
        return _checked(vars(self))

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


@dataclass
class StructuredOutputsParams:
    """vLLM's way to spell a constraint: SamplingParams(structured_outputs=...), or guided_decoding=..."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


GuidedDecodingParams = StructuredOutputsParams


def _constraint_fields(name: str, value: object) -> dict[str, Any]:
    fields = vars(value) if isinstance(value, StructuredOutputsParams) else value
    if not isinstance(fields, Mapping) or not set(fields) <= {"json", *CONSTRAINTS}:
        raise InputError(f"{name} must be an object with one of json, json_object, regex, choice or grammar.", name)
    return {"schema" if key == "json" else key: item for key, item in fields.items() if item is not None}


def _checked(values: Mapping[str, Any]) -> dict[str, Any]:
    options = options_of(SamplingParams)
    given = {name: value for name, value in values.items() if value is not None}
    for name, declared in options.items():
        for alias in set(declared.aliases) & set(given):
            given[name] = given.pop(alias)
    for name in {"structured_outputs", "guided_decoding"} & set(given):
        given |= _constraint_fields(name, given.pop(name))
    # xLLM and OpenAI spell a count of log-probabilities as a switch and a number.
    top_logprobs = given.pop("top_logprobs", 0)
    if given.get("logprobs") is False:
        del given["logprobs"]
    elif given.get("logprobs") is True:
        given["logprobs"] = 0
    if top_logprobs:
        given["logprobs"] = top_logprobs
    if given.pop("best_of", given.get("n", 1)) != given.get("n", 1):
        raise InputError(
            "best_of is supported only when it equals n. Ask for n answers with logprobs, and pick one.", "best_of"
        )
    checked = {}
    for name, value in given.items():
        if name in _NEUTRAL_ONLY:
            if value != _NEUTRAL_ONLY[name]:
                raise InputError(f"{name}={value!r} is not supported. Leave it out.", name)
        elif name not in options:
            raise InputError(f"Unknown sampling field '{name}'{suggestion(name, options)}", name)
        else:
            try:
                checked[name] = options[name].type.parse(value)
            except ValueError as error:
                raise InputError(f"{name} {error}.", name) from None
    if len(constraints := _constraints_in(checked)) > 1:
        raise InputError(f"{' and '.join(constraints)} cannot be used together.", constraints[0])
    if checked.get("schema"):
        check_constrains(checked["schema"])
    return checked


def _constraints_in(values: Mapping[str, Any]) -> list[str]:
    return [name for name in CONSTRAINTS if values.get(name) not in (None, False)]


@dataclass(frozen=True)
class Sampling:
    """SamplingParams with every field decided."""

    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    seed: int | None
    n: int
    stop: list[str]
    stop_token_ids: list[int]
    include_stop_str_in_output: bool
    min_tokens: int
    ignore_eos: bool
    loop_guard: bool
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: dict[int, float]
    allowed_token_ids: list[int] | None
    bad_words: list[str]
    schema: dict[str, Any] | None
    json_object: bool
    regex: str | None
    choice: list[str] | None
    grammar: str | None
    no_repeat_ngram_size: int
    thinking_token_budget: int | None
    prediction: str | None
    cache_salt: str | None
    logprobs: int | None
    prompt_logprobs: int | None
    skip_special_tokens: bool
    add_special_tokens: bool | None
    detokenize: bool

    @property
    def constraint(self) -> str | None:
        """The field that restricts the answer's form, if one does."""
        return next(iter(_constraints_in(vars(self))), None)

    @property
    def wants_json(self) -> bool:
        return self.constraint in ("schema", "json_object")


def given_sampling(given: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the model's own values, unless something has said how to sample.

    They belong together: its top_k of 1 must not cancel a caller's temperature. They are meant for free text, and
    would turn the likeliest label into a drawn one.
    """
    return dict(given) if any(name in given for name in (*_SHAPE_OF_DISTRIBUTION, "choice")) else {**model, **given}


def resolve_sampling(
    params: SamplingParams, config: Mapping[str, Any], model: Mapping[str, Any], context: int = sys.maxsize
) -> Sampling:
    """Fills the request's unset fields from the YAML config, then the model's own values, then the defaults."""
    given = params.given()
    replaced = CONSTRAINTS if _constraints_in(given) else ()
    given = given_sampling({name: value for name, value in config.items() if name not in replaced} | given, model)
    if "temperature" not in given:
        wants_sampling = any(name in given for name in _SHAPE_OF_DISTRIBUTION) or given.get("n", 1) > 1
        given["temperature"] = 1.0 if wants_sampling else 0.0
    values = {name: declared.default for name, declared in options_of(SamplingParams).items()} | given
    if "max_tokens" not in given:
        values["max_tokens"] = max(context, values["min_tokens"])
    values["loop_guard"] = given.get("loop_guard", "max_tokens" not in given)
    if values["temperature"] == 0:
        values |= {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
    else:
        values["temperature"] = max(values["temperature"], 0.01)  # smaller ones overflow the logits
    if values["seed"] == -1:
        values["seed"] = None
    sampling = Sampling(**values)
    if sampling.temperature == 0 and sampling.n > 1:
        raise InputError(f"n={sampling.n} at temperature 0 would repeat one answer. Set a temperature above 0.", "n")
    if sampling.min_tokens > sampling.max_tokens:
        raise InputError(
            f"min_tokens ({sampling.min_tokens}) is above max_tokens ({sampling.max_tokens}).", "min_tokens"
        )
    if sampling.stop and not sampling.detokenize:
        raise InputError("stop needs the text, so it cannot be used with detokenize=False.", "stop")
    if sampling.allowed_token_ids == []:
        raise InputError("allowed_token_ids is empty, so no token could be generated.", "allowed_token_ids")
    if sampling.choice == []:
        raise InputError("choice is empty, so no answer could be generated.", "choice")
    return sampling


def with_probabilities(params: SamplingParams, config: Mapping[str, Any]) -> SamplingParams:
    """Asks for the log-probabilities from which the fields of one JSON answer get their probabilities."""
    try:
        sampling = resolve_sampling(params, config, {})
    except InputError:
        return params  # the engine refuses it, with the same cause
    is_wanted = sampling.wants_json and sampling.logprobs is None and sampling.n == 1
    return SamplingParams(**params.given(), logprobs=0) if is_wanted else params
