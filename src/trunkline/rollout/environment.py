"""The protocol between an episode and whatever answers the model, and the threads that run users' code for it."""

import asyncio
import inspect
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from trunkline._util.async_thread import start_on
from trunkline.data.chat.needs import Chat, Message
from trunkline.errors import TrunklineError, first_line
from trunkline.types import FinishReason

T = TypeVar("T")
POLL_SECONDS = 0.1  # a signal that another thread receives does not wake a wait


class TimedOut(Exception):
    """A call ran past `tool_timeout`. Unlike `TimeoutError`, the function cannot have raised it itself."""


class Inbox:
    """Starts coroutines on the loop, and brings their results back to the sampler's thread."""

    def __init__(self, waiting: Callable[[], AbstractContextManager[Any]]) -> None:
        self._waiting = waiting
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._pending: set[Future[Any]] = set()

    def start(self, work: Coroutine[Any, Any, T], then: Callable[[Callable[[], T]], None]) -> None:
        """`then` gets a function that returns what `work` returned, or raises what it raised."""

        def arrive() -> None:
            self._pending.remove(future)
            then(future.result)

        future = start_on("tools", work)
        self._pending.add(future)
        future.add_done_callback(lambda _: self.post(arrive))

    def post(self, job: Callable[[], None]) -> None:
        self._jobs.put(job)

    def drain(self) -> None:
        while not self._jobs.empty():
            self._jobs.get()()

    def wait(self) -> None:
        """Runs the next job, once there is one."""
        assert self._pending, "nothing is under way"
        job = None
        with self._waiting():
            while job is None:
                with suppress(Empty):
                    job = self._jobs.get(timeout=POLL_SECONDS)
        job()

    def close(self) -> None:
        while self._pending:
            self._pending.pop().cancel()


class Caller:
    """Awaits a function under the time limit. With `concurrency` 0, plain ones run on the sampler's thread."""

    def __init__(self, timeout: float | None, concurrency: int, inbox: Inbox) -> None:
        self._timeout, self._inbox, self._inline = timeout, inbox, concurrency == 0
        self._places = asyncio.Semaphore(max(concurrency, 1))

    async def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        bound, on_loop = partial(function, *args, **kwargs), inspect.iscoroutinefunction(function)
        untimed = self._inline and not on_loop
        async with self._places:  # the wait for a place is not the call's own time
            task = asyncio.ensure_future(_contained(self._run(bound, on_loop)))
            try:
                # Unlike `wait_for`, this does not wait for a coroutine that ignores its cancellation.
                done, _ = await asyncio.wait([task], timeout=None if untimed else self._timeout)
            finally:
                task.cancel()
        if not done:
            raise TimedOut(f"Timed out after {self._timeout:g} seconds.")
        if task.cancelled():
            raise RuntimeError("The call was cancelled.")
        return task.result()

    async def hook(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """For code whose failure is the user's mistake and not the model's, and so stops the run."""
        try:
            return await self(function, *args, **kwargs)
        except TimedOut:
            raise
        except Exception as error:
            raise TrunklineError(f"{name} raised {first_line(error)}") from error

    async def _run(self, bound: Callable[[], Any], on_loop: bool) -> Any:
        if on_loop:
            return await bound()
        future: Future[Any] = Future()
        if self._inline:
            self._inbox.post(partial(_fill, future, bound, Exception))
        else:  # a daemon, and not a pool's worker, so that one that hangs blocks neither other calls nor the exit
            threading.Thread(target=_fill, args=(future, bound, BaseException), daemon=True).start()
        result, error = await asyncio.wrap_future(future)
        if error is not None:
            raise error
        return await result if inspect.isawaitable(result) else result


def _fill(future: Future[Any], bound: Callable[[], Any], caught: type[BaseException]) -> None:
    """An error travels as a value, because a future cannot carry StopIteration."""
    if future.set_running_or_notify_cancel():
        try:
            future.set_result((bound(), None))
        except caught as error:
            future.set_result((None, error))


async def _contained(work: Awaitable[Any]) -> Any:
    """Code that a model wrote may call `exit()`, which would end the event loop."""
    try:
        return await work
    except (SystemExit, KeyboardInterrupt) as error:
        raise RuntimeError(f"The call raised {error!r}.") from error


@dataclass(frozen=True)
class EpisodeContext:
    """What an episode starts from. The chat and the columns are the episode's own copies."""

    messages: Chat
    columns: dict[str, Any]
    tools: list[Any] | None  # the definitions that the prompt shows
    name: str  # of the episode; the same in every run
    tokenizer: Any
    call: Caller  # the way to run the user's code


@dataclass(frozen=True)
class ModelTurn:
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
class EpisodeResult:
    environment: Any = None  # the user's object
    reward: float | None = None
    infos: dict[str, Any] = field(default_factory=dict)
    counts: dict[str, float] = field(default_factory=dict)


class Environment(Protocol):
    """Serves one episode. Its methods share an event loop with all the others, so they must not block."""

    async def start(self, context: EpisodeContext) -> Chat:
        """The chat that the first turn answers."""

    async def respond(self, turn: ModelTurn) -> Response:
        """Called after every turn, the last included."""

    async def finish(self) -> EpisodeResult: ...
