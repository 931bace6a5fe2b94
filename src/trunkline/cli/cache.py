"""`trunkline cache` lists or removes the entries of the token cache."""

import argparse
from collections.abc import Sequence

from trunkline._util.notices import printable
from trunkline.data.cache import TokenCache
from trunkline.errors import TrunklineError, counted, first_line


def run(argv: Sequence[str], summary: str) -> None:
    parser = argparse.ArgumentParser(prog="trunkline cache", description=summary)
    parser.add_argument(
        "action",
        nargs="?",
        choices=["list", "clear"],
        default="list",
        help="Whether to list or remove entries. The default is list.",
    )
    parser.add_argument("key", nargs="?", default="", help="Act only on the entries whose key starts with this text.")
    parser.add_argument(
        "--token_cache_dir",
        "--token-cache-dir",
        metavar="FOLDER",
        help="The cache folder that training used. The default is $TRUNKLINE_CACHE, or else the user's cache folder.",
    )
    options = parser.parse_args(argv)
    cache = TokenCache(options.token_cache_dir)
    entries = [entry for entry in cache.entries() if entry.key.startswith(options.key)]
    if options.key and not entries:
        raise TrunklineError(f"No entry of {cache.folder} has a key that starts with {options.key!r}.")
    count = counted(len(entries), "entry", "entries")
    if options.action == "clear":
        try:
            print(f"Removed {count}, {cache.clear(options.key) / 1e6:.1f} MB, from {cache.folder}.")
        except OSError as error:
            raise TrunklineError(f"{cache.folder} cannot be cleared ({first_line(error)}).") from error
        return
    for entry in entries:
        about = "  ".join(f"{name}={value}" for name, value in entry.about.items()) or "damaged"
        print(printable(f"{entry.key[:12]}  {entry.bytes / 1e6:8.1f} MB  {about}"))
    print(f"{count}, {sum(entry.bytes for entry in entries) / 1e6:.1f} MB, in {cache.folder}.")
