"""Options of the methods that learn from preferences. Names and defaults are TRL 1.16's."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from trunkline.config.idle import NO_STREAM, Conditions, RunFacts, if_config
from trunkline.config.options import (
    Count,
    Fraction,
    NonNegative,
    OneOrMore,
    PathText,
    Positive,
    UnsupportedOption,
    option,
)
from trunkline.config.sft import CAN_SHUFFLE, HAS_LIMIT, Length, OfflineConfig, Truncation
from trunkline.config.training import OWN_OPTIMIZER, ReferenceOptions
from trunkline.config.unsupported_options import DPO, OFFLINE, REFERENCED, TRAINING

PairLoss = Literal[
    "sigmoid",
    "hinge",
    "ipo",
    "sigmoid_norm",
    "robust",
    "apo_zero",
    "apo_down",
    "bco_pair",
    "exo_pair",
    "nca_pair",
    "sppo_hard",
    "discopop",
    "sft",
    "orpo",
    "simpo",
]
Divergence = Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"]
_SMOOTHED = {"sigmoid", "sigmoid_norm", "robust", "exo_pair", "simpo"}
_OF_A_DIVERGENCE = {"sigmoid", "hinge", "ipo", "sigmoid_norm", "robust", "exo_pair", "discopop"}
_COMPARES = if_config(lambda c: set(c.loss_type) != {"sft"}, "loss_type='sft' compares no replies")


def _with_loss(name: str) -> Conditions:
    return if_config(lambda c: name in c.loss_type, f"loss_type does not hold {name!r}")


@dataclass(kw_only=True)
class PreferenceConfig(OfflineConfig):
    """Preference data"""

    max_length: Length | None = option(1024, "Most tokens in a prompt and one reply. None sets no limit.")
    disable_dropout: bool = option(True, "Dropout is always off.")
    token_cache_dir: PathText | None = option(
        None, "By default $TRUNKLINE_CACHE, or else the user's cache folder.", when=NO_STREAM
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.disable_dropout:
            yield "disable_dropout=False cannot be honoured: the two sides of a comparison must see one model."


@dataclass(kw_only=True)
class RewardConfig(PreferenceConfig):
    """Reward models"""

    learning_rate: NonNegative = option(1e-4, "Peak learning rate.", when=OWN_OPTIMIZER)
    center_rewards_coefficient: NonNegative | None = option(None, "Weight of a penalty on each pair's summed scores.")

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.num_layers_unfrozen >= 0:
            yield "num_layers_unfrozen is for language models. Freeze a classifier's weights before passing it."


@dataclass(kw_only=True)
class ReferencedConfig(ReferenceOptions, PreferenceConfig):
    """Learning against a reference"""

    unsupported: ClassVar[dict[str, UnsupportedOption]] = TRAINING | OFFLINE | REFERENCED

    learning_rate: NonNegative = option(1e-6, "Peak learning rate.", when=OWN_OPTIMIZER)
    beta: Positive = option(
        0.1, "Scales the log-ratios. The higher, the closer the policy stays to the reference.", when=_COMPARES
    )
    truncation_mode: Truncation = option("keep_start", "Which end of a long row to keep.", when=HAS_LIMIT)
    max_prompt_length: Count | None = option(None, "A longer prompt loses its start, before max_length applies.")
    ref_model: PathText | None = option(None, "Another reference than the starting policy, with the same tokenizer.")
    precompute_ref_log_probs: bool = option(False, "Score the reference once, into the cache, and keep no copy of it.")

    @property
    def needs_reference(self) -> bool:
        return True

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.precompute_ref_log_probs and self.sync_ref_model:
            yield "precompute_ref_log_probs and sync_ref_model are both set, and a stored reference cannot move."
        if not self.needs_reference and (self.precompute_ref_log_probs or self.sync_ref_model or self.ref_model):
            yield "This loss_type has no reference for ref_model, sync_ref_model or precompute_ref_log_probs."


@dataclass(kw_only=True)
class DPOConfig(ReferencedConfig):
    """DPO"""

    unsupported: ClassVar[dict[str, UnsupportedOption]] = ReferencedConfig.unsupported | DPO
    refused_values: ClassVar[dict[str, dict[str, str]]] = {
        "loss_type": {
            **dict.fromkeys(("aot", "aot_unpaired", "aot_pair"), "it sorts a batch, so micro-batches would change it"),
            "alphapo": "of CPO's losses, only 'simpo' is here",
            "kto_pair": "use KTOTrainer, which takes pairs",
        }
    }

    loss_type: OneOrMore[PairLoss] = option(("sigmoid",), "One loss, or several to add up.")
    loss_weights: OneOrMore[float] | None = option(None, "One for each loss_type. By default all 1.")
    label_smoothing: Annotated[float, Field(ge=0, lt=0.5)] = option(
        0.0, "The chance that a pair is the wrong way round."
    )
    ld_alpha: Fraction | None = option(
        None, "Weight of the tokens by which one side is longer than the other.", when=_COMPARES
    )
    f_divergence_type: Divergence = option("reverse_kl", "The divergence that holds the policy to the reference.")
    f_alpha_divergence_coef: float = option(
        0.5,
        "The alpha of alpha_divergence.",
        when=if_config(
            lambda c: c.f_divergence_type == "alpha_divergence", "f_divergence_type is not 'alpha_divergence'"
        ),
    )
    discopop_tau: Positive = option(0.05, "DiscoPOP's temperature.", when=_with_loss("discopop"))
    simpo_gamma: NonNegative = option(0.5, "SimPO's target margin.", when=_with_loss("simpo"))
    orpo_prompt_loss: bool = option(
        True, "ORPO's likelihood term covers the prompt too, on a causal model.", when=_with_loss("orpo")
    )

    @property
    def needs_reference(self) -> bool:
        losses = set(self.loss_type)
        return not (losses & {"orpo", "simpo"} and losses <= {"orpo", "simpo", "sft"})

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        losses = set(self.loss_type)
        if not losses or (self.loss_weights is not None and len(self.loss_weights) != len(self.loss_type)):
            yield f"loss_weights={self.loss_weights} must hold one weight for each of loss_type={self.loss_type}."
        if self.label_smoothing and not losses & _SMOOTHED:
            yield f"label_smoothing applies only to loss_type {', '.join(sorted(_SMOOTHED))}."
        for name in ("simpo_gamma", "discopop_tau", "orpo_prompt_loss", "f_alpha_divergence_coef", "ld_alpha"):
            if self.why_idle(name, RunFacts()) and getattr(self, name) != getattr(DPOConfig, name):
                yield f"{name} is set, and neither loss_type={self.loss_type} nor f_divergence_type uses it."
        if "exo_pair" in losses and not self.label_smoothing:
            yield "loss_type='exo_pair' needs label_smoothing above 0, such as 1e-3."
        if self.f_divergence_type != "reverse_kl" and not losses & _OF_A_DIVERGENCE:
            yield f"f_divergence_type applies only to loss_type {', '.join(sorted(_OF_A_DIVERGENCE))}."


@dataclass(kw_only=True)
class KTOConfig(ReferencedConfig):
    """KTO"""

    loss_type: Literal["kto", "apo_zero_unpaired"] = option("kto", "The second has no baseline.")
    desirable_weight: NonNegative = option(1.0, "Weight of the rows labelled true.")
    undesirable_weight: NonNegative = option(1.0, "Weight of the others.")
    train_sampling_strategy: Literal["random", "sequential"] = option(
        "sequential", "The order of rows in an epoch.", when=CAN_SHUFFLE
    )

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if self.loss_type == "kto" and self.rows_per_update < 2:
            yield "KTO's baseline mismatches the rows of an update, so per_device_train_batch_size must be 2 or more."
        if self.loss_type == "kto" and self.precompute_ref_log_probs and self.train_sampling_strategy == "random":
            yield "precompute_ref_log_probs needs train_sampling_strategy='sequential', to know the mismatched rows."
