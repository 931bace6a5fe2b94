"""Options of every method that samples from the policy and scores what it wrote."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal
from urllib.parse import urlsplit

from pydantic import Field

from trunkline.config.idle import CHATS, READ_BY_A_REWARD, Condition, Conditions, if_config, if_on, if_run
from trunkline.config.options import (
    Count,
    Fraction,
    Keywords,
    Natural,
    OneOrMore,
    Options,
    Positive,
    UnsupportedOption,
    none_means,
    option,
)
from trunkline.config.training import TrainingConfig
from trunkline.config.unsupported_options import SAMPLING, TRAINING
from trunkline.config.vllm import VllmOptions
from trunkline.errors import TrunklineError, suggest
from trunkline.types import SamplingSpec


@dataclass(kw_only=True)
class TurnOptions(Options):
    """Tools and turns"""

    applies_when: ClassVar[Conditions] = if_run(
        lambda run: run.multi_turn, "there is no tool, environment or scheduler"
    )

    max_tool_calling_iterations: Natural | None = option(
        None, "Most rounds of tool calls in an episode. By default only the token limits end it."
    )
    max_turns: Count | None = option(None, "Most replies of the model in an episode.")
    completion_length_limit_scope: Literal["total", "per_round"] | None = option(
        None,
        "Whether max_completion_length bounds a whole episode, tool output included, or each reply. By default "
        "total, but per_round with a multi_turn_scheduler.",
    )
    tool_timeout: Positive | None = option(
        300.0, "Seconds for one tool call, or one call of an environment or scheduler. None waits for ever."
    )
    max_concurrent_tool_calls: Natural = option(
        32, "Most tool calls that run at once. 0 runs plain functions on the training thread, with no time limit."
    )

    @property
    def turn_limit(self) -> int | None:
        """The most replies in an episode, under both limits."""
        rounds = self.max_tool_calling_iterations
        return min(filter(None, (self.max_turns, None if rounds is None else rounds + 1)), default=None)


Text = Annotated[str, Field(min_length=1)]


@dataclass(kw_only=True)
class RewardOptions(Options):
    """Built-in rewards"""

    applies_when: ClassVar[Conditions] = READ_BY_A_REWARD

    reward_timeout: Positive | None = option(
        3600.0, "Seconds for one call of any reward, on all its completions. Then the run stops. None waits for ever."
    )
    accuracy_timeout: Positive = option(5.0, "Seconds for one symbolic comparison. A slower one counts as failed.")
    cosine_min_len_value_correct: float = option(1.0, "cosine: the score of a correct answer of no length.")
    cosine_max_len_value_correct: float = option(0.5, "cosine: the score of a correct answer of cosine_max_len.")
    cosine_min_len_value_wrong: float = option(-0.5, "cosine: the score of a wrong answer of no length.")
    cosine_max_len_value_wrong: float = option(0.0, "cosine: the score of a wrong answer of cosine_max_len.")
    cosine_max_len: Count | None = option(None, "cosine: where the curve ends. By default max_completion_length.")
    repetition_n_grams: Count = option(3, "repetition: words in an n-gram.")
    repetition_max_penalty: Annotated[float, Field(le=0)] = option(-1.0, "repetition: the score of endless repeats.")
    soft_max_length: Count | None = option(None, "soft_overlong: where it is -1. By default max_completion_length.")
    soft_cache_length: Count | None = option(None, "soft_overlong: it starts this many tokens before soft_max_length.")
    regex_pattern: Text | None = option(None, "regex: the pattern to find in a completion.")
    json_schema: Keywords = option(None, "json_schema: the JSON Schema that a completion must satisfy.")
    judge_base_url: Text | None = option(None, "judge: an OpenAI-compatible endpoint, as in http://localhost:8000/v1.")
    judge_model: Text | None = option(None, "judge: the model to ask there.")
    judge_prompt: Text | None = option(None, "judge: what to ask, with {completion}, {prompt} and any {column}.")
    judge_max_score: Positive = option(10.0, "judge: the top of its scale. The reward is its score over this.")
    judge_api_key_env: Text | None = option(None, "judge: the name of the environment variable that holds the key.")
    judge_concurrency: Count = option(8, "judge: most requests at once, in each process.")
    judge_timeout: Positive = option(60.0, "judge: seconds for one request, to the end of its reply.")
    judge_retries: Natural = option(3, "judge: further tries after a request that gave no score.")
    judge_request_kwargs: Keywords = option(None, "judge: more fields of the request, such as reasoning_effort.")

    def conflicts(self) -> Iterator[str]:
        """These messages quote no value, since a value that is wrong here may well be a key."""
        yield from super().conflicts()
        if self.judge_api_key_env and not re.fullmatch(r"[A-Z_][A-Z0-9_]*", self.judge_api_key_env):
            yield "judge_api_key_env must name an environment variable, in capitals. It is never the key itself."
        if self.judge_base_url and not _is_plain_url(self.judge_base_url):
            yield (
                "judge_base_url must look like https://host/v1, with no user, password or query. "
                "For a key, use judge_api_key_env."
            )
        for name in sorted({"model", "messages", "stream", "n"} & set(self.judge_request_kwargs or ())):
            yield f"judge_request_kwargs cannot hold {name!r}: the judge sets it."


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        located = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return located and "@" not in parts.netloc and not re.search(r"[?#\s]", url)


# What `generation_kwargs` may hold, and the field that each one overrides.
_GENERATION_KWARGS = {
    **{name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "stop_strings")},
    **{name: name for name in ("min_new_tokens", "suppress_tokens", "stop_token_ids")},
    "max_new_tokens": "max_completion_length",
    "eos_token_id": "stop_token_ids",
    "stop": "stop_strings",
}
_GENERATION_FIXED = {"do_sample": True, "num_beams": 1}
_GENERATION_NO_EFFECT = {"pad_token_id", "bos_token_id", "use_cache", "cache_implementation"}
_WHOLE_CACHE = "the sampler's cache keeps the model's precision; bound it with max_cache_tokens"

_NOT_OVERRIDDEN = Condition(
    lambda c, run, name: name not in map(_GENERATION_KWARGS.get, c.generation_kwargs or ()),
    "generation_kwargs takes precedence",
)
# A temperature of 0 asks for greedy decoding, and is then stored as 1.
_DRAWS = (
    Condition(
        lambda c, run, name: not getattr(c, "greedy", False) or (name == "temperature" and c.temperature == 1),
        "decoding is greedy",
    ),
)
_PRINTS = if_on("log_completions")


@dataclass(kw_only=True)
class SamplingOptions(Options):
    """Sampling"""

    aliases: ClassVar[dict[str, str]] = {"max_new_tokens": "max_completion_length", "stop_sequences": "stop_strings"}
    refused_values: ClassVar[dict[str, dict[str, str]]] = {
        "max_completion_length": {"None": "the sampler plans its cache from a limit; give one, such as 1024"}
    }
    applies_when: ClassVar[Conditions] = (_NOT_OVERRIDDEN,)

    max_completion_length: Count = option(512, "Most tokens in a completion.")
    temperature: Positive = option(1.0, "Divides the logits, in sampling and in the loss.", when=_DRAWS)
    top_k: Annotated[int, Field(ge=-1)] | None = option(
        0, "Draw among this many likeliest tokens. 0 turns it off.", when=_DRAWS
    )
    top_p: Annotated[float, Field(gt=0, le=1), none_means(1.0)] = option(
        1.0, "Draw among the likeliest tokens that hold this mass.", when=_DRAWS
    )
    min_p: Fraction | None = option(None, "Leave out tokens less likely than this share of the likeliest.", when=_DRAWS)
    repetition_penalty: Annotated[Positive, none_means(1.0)] = option(
        1.0, "Above 1, discourages tokens of the prompt and the completion so far."
    )
    min_new_tokens: Annotated[Natural, none_means(0)] = option(0, "Nothing stops a completion before this many tokens.")
    suppress_tokens: OneOrMore[Natural] | None = option(None, "Token ids that are never drawn.")
    stop_strings: OneOrMore[Annotated[str, Field(min_length=1)]] | None = option(
        None, "A completion ends with the token that completes one of these."
    )
    stop_token_ids: OneOrMore[Natural] | None = option(None, "Ids that end a completion, beside the model's own.")
    generation_kwargs: Keywords = option(None, "The options above under generate's names. These take precedence.")
    chat_template_kwargs: Keywords = option(
        None, "Variables for the chat template, such as enable_thinking.", when=CHATS
    )
    max_cache_tokens: Count | None = option(
        None,
        "Bounds the sampler's KV cache. By default set from free memory.",
        when=if_config(lambda c: not getattr(c, "use_vllm", False), "vLLM keeps a cache of its own"),
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        for name, value in (self.generation_kwargs or {}).items():
            if name in _GENERATION_FIXED and value != _GENERATION_FIXED[name]:
                yield f"generation_kwargs[{name!r}] must be {_GENERATION_FIXED[name]}: completions are sampled."
            elif (name, value) == ("cache_implementation", "quantized"):
                yield f"generation_kwargs[{name!r}] cannot be {value!r}: {_WHOLE_CACHE}."
            elif name not in {*_GENERATION_KWARGS, *_GENERATION_FIXED, *_GENERATION_NO_EFFECT}:
                yield f"generation_kwargs[{name!r}] is not supported.{suggest(name, _GENERATION_KWARGS)}"
        if self.generation_kwargs:
            try:
                self._overridden()
            except TrunklineError as error:
                yield f"In generation_kwargs, {error}"
        elif self.min_new_tokens > self.max_completion_length:
            yield f"min_new_tokens={self.min_new_tokens} is over max_completion_length={self.max_completion_length}."

    def sampling_spec(self, model_stop_ids: Sequence[int] = ()) -> SamplingSpec:
        final = self._overridden()
        return SamplingSpec(
            max_new_tokens=final.max_completion_length,
            temperature=final.temperature,
            top_k=max(final.top_k or 0, 0),
            top_p=final.top_p,
            min_p=final.min_p or 0.0,
            repetition_penalty=final.repetition_penalty,
            min_new_tokens=final.min_new_tokens,
            suppress_ids=tuple(final.suppress_tokens or ()),
            stop_ids=tuple(dict.fromkeys([*model_stop_ids, *(final.stop_token_ids or ())])),
            stop_strings=tuple(final.stop_strings or ()),
        )

    def _overridden(self) -> "SamplingOptions":
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(SamplingOptions)}
        for name, value in (values.pop("generation_kwargs") or {}).items():
            if name in _GENERATION_KWARGS:
                values[_GENERATION_KWARGS[name]] = value
        return SamplingOptions(**values)


@dataclass(kw_only=True)
class OnlineConfig(RewardOptions, TurnOptions, SamplingOptions, VllmOptions, TrainingConfig):
    """Prompts and rewards"""

    aliases: ClassVar[dict[str, str]] = {
        "vllm_max_model_len": "vllm_max_model_length",
        "wandb_log_unique_prompts": "log_unique_prompts",
    }
    unsupported: ClassVar[dict[str, UnsupportedOption]] = TRAINING | SAMPLING
    refused_values: ClassVar[dict[str, dict[str, str]]] = {"cache_implementation": {"quantized": _WHOLE_CACHE}}
    main_metric: ClassVar[str] = "reward"

    disable_dropout: bool | None = option(
        None,
        "Dropout is always off, or sampler and trainer would disagree.",
        when=if_config(lambda c: c.disable_dropout, "dropout stays off, or sampler and trainer would disagree"),
    )
    max_prompt_length: Count | None = option(None, "Most tokens in a prompt. The model's context sets a limit anyway.")
    seq_length: Count | None = option(None, "Most tokens in a prompt and its completion together.")
    truncation_strategy: Literal["raise", "left", "right", "delete"] | None = option(
        None, "For a longer prompt. By default left if one of those two is set, and otherwise raise."
    )
    multi_turn_scheduler: Any = option(None, "An ms-swift scheduler, as a class or its name in multi_turns.")
    shuffle_dataset: bool = option(True, "Take the prompts in a new order each epoch.")
    remove_unused_columns: bool | None = option(False, "Keep the data's other columns from the rewards.")
    reward_weights: OneOrMore[float] | None = option(None, "One weight for each reward function. By default all 1.")
    max_steps_without_signal: Count | None = option(50, "Stop after this many steps in a row with no advantage.")
    log_completions: bool = option(
        False,
        "Print completions at each report. completions.jsonl has them regardless.",
        when=if_config(lambda c: c.logging_strategy != "no" or c.eval_strategy != "no", "logging_strategy is 'no'"),
    )
    num_completions_to_print: Natural | None = option(None, "How many to print. By default all.", when=_PRINTS)
    log_unique_prompts: bool = option(False, "Print one completion of each prompt.", when=_PRINTS)

    def conflicts(self) -> Iterator[str]:
        faults = list(super().conflicts())
        yield from faults
        if self.use_vllm and not self.ds3_gather_for_generation:
            yield "ds3_gather_for_generation=False does not go with use_vllm, which needs the weights whole."
        if not faults and self.use_vllm and (temperature := self.sampling_spec().temperature) > 2:
            yield f"temperature={temperature} does not go with use_vllm, since vLLM takes at most 2."
        if not faults and self.seq_length and self.seq_length <= (new := self.sampling_spec().max_new_tokens):
            yield (
                f"seq_length={self.seq_length} with max_new_tokens={new} (max_completion_length) leaves no room for a "
                "prompt. Raise the first or lower the second."
            )

    @property
    def shuffles(self) -> bool:
        return self.shuffle_dataset

    @property
    def prompt_limit(self) -> tuple[int | None, str]:
        """The most tokens that the options allow a prompt, and in words which of them says so."""
        new = self.sampling_spec().max_new_tokens
        if self.seq_length and self.seq_length - new < (self.max_prompt_length or self.seq_length):
            return (
                self.seq_length - new,
                f"the {self.seq_length - new} that seq_length={self.seq_length} leaves a prompt",
            )
        return self.max_prompt_length, f"max_prompt_length={self.max_prompt_length}"
