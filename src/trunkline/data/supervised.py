"""One row to the samples that supervised training sees, within the length limit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from trunkline.data.chat.branch import Uncut
from trunkline.data.layouts.columns import TOKENS
from trunkline.data.layouts.tokens import IGNORED
from trunkline.data.render import Renderer
from trunkline.data.rows import Row
from trunkline.data.tally import Encoded, Outcome
from trunkline.data.truncate import cut_samples, first_target, length_of, pieces_of
from trunkline.errors import TrunklineError, counted
from trunkline.types import Sample

Example = list[Sample]  # one row; several samples where a template rewrites history


@dataclass(frozen=True)
class Recipe:
    """Every option that changes a row's tokens, and so the key of the cache."""

    max_length: int | None = None
    max_prompt_length: int | None = None
    keep_end: bool = False
    split: bool = False  # a long row becomes several examples, and loses nothing
    completion_only: bool | None = None
    assistant_only: bool = False
    eos: bool = True  # close plain text with one
    context: int | None = None  # the model's
    vocabulary: int | None = None


def encode(row: Row, renderer: Renderer, recipe: Recipe) -> Encoded[Example]:
    encoded, unknown = _within_limit(row, renderer, recipe), renderer.unknown_id
    if unknown is not None and any(unknown in sample.target_ids for example in encoded.items for sample in example):
        return replace(encoded, unknown=True)
    return encoded


def _within_limit(row: Row, renderer: Renderer, recipe: Recipe) -> Encoded[Example]:
    whole = _render(row.values, renderer, recipe)
    length = max(map(length_of, whole), default=0)
    whole = [sample for sample in whole if first_target(sample)]
    if not whole:
        return Encoded([], length, Outcome.NO_TARGET)
    check_context(length, recipe)
    fits = recipe.max_length is None or length <= recipe.max_length
    if recipe.max_length and not fits and recipe.split and renderer.decoder_start is None:
        pieces = [piece for sample in whole for piece in pieces_of(sample, recipe.max_length)]
        check_ids(pieces, recipe)
        return Encoded([[piece] for piece in pieces], length, Outcome.SPLIT)
    cut = cut_samples(whole, recipe.max_length, recipe.keep_end)
    check_ids(cut, recipe)
    if not cut:
        return Encoded([], length, Outcome.TOO_LONG)
    return Encoded([cut], length, Outcome.WHOLE if fits else Outcome.CUT)


def check_context(length: int, recipe: Recipe) -> None:
    if recipe.context and min(length, recipe.max_length or length) > recipe.context:
        raise TrunklineError(
            f"it has {length} tokens, and the model's context is {recipe.context}. Set "
            f"max_length to {recipe.context} or less"
        )


def check_ids(samples: list[Sample], recipe: Recipe) -> None:
    for sample in samples:
        parts = (sample.ids, sample.source_ids, sample.labels)
        check_vocabulary(max(int(ids.max()) for ids in parts if ids is not None), recipe.vocabulary)


def check_vocabulary(token: int, vocabulary: int | None) -> None:
    if vocabulary and token >= vocabulary:
        raise TrunklineError(
            f"it holds token id {token}, and the model's vocabulary has {vocabulary}. After adding tokens, call "
            "model.resize_token_embeddings"
        )


def _render(values: dict[str, Any], renderer: Renderer, recipe: Recipe) -> Sequence[Uncut]:
    if "input_ids" in values:
        return _tokenised(values, renderer.decoder_start, recipe)
    paired = "prompt" in values and "completion" in values
    if recipe.completion_only and not paired:
        raise TrunklineError(
            "completion_only_loss=True needs a prompt and a completion, and this row is one piece. For chats, use "
            "assistant_only_loss"
        )
    first = values["prompt"] if paired else values["messages"] if "messages" in values else values["text"]
    if isinstance(first, str):
        if recipe.assistant_only:
            raise TrunklineError("assistant_only_loss=True needs chats, and this row is plain text")
        if not paired:
            return [renderer.document(first, eos=recipe.eos)] if first else []
        train_prompt = recipe.completion_only is False
        return [renderer.continuation(first, values["completion"], train_prompt=train_prompt, eos=recipe.eos)]
    return renderer.uncut_chat(
        first + values["completion"] if paired else first,
        start=len(first) if paired and recipe.completion_only is not False else 0,
        train="assistant" if recipe.assistant_only else "all",
        tools=values.get("tools"),
        template_kwargs=values.get("chat_template_kwargs"),
    )


def _tokenised(values: dict[str, Any], decoder_start: int | None, recipe: Recipe) -> list[Sample]:
    """transformers' convention: `labels` are aligned with `input_ids` and unshifted, or are a decoder's output."""
    columns = {name: np.array(values[name], np.int64) for name in TOKENS if name in values}
    ids, labels = columns["input_ids"], columns.get("labels")
    real = columns.get("attention_mask", np.ones_like(ids)) != 0
    if not real.any():
        return []
    if decoder_start is not None:
        if labels is None:
            raise TrunklineError("an encoder-decoder needs labels beside input_ids")
        output = labels[: np.flatnonzero(labels != IGNORED).max(initial=-1) + 1]
        if (output == IGNORED).any():
            raise TrunklineError("an encoder-decoder reads its labels as input, so -100 may only pad their end")
        return [Sample.of([decoder_start], output, source_ids=ids[real])]

    trained = np.ones(len(ids), dtype=bool)
    if labels is not None:
        if len(labels) != len(ids):
            raise TrunklineError(f"labels has {counted(len(labels), 'entry', 'entries')} for {len(ids)} input_ids")
        trained = labels != IGNORED
        labels = np.where(trained, labels, ids)[real]
    else:
        wanted = {"completion_mask": recipe.completion_only, "assistant_masks": recipe.assistant_only or None}
        for name, asked in wanted.items():
            if asked is not False and name in columns:
                trained &= columns[name] != 0
            elif asked:
                raise TrunklineError(f"the row is tokenised, and has neither labels nor {name} to say what to train")
    weights = trained[real].astype(np.float32)
    weights[0] = 0
    return [Sample(ids[real], weights, labels=None if labels is None or (labels == ids[real]).all() else labels)]
