"""The template in use, kept fit for the rows that it is asked to render."""

import re
from collections.abc import Sequence, Set
from functools import cached_property
from typing import Any

from trunkline._util.notices import notice, warn
from trunkline.data.chat import probes
from trunkline.data.chat.defaults import OWN_TAGS, Fix, default_template
from trunkline.data.chat.encoder import Encoder, cuts
from trunkline.data.chat.needs import Feature
from trunkline.data.chat.parse import hidden_markers
from trunkline.data.chat.template import Markers, Source, Template
from trunkline.errors import TrunklineError


class Fitted:
    """A template, or the lack of one, with the features that it has been probed for and all that follows from it."""

    def __init__(
        self,
        tokenizer: Any,
        source: Source | None,
        kwargs: dict[str, Any],
        model_stop_ids: Sequence[int],
        features: Set[Feature] = frozenset(),
    ) -> None:
        self.source, self.features = source, features
        self.template = Template(tokenizer, source or "", kwargs)
        self._tokenizer, self._kwargs, self._model_stop_ids = tokenizer, kwargs, model_stop_ids

    @cached_property
    def markers(self) -> Markers:
        return Markers(self.template)

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        ids = [self._tokenizer.eos_token_id, *self._model_stop_ids, *self.markers.stops.values()]
        return tuple(dict.fromkeys(token for token in ids if token is not None))

    @cached_property
    def stop_texts(self) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        return [added[token].content for token in self.stop_ids if token in added]

    @cached_property
    def hidden_markers(self) -> dict[str, str]:
        return hidden_markers(self._tokenizer, self.markers.thought)

    def encoder(self) -> Encoder:
        return Encoder(self._tokenizer, self._cuts)

    def unclosed(self, reply: str) -> str:
        """`reply` without the markers that end it."""
        endings = [*self.markers.closers, *self.stop_texts]
        while ending := next(filter(reply.rstrip().endswith, endings), ""):
            reply = reply.rstrip().removesuffix(ending)
        return reply

    def check(self, features: Set[Feature]) -> None:
        if lost := self._dropped & features:
            raise TrunklineError(f"the chat template leaves out {_names(lost)}. Use another template")

    def widened(self, features: Set[Feature], *, bos: bool, encoder_decoder: bool, late: bool) -> "Fitted":
        """Fit for `features` too. If `late`, rows with the present features must come out as before."""
        source, wanted = self.source, self.features | features
        if not source:
            if self._tokenizer.eos_token is None:
                raise TrunklineError("the tokenizer has no chat template, and no EOS token to build one with. Set one")
            source = default_template(bos=bos, encoder_decoder=encoder_decoder)
        start = Template(self._tokenizer, source, self._kwargs)
        template, mended = probes.fit(start, wanted)
        if late and mended and not probes.same_text(self.template, template, self.features):
            raise TrunklineError(
                f"this row has {_names(set(mended))}, and adapting the chat template to that would change the rows "
                "already rendered. Put such a row first in the data, or use a template that can show it"
            )
        if not self.source:
            notice(
                "The tokenizer has no chat template. Using 'Role: text' turns that end in EOS, saved with the model."
            )
        if mended:
            added = "; ".join(fix for fix in Fix if fix in template.fixes - start.fixes)
            notice(f"The chat template cannot show {_names(set(mended))}. Added, and saved with the model: {added}.")
        fitted = Fitted(self._tokenizer, template.source, self._kwargs, self._model_stop_ids, wanted)
        if Feature.REPLIES in features - self.features:
            fitted._warn_if_endless()
        if (template.fixes - start.fixes) & OWN_TAGS:
            fitted._warn_if_unspellable()
        return fitted

    def _warn_if_unspellable(self) -> None:
        if self._tokenizer.unk_token_id in self.encoder()('<a_b>{"c"}</a_b>').tolist():
            warn("The vocabulary cannot spell the tags for tool calls and reasoning: they will hold unknown tokens.")

    def _warn_if_endless(self) -> None:
        ending = self.markers.ending.strip()
        if ending and not set(self.encoder()(ending).tolist()) & set(self.stop_ids):
            warn(
                f"The chat template ends a reply with {ending!r:.60}, which holds no stop token, so generation will "
                "run past it. Use a template made for this tokenizer, or none."
            )

    @cached_property
    def _cuts(self) -> re.Pattern[str] | None:
        added = self._tokenizer.added_tokens_decoder
        closers = [at for at, token in added.items() if token.content in self.markers.closers]
        return cuts(self._tokenizer, dict.fromkeys([*self.stop_ids, *closers]))

    @cached_property
    def _dropped(self) -> set[Feature]:
        return probes.dropped(self.template, self.features)


def _names(features: Set[Feature]) -> str:
    return ", ".join(feature for feature in Feature if feature in features)
