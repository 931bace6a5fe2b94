"""Options of supervised fine-tuning. Names and defaults are TRL 1.16's, and 0.23's for the iterative trainer."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from trunkline.config.idle import CHATS, EVAL_DATA, NO_STREAM, Condition, if_config, if_on, if_run
from trunkline.config.options import Keywords, NonNegative, PathText, Rules, UnsupportedOption, option
from trunkline.config.training import OWN_OPTIMIZER, TrainingConfig
from trunkline.config.unsupported_options import NO_PADDING, OFFLINE, PACKING, TRAINING, no_effect

Length = Annotated[int, Field(ge=2)]
Order = Literal["random", "sequential", "group_by_length"]
Truncation = Literal["keep_start", "keep_end"]

HAS_LIMIT = if_config(lambda c: c.max_length, "there is no max_length")
CAN_SHUFFLE = (
    Condition(
        lambda c, run, name: not run.streams or c.train_sampling_strategy == "sequential",
        "a stream is taken in its own order",
    ),
)
_PREPARES = if_config(
    lambda c: not (c.dataset_kwargs or {}).get("skip_prepare_dataset"), "skip_prepare_dataset leaves rows uncut"
)
_WOULD_BE_IN_ORDER = (
    Condition(
        lambda c, run, name: run.streams or c.packing or c.train_sampling_strategy == "sequential",
        "there is no packing, and each epoch is shuffled",
    ),
)
_CUTS = if_config(lambda c: not c.packing or c.packing_strategy == "bfd", "this packing_strategy splits long rows")
_SPLITS = if_config(lambda c: c.packing and c.packing_strategy != "bfd", "no row is split, and packs change no metric")


@dataclass(kw_only=True)
class OfflineConfig(TrainingConfig):
    """Order and tokens"""

    aliases: ClassVar[dict[str, str]] = {"max_seq_length": "max_length"}
    unsupported: ClassVar[dict[str, UnsupportedOption]] = TRAINING | OFFLINE

    train_sampling_strategy: Literal["random", "sequential"] = option(
        "random", "The order of rows in an epoch.", when=CAN_SHUFFLE
    )
    chat_template_path: PathText | None = option(None, "A Jinja file, or a tokenizer whose template to take.")
    chat_template_kwargs: Keywords = option(
        None, "Variables for the chat template, such as enable_thinking.", when=CHATS
    )
    eos_token: str | None = option(None, "The token that ends a text, in place of the tokenizer's.")
    pad_token: str | None = option(None, "The pad token of the saved tokenizer. Training uses none.")

    @property
    def shuffles(self) -> bool:
        return self.train_sampling_strategy != "sequential" or getattr(self, "shuffle_dataset", False)


@dataclass(kw_only=True)
class SupervisedConfig(OfflineConfig):
    """Supervised loss"""

    loss_type: Literal["nll", "chunked_nll", "dft"] = option("nll", "dft weights each token by its own probability.")


@dataclass(kw_only=True)
class SFTConfig(SupervisedConfig):
    """SFT"""

    unsupported: ClassVar[dict[str, UnsupportedOption]] = {
        name: entry for name, entry in (TRAINING | OFFLINE | PACKING).items() if name != "group_by_length"
    }
    refused_values: ClassVar[dict[str, dict[str, str]]] = {"train_sampling_strategy": {"batch_rebalance": NO_PADDING}}
    _derived: ClassVar[Rules] = {
        "train_sampling_strategy": lambda c, given: (
            "group_by_length" if c.group_by_length and given == "random" else given
        )
    }

    learning_rate: NonNegative = option(2e-5, "Peak learning rate.", when=OWN_OPTIMIZER)
    max_length: Length | None = option(1024, "Longer rows are cut, and counted. None keeps them whole.", when=_PREPARES)
    truncation_mode: Truncation = option(
        "keep_start", "Which end of a long row to keep.", when=HAS_LIMIT + _PREPARES + _CUTS
    )
    completion_only_loss: bool | None = option(
        None,
        "Leave the prompt untrained. By default so, where rows have one.",
        when=if_run(lambda run: run.has_completions, "no row has a prompt and a completion"),
    )
    assistant_only_loss: bool = option(False, "In chats, train only the assistant's turns.")
    packing: bool = option(False, "Count the batch size in packs of max_length tokens, and not in rows.")
    packing_strategy: Literal["bfd", "bfd_split", "wrapped"] = option(
        "bfd", "How rows are put into packs.", when=if_on("packing")
    )
    eval_packing: bool | None = option(
        None, "The same for evaluation, where it decides only if long rows are split.", when=EVAL_DATA + _SPLITS
    )
    train_sampling_strategy: Order = option("random", "The order of rows in an epoch.", when=CAN_SHUFFLE)  # type: ignore[assignment]
    group_by_length: bool = option(False, "Sets that order to group_by_length. It saves no time here.")
    shuffle_dataset: bool = option(False, "Shuffle the rows before they are packed.", when=_WOULD_BE_IN_ORDER)
    dataset_kwargs: Keywords = option(None, "Only skip_prepare_dataset, which leaves rows uncut.")
    token_cache_dir: PathText | None = option(
        None, "By default $TRUNKLINE_CACHE, or else the user's cache folder.", when=NO_STREAM
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.group_by_length and self.train_sampling_strategy == "sequential":
            yield "group_by_length and train_sampling_strategy='sequential' are both set. Give one."
        if self.eval_packing not in (None, self.packing) and self.packing_strategy != "bfd":
            yield f"eval_packing must equal packing: {self.packing_strategy!r} splits long rows in both or in neither."
        kwargs = self.dataset_kwargs or {}
        if others := kwargs.keys() - {"skip_prepare_dataset"}:
            yield (
                f"dataset_kwargs cannot hold {', '.join(sorted(others))}. Leave that out: a chat gets only its "
                "template's special tokens, and plain text gets BOS and EOS where it lacks them."
            )
        if self.packing and kwargs.get("skip_prepare_dataset"):
            yield "packing is part of the preparation that skip_prepare_dataset leaves out. Give one."
        if self.packing and self.max_length is None:
            yield "packing=True needs a max_length, which is the size of a pack."


@dataclass(kw_only=True)
class IterativeSFTConfig(SupervisedConfig):
    """Iterative SFT"""

    unsupported: ClassVar[dict[str, UnsupportedOption]] = (
        TRAINING | OFFLINE | no_effect("the token budget bounds memory", optimize_device_cache=False)
    )

    max_length: Length | None = option(None, "Longer rows are cut, and counted. None keeps them whole.")
    truncation_mode: Truncation = option("keep_end", "Which end of a long row to keep.", when=HAS_LIMIT)
