"""`TrlParser`, which gives a user's script the flags and YAML files of the commands."""

import sys
from collections.abc import Iterable
from typing import Any

from trunkline._util.notices import warn
from trunkline.cli.flags import Flags
from trunkline.config.model import ModelConfig


class TrlParser:
    """A parser for trunkline's configs and a script's own dataclasses. Other keywords go to `ArgumentParser`."""

    def __init__(self, dataclass_types: type | Iterable[type], **kwargs: Any) -> None:
        self._flags = Flags([dataclass_types] if isinstance(dataclass_types, type) else list(dataclass_types), **kwargs)

    def parse_args_and_config(
        self,
        args: Iterable[str] | None = None,
        return_remaining_strings: bool = False,
        fail_with_unknown_args: bool = True,
    ) -> tuple[Any, ...]:
        """Returns one instance of each class, filled from `--config` and the flags.

        With `return_remaining_strings`, the last item is the list of words that no class takes.
        """
        strict = fail_with_unknown_args and not return_remaining_strings
        configs, in_file, in_flags = self._flags.read(sys.argv[1:] if args is None else list(args), strict=strict)
        trusted = any(getattr(config, "trust_remote_code", False) is True for config in configs)
        for config in configs:
            if isinstance(config, ModelConfig):
                config.trust_remote_code = trusted  # where scripts for earlier versions of TRL look for it
        if return_remaining_strings:
            return *configs, [*in_file, *in_flags]
        if names := [word.partition("=")[0] for word in [*in_file[::2], *in_flags] if word.startswith("--")]:
            warn(f"This script has no option {', '.join(names)}, so setting it has no effect.")
        return tuple(configs)

    def parse_args_into_dataclasses(
        self, args: Iterable[str] | None = None, return_remaining_strings: bool = False
    ) -> tuple[Any, ...]:
        return self.parse_args_and_config(args, return_remaining_strings)
