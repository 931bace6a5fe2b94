"""The protocol between an episode and whatever answers the model: tools, a user's object or a scheduler."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from trunkline.data.chat.needs import Chat, Message
from trunkline.rollout.calls import Caller
from trunkline.types import FinishReason


@dataclass(frozen=True)
class Scene:
    """What an episode starts from. The chat and the columns are the episode's own copies."""

    messages: Chat
    columns: dict[str, Any]
    tools: list[Any] | None  # the definitions that the prompt shows
    name: str  # of the episode; the same in every run
    tokenizer: Any
    call: Caller  # the way to run the user's code


@dataclass(frozen=True)
class Turn:
    """One reply of the model."""

    number: int  # from 1
    ids: list[int]  # as sampled, with the stop id
    logprobs: list[float]
    text: str  # without special tokens
    message: Message  # parsed into content, and any reasoning_content and tool_calls
    finish_reason: FinishReason
    last: bool  # a limit ends the episode here, whatever the response


@dataclass(frozen=True)
class Revision:
    """Other text for the latest turn. Of the sampled ids, those that still begin it stay, and can be trained."""

    text: str
    ids: list[int] | None = None  # by default, found from `text`
    mask: list[int] | None = None  # over `ids`: 0 leaves a sampled id untrained


@dataclass(frozen=True)
class Response:
    """With no `messages` and not `done`, the model goes on writing the same message."""

    said: Message  # the turn, as rewards see it
    messages: Chat = field(default_factory=list)
    done: bool = False
    revision: Revision | None = None


@dataclass(frozen=True)
class Outcome:
    environment: Any = None  # the user's object
    reward: float | None = None
    infos: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)


class Environment(Protocol):
    """Serves one episode. Its methods share an event loop with all the others, so they must not block."""

    async def start(self, scene: Scene) -> Chat:
        """The chat that the first turn answers."""

    async def respond(self, turn: Turn) -> Response:
        """Called after every turn, the last included."""

    async def finish(self) -> Outcome: ...
