"""`trunkline chat` answers each line of the terminal or of standard input with a model's reply."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, fields, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from trunkline._util.files import CONFIG
from trunkline._util.notices import notice, printable, warn
from trunkline.cli.flags import parse
from trunkline.cli.scoring import Output, ScoringInputs
from trunkline.compat.swift.options import read_system
from trunkline.config.idle import RunFacts, warn_idle
from trunkline.config.model import LoadingOptions
from trunkline.config.online import SamplingOptions
from trunkline.config.options import Keywords, PathText, option, option_of
from trunkline.config.scoring import ScoringConfig
from trunkline.config.training import Seed
from trunkline.errors import TrunklineError, suggest

if TYPE_CHECKING:
    from trunkline.cli.conversation import Conversation

COMMANDS = ("/clear", "/exit", "/help")
HELP = "/clear starts a new chat. Ctrl-C stops a reply. /exit or Ctrl-D quits."


@dataclass(kw_only=True)
class ChatConfig(SamplingOptions, LoadingOptions):
    """Model and chat"""

    model: PathText | None = option(
        None,
        "The model to chat with: a Hub name, or the folder of a model, adapter, checkpoint or run. It may also be "
        "given without this flag, as in: trunkline chat MODEL.",
    )
    system: str | None = option(None, "A system message, or a .txt file that holds it.")
    plain: bool = option(False, "Continue each line as plain text, even if the model has a chat template.")
    greedy: bool = option(False, "Always take the most likely token. A temperature of 0 does the same.")
    seed: Seed = option(42, "The random seed for sampling.")
    model_init_kwargs: Keywords = option_of(ScoringConfig, "model_init_kwargs")
    trust_remote_code: bool = option_of(ScoringConfig, "trust_remote_code")
    use_cpu: bool = option_of(ScoringConfig, "use_cpu")
    bf16: bool | None = option_of(ScoringConfig, "bf16")

    def __post_init__(self: Any) -> None:
        ScoringConfig.__post_init__(self)  # turns temperature 0 into greedy

    def conflicts(self) -> Iterator[str]:
        yield from super().conflicts()
        if not self.model:
            yield "chat needs a model: trunkline chat MODEL."

    def subset(self, cls: Any) -> Any:
        """Returns an instance of `cls` with the values of the fields that it shares with this config."""
        return cls(**{f.name: getattr(self, f.name) for f in fields(self) if f.name in cls.__dataclass_fields__})


def run(argv: Sequence[str], summary: str) -> None:
    [config] = parse(_with_model_flag(argv), "chat", summary, [ChatConfig])
    screen = sys.stdout
    with Output().open() as write:
        conversation = _open(config)
        interactive = sys.stdin.isatty()
        for line in _typed_lines(screen) if interactive else _piped_lines():
            if line.strip() == "/exit":
                break
            try:
                _answer(conversation, line, lambda text: write(printable(text)))
            except (KeyboardInterrupt, TrunklineError) as stop:
                if not interactive:
                    raise
                if isinstance(stop, TrunklineError):
                    warn(str(stop))


def _with_model_flag(argv: Sequence[str]) -> list[str]:
    """Puts `--model` before a bare model, which is the first word, or the last after a switch or a flag's value."""
    if argv and not argv[0].startswith("-"):
        return ["--model", *argv]
    if len(argv) < 2 or argv[-1].startswith("-") or any(word.startswith(("--model=", "--config")) for word in argv):
        return list(argv)
    return list(argv) if "--model" in argv else ["--model", argv[-1], *argv[:-1]]


def _open(config: ChatConfig) -> "Conversation":
    from trunkline.cli.conversation import Conversation
    from trunkline.cli.scorer import frozen_sampler

    system = read_system(config.system)
    scoring = config.subset(ScoringConfig)
    setup = config.subset(ScoringInputs).setup(_model_or_checkpoint(str(config.model)), config.model_revision, scoring)
    if setup.source.is_classifier:
        raise TrunklineError(
            f"{setup.source.name} is a reward model, which scores text and cannot generate it. Pass it to "
            "trunkline eval as --reward_funcs."
        )
    chat = not config.plain and bool(setup.tokenizer.chat_template)
    if not chat:
        cause = "--plain is set" if config.plain else "This model has no chat template"
        if system is not None:
            raise TrunklineError(f"{cause}, so --system cannot be used. Leave it out.")
        notice(f"{cause}, so each line is continued as plain text, without the earlier lines.")
    warn_idle(config.idle_options(RunFacts(has_chats=chat)))
    spec = config.sampling_spec(setup.renderer.stop_ids)
    setup.source.check_token_ids(suppress_tokens=spec.suppress_ids)
    spec = replace(spec, temperature=0.0) if config.greedy else spec
    return Conversation(setup, frozen_sampler(setup, scoring), spec, config.seed, system, chat=chat)


def _model_or_checkpoint(model: str) -> str:
    """Returns `model`, or its latest checkpoint if it is the folder of a run that has saved no model."""
    from trunkline.engine.folders import holds_model
    from trunkline.engine.sealed import MANIFEST, manifest
    from trunkline.train.checkpoints import Checkpoints

    checkpoints = [path for path in Checkpoints(model).all() if manifest(path)]
    if not checkpoints:
        return model
    latest = checkpoints[-1]
    if not holds_model(Path(model)):
        notice(f"{model} holds no saved model, so this chat uses its latest checkpoint, {latest.name}.")
        return str(latest)
    saved = max((file.stat().st_mtime for file in Path(model).glob("*config.json") if file.name != CONFIG), default=0)
    if (latest / MANIFEST).stat().st_mtime > saved:
        notice(f"This chat uses the model saved in {model}. The checkpoint {latest} is newer.")
    return model


def _answer(conversation: "Conversation", line: str, show: Callable[[str], None]) -> None:
    word = line.strip()
    if word == "/clear":
        conversation.history.clear()
        notice("The chat history is cleared.")
    elif word == "/help":
        notice(HELP)
    elif word.startswith("/") and word[1:].isalpha():
        raise TrunklineError(f"There is no command {word}.{suggest(word, COMMANDS)} {HELP}")
    elif any("\ud800" <= character <= "\udfff" for character in line):
        raise TrunklineError(f"The message {line[:60]!r} is not UTF-8. Convert the input to UTF-8.")
    elif word:
        conversation.reply(line, show)


def _typed_lines(screen: TextIO) -> Iterator[str]:
    with suppress(ImportError):
        import_module("readline")  # gives `input` line editing, but not every system has it
    notice(HELP)
    while True:
        try:
            with redirect_stdout(screen if screen.isatty() else sys.stderr):
                line = input("\n> ")
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return
        else:
            yield line


def _piped_lines() -> Iterator[str]:
    return (line.decode("utf-8-sig", "surrogateescape").rstrip("\r\n") for line in sys.stdin.buffer)
