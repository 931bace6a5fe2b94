"""`SFTTrainer`, with TRL's constructor."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from trunkline.config.sft import SFTConfig
from trunkline.data.cache import TokenCache
from trunkline.data.corpus import Corpus, tokenised
from trunkline.data.feed import Feed
from trunkline.data.packing import Packs, pack_stream
from trunkline.data.rows import Data, open_splits
from trunkline.data.store import Examples
from trunkline.data.supervised import Example, Recipe
from trunkline.data.survey import Survey
from trunkline.errors import TrunklineError
from trunkline.methods.method import Update
from trunkline.methods.sft import SFT
from trunkline.notices import notice
from trunkline.run.optim import decay_groups
from trunkline.trainers.base import Trainer
from trunkline.trainers.guards import refuse
from trunkline.trainers.setup import Prepared, Setup

EVAL_ROWS = 256  # laid out at once; the metrics do not depend on it
_BESIDE_A_CHAT = ("system", "tools", "chat_template_kwargs")
Transform = Callable[[dict[str, Any]], dict[str, Any]]


class SupervisedTrainer(Trainer):
    """What SFT and iterative SFT share."""

    kind = "sft"
    _method: SFT

    def _eval_set(self, data: Data) -> Callable[[int], Iterable[Update]]:
        [corpus] = self._setup.corpora([data], partial(corpus_of, self._setup))
        notice("\n".join(corpus.report()))
        return partial(self._updates, corpus)

    def _updates(self, corpus: Corpus[Example], step: int) -> Iterator[Update]:
        examples = iter(corpus)
        while some := list(islice(examples, EVAL_ROWS)):
            yield self._method.update(some)


class SFTTrainer(SupervisedTrainer):
    """Fine-tunes `model` on texts, chats, prompts with completions, or token ids.

    `formatting_func` turns a row of any shape into a text or a list of messages.
    """

    config_class = SFTConfig
    args: SFTConfig

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        processing_class: Any = None,
        compute_loss_func: Any = None,
        compute_metrics: Any = None,
        callbacks: list[Any] | None = None,
        optimizers: tuple[Any, Any] = (None, None),
        optimizer_cls_and_kwargs: Any = None,
        preprocess_logits_for_metrics: Any = None,
        quantization_config: Any = None,
        peft_config: Any = None,
        formatting_func: Callable[[dict[str, Any]], Any] | None = None,
    ) -> None:
        refuse(
            "SFTTrainer",
            data_collator=data_collator,
            compute_loss_func=compute_loss_func,
            compute_metrics=compute_metrics,
            preprocess_logits_for_metrics=preprocess_logits_for_metrics,
        )
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        setup = self._open(model, args, processing_class, quantization_config, peft_config)
        self._transform = formatted(formatting_func, self.args.dataset_text_field)
        data = prepare(setup, train_dataset, eval_dataset, self._transform)
        notice("\n".join(data.report()))
        self._method = SFT(self._feed(data.train), self.args.rows_per_update, self.args.loss_type)

        self._load(min(data.train.longest, self.args.max_length or data.train.longest))
        if optimizer_cls_and_kwargs is not None:
            optimizers = self._custom_optimizer(optimizer_cls_and_kwargs, optimizers)
        eval_sets = {prefix: partial(self._updates, corpus) for prefix, corpus in data.eval.items()}
        self._assemble(self._method, data.train, eval_sets, callbacks, optimizers)

    def _feed(self, corpus: Corpus[Example]) -> Feed[Example]:
        args, examples = self.args, corpus.items
        limit, in_order = args.max_length or 0, args.packing_strategy == "wrapped"
        items: Sequence[Example] | Callable[[int], Iterator[Example]] = examples
        if not isinstance(examples, Examples):
            if args.shuffle_dataset:
                raise TrunklineError("shuffle_dataset cannot shuffle a stream. Call its own shuffle() first.")

            def packs(epoch: int) -> Iterator[Example]:
                return pack_stream(corpus.in_epoch(epoch), limit, in_order)

            items = packs if args.packing else corpus.in_epoch
        elif args.packing:
            order = np.arange(len(examples))
            if args.shuffle_dataset:
                np.random.default_rng(args.order_seed).shuffle(order)
            items = Packs(examples, order, limit, in_order)
            notice(f"Packed into {len(items):,} packs of max_length={limit}.")
        shuffle = args.train_sampling_strategy == "random" or (args.shuffle_dataset and not args.packing)
        return self._setup.feed(items, args.rows_per_update, shuffle)

    def _custom_optimizer(self, cls_and_kwargs: tuple[type, dict[str, Any]], optimizers: Any) -> tuple[Any, Any]:
        if any(part is not None for part in optimizers):
            raise TrunklineError("optimizers and optimizer_cls_and_kwargs are both given. Give one.")
        cls, kwargs = cls_and_kwargs
        return cls(decay_groups(self.model, self.args.weight_decay), **kwargs), None


def prepare(
    setup: Setup, train_dataset: Any, eval_dataset: Any = None, transform: Transform | None = None
) -> Prepared[Example]:
    splits = open_splits(train_dataset, eval_dataset, setup.args, "sft", transform=transform)
    return setup.prepare(splits, partial(corpus_of, setup))


def recipe_of(setup: Setup) -> Recipe:
    args: Any = setup.args
    if setup.source.decoder_start is not None and getattr(args, "completion_only_loss", None) is False:
        raise TrunklineError("completion_only_loss=False cannot be honoured: an encoder-decoder only reads its prompt.")
    packing = getattr(args, "packing", False)
    given_as_is = (getattr(args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    return Recipe(
        None if given_as_is else args.max_length,
        keep_end=args.truncation_mode == "keep_end",
        split=packing and args.packing_strategy != "bfd",
        completion_only=getattr(args, "completion_only_loss", None),
        assistant_only=getattr(args, "assistant_only_loss", False),
        context=setup.source.context if setup.source.decoder_start is None else None,
        vocabulary=setup.source.vocabulary,
    )


def corpus_of(setup: Setup, survey: Survey) -> Corpus[Example]:
    cache = TokenCache(getattr(setup.args, "token_cache_dir", None))
    return tokenised(survey, setup.renderer, recipe_of(setup), cache, setup.args.skip_bad_rows)


def formatted(formatting_func: Callable[[dict[str, Any]], Any] | None, text_field: str) -> Transform | None:
    def transform(values: dict[str, Any]) -> dict[str, Any]:
        assert formatting_func is not None
        if "input_ids" in values:  # as in TRL, a tokenised row is not formatted
            return values
        result = formatting_func(dict(values))
        if isinstance(result, list) and all(isinstance(message, dict) for message in result):
            return {"messages": result, **{name: values[name] for name in _BESIDE_A_CHAT if name in values}}
        if not isinstance(result, str | dict):
            raise TypeError(f"formatting_func must return one text or one chat for a row, and returned {result!r:.60}")
        return {text_field: result} if isinstance(result, str) else result

    return None if formatting_func is None else transform
