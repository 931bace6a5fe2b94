"""The names that an ms-swift plugin imports from `swift.rewards`, `swift.rollout` or `swift.plugin`."""

from trunkline.compat.swift.plugins import (
    ORM,
    AsyncORM,
    CosineReward,
    DefaultRMPlugin,
    Format,
    MathAccuracy,
    ReActFormat,
    RepetitionPenalty,
    SoftOverlong,
    as_reward,
    orms,
    rm_plugins,
)
from trunkline.rollout.swift_turns import (
    ChatCompletionResponseChoice,
    MultiTurnScheduler,
    RolloutInferRequest,
    multi_turns,
)

__all__ = [
    "ORM",
    "AsyncORM",
    "ChatCompletionResponseChoice",
    "CosineReward",
    "DefaultRMPlugin",
    "Format",
    "MathAccuracy",
    "MultiTurnScheduler",
    "ReActFormat",
    "RepetitionPenalty",
    "RolloutInferRequest",
    "SoftOverlong",
    "as_reward",
    "multi_turns",
    "orms",
    "rm_plugins",
]
