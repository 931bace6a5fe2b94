"""Collects the user's tools, environments or scheduler, and checks them before any weights load."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from trunkline.config.online import TurnOptions
from trunkline.data.chat.needs import Chat, Needs
from trunkline.data.prompts import Prompt
from trunkline.errors import TrunklineError, first_line, suggest
from trunkline.rollout.environment import Environment
from trunkline.rollout.tools import Tool, ToolEnvironment, methods_of, schemas_of
from trunkline.rollout.transcript import dummy_turn

Factory = Callable[[], Any]
ROUTE = "environment"  # the column that picks among several factories


class _Pool:
    """Holds the objects that one factory has built. Each is built once, and reset for many episodes."""

    def __init__(self, factory: Factory, tools: list[Tool], hidden: Iterable[str]) -> None:
        if not callable(factory):
            raise TrunklineError(f"environment_factory must be a class or a function, and it is {factory!r:.80}.")
        self._factory, self._tools, self._hidden = factory, tools, hidden
        first = self._build()
        self.kind: Any = type(first)
        self.schemas = schemas_of([*tools, *methods_of(first)])
        self._free = [first]
        self._lent: list[ToolEnvironment] = []

    def check_columns(self, columns: Iterable[str]) -> None:
        kind, offered = self.kind, {"prompt", *columns}
        parameters = list(inspect.signature(kind.reset).parameters.values())[1:] if hasattr(kind, "reset") else []
        named = [one for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        if missing := [one.name for one in named if one.default is one.empty and one.name not in offered]:
            raise TrunklineError(f"{kind.__name__}.reset needs {', '.join(missing)}, and the row has no such column")

    def lend(self) -> ToolEnvironment:
        self._lent.append(ToolEnvironment(self._tools, self._free.pop() if self._free else self._build(), self._hidden))
        return self._lent[-1]

    def recall(self) -> None:
        """Takes back the lent objects, except those that a timed-out call may still be changing."""
        self._free += [lent.instance for lent in reversed(self._lent) if lent.idle]
        self._lent = []

    def _build(self) -> Any:
        try:
            instance = self._factory()
        except Exception as error:
            raise TrunklineError(f"environment_factory raised {first_line(error)}") from error
        if not callable(getattr(instance, "reset", None)):
            raise TrunklineError(f"The environment {type(instance).__name__} needs a method `reset(self, **row)`.")
        return instance


class Environments:
    """Creates the `Environment` of each episode, from tools, factories or a `custom` scheduler."""

    def __init__(
        self,
        options: TurnOptions,
        *,
        tools: Iterable[Tool] | None = None,
        environment_factory: Factory | Mapping[str, Factory] | None = None,
        custom: Callable[[], Environment] | None = None,
    ) -> None:
        if tools is not None and not isinstance(tools, Iterable):
            raise TrunklineError("tools must be a list of functions.")
        self.options, self._tools, self._custom = options, list(tools or ()), custom
        if custom and (self._tools or environment_factory):
            raise TrunklineError(
                "A multi_turn_scheduler cannot be used with tools or environment_factory. Set only one of them."
            )
        self._routed = isinstance(environment_factory, Mapping) and bool(environment_factory)
        factories: Any = environment_factory if isinstance(environment_factory, Mapping) else {"": environment_factory}
        hidden = [ROUTE] if self._routed else []
        self._pools = {name: _Pool(one, self._tools, hidden) for name, one in factories.items() if one is not None}
        self._open_rollouts = 0

        self.multi_turn = bool(custom or self._tools or self._pools)
        self.per_turn = (options.completion_length_limit_scope or ("per_round" if custom else "total")) == "per_round"
        every = [*schemas_of(self._tools), *(schema for pool in self._pools.values() for schema in pool.schemas)]
        self.schemas = [schema for at, schema in enumerate(every) if schema not in every[:at]] or None
        names = {pool.kind.__name__ for pool in self._pools.values() if hasattr(pool.kind, "get_reward")}
        self.reward_name: str | None = ROUTE if len(names) > 1 else next(iter(names), None)

    @property
    def code(self) -> list[Any]:
        """Returns the user's tool functions and environment classes."""
        return [*self._tools, *(pool.kind for pool in self._pools.values())]

    @property
    def needs(self) -> Needs:
        """Returns the features that episodes need from the chat template."""
        needs = Needs()
        if self.multi_turn:
            answer: Chat = [{"role": "tool" if self.schemas else "user", "content": "pong"}]
            needs.note([{"role": "user", "content": "ping"}, dummy_turn(answer), *answer], self.schemas)
        return needs

    def check(self, prompt: Prompt) -> None:
        """Raises if `prompt` cannot start an episode."""
        if self.multi_turn and isinstance(prompt.content, str):
            raise TrunklineError(
                "tools, environments and schedulers need a chat, and the prompt is plain text. Write it as "
                '[{"role": "user", "content": ...}]'
            )
        if self._routed and (name := prompt.columns.get(ROUTE)) not in list(self._pools):
            raise TrunklineError(
                f"the column {ROUTE!r} is {name!r}, and environment_factory has only {', '.join(self._pools)}."
                + suggest(str(name), self._pools)
            )
        if self._pools:
            self._pool(prompt).check_columns(prompt.columns)

    def tools_for(self, prompt: Prompt) -> list[Any] | None:
        """Returns the tool definitions that an episode sees: the prompt's, without those of other environments."""
        shown = list(prompt.tools or ())
        own = (self._pool(prompt).schemas if self._pools else self.schemas) or []
        kept = [schema for schema in shown if schema in own or schema not in (self.schemas or ())]
        return kept + [schema for schema in own if schema not in kept] or None

    def make(self, prompt: Prompt) -> Environment:
        if self._custom:
            return self._custom()
        return self._pool(prompt).lend() if self._pools else ToolEnvironment(self._tools)

    @contextmanager
    def lending(self) -> Iterator[None]:
        """Lends out environment objects for one rollout.

        Rewards may read them until the next rollout takes them back.
        """
        if not self._open_rollouts:
            for pool in self._pools.values():
                pool.recall()
        self._open_rollouts += 1
        try:
            yield
        finally:
            self._open_rollouts -= 1

    def _pool(self, prompt: Prompt) -> _Pool:
        return self._pools[prompt.columns[ROUTE] if self._routed else ""]
