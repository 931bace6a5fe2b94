"""Checks once whether the Hub can serve a repository, so that loading neither hangs nor fails obscurely.

Without this check, the Hugging Face libraries retry each missing file for half a minute or more, and some of their
requests have no timeout.
"""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from trunkline._util.notices import notice
from trunkline.errors import first_line

CACHE_SECONDS = 120  # how long the Hub's answer is reused, unless a load fails
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Obstacle:
    """The reason why the Hub cannot serve a repository, and what the user can do about it."""

    cause: str
    advice: str
    chosen: bool = False  # the user chose to be offline, and needs no notice of it
    unreachable: bool = False  # the Hub itself cannot be reached, which holds for every repository

    def __str__(self) -> str:
        return f"{self.cause}. {self.advice}."


_answers: dict[tuple[Any, ...], tuple[float, Obstacle | None]] = {}
_announced: set[tuple[str, Obstacle]] = set()


@contextmanager
def reaching(name: str, kind: str = "model", options: Mapping[str, Any] | None = None) -> Iterator[Obstacle | None]:
    """Yields what prevents the Hub from serving `name`, or None.

    If there is an obstacle, the libraries are put in offline mode for the block, and read only their caches.
    """
    obstacle = _obstacle(name, kind, options or {})
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, ("huggingface_hub.constants", "datasets.config"))):
            if obstacle and not module.HF_HUB_OFFLINE:  # they read the variable once, at import
                stack.callback(setattr, module, "HF_HUB_OFFLINE", False)
                vars(module)["HF_HUB_OFFLINE"] = True
        try:
            yield obstacle
        except Exception:
            _answers.clear()  # the user may fix the cause and try again in this process
            raise


def announce_cached(name: str, obstacle: Obstacle | None) -> None:
    """Tells the user, once, that a cached copy of `name` is being used, and why."""
    if obstacle and not obstacle.chosen and (name, obstacle) not in _announced:
        _announced.add((name, obstacle))
        notice(f"Using the cached copy of {name}. {obstacle.cause}.")


def _obstacle(name: str, kind: str, options: Mapping[str, Any]) -> Obstacle | None:
    """Returns the obstacle to loading `name`, if any. Asks the Hub only if no recent answer is cached."""
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE or options.get("local_files_only"):
        switch = "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "local_files_only"
        return Obstacle(f"{switch} is set, and the cache lacks it", f"Check the name, or unset {switch} once", True)
    hub_key = (constants.ENDPOINT,)
    repository_key = (*hub_key, name, kind, options.get("revision"), options.get("token"))
    for when, answer in filter(None, map(_answers.get, (hub_key, repository_key))):
        if time.monotonic() - when < CACHE_SECONDS:
            return answer
    answer = _ask(*repository_key)
    _answers[hub_key if answer and answer.unreachable else repository_key] = time.monotonic(), answer
    return answer


def _ask(endpoint: str, name: str, kind: str, revision: str | None, token: Any) -> Obstacle | None:
    """Requests the metadata of one file, and turns a failure into an `Obstacle`.

    The Hub checks access before it looks for the file, so the file need not exist.
    """
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, "config.json", repo_type=kind, revision=revision, endpoint=endpoint)
    try:
        get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.GatedRepoError:
        page = f"{endpoint}/datasets/{name}" if kind == "dataset" else f"{endpoint}/{name}"
        return Obstacle("It is gated", f"Ask for access at {page} and then {_LOG_IN}")
    except errors.RevisionNotFoundError:
        return Obstacle(f"It has no revision {revision!r}", "Use one of its branches, tags or commits")
    except errors.RepositoryNotFoundError:  # the Hub gives the same answer for a missing and a private repository
        cause = "The Hub has nothing of that name, or it is private"
        return Obstacle(cause, f"Check the spelling, and for a private repository {_LOG_IN}")
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403):
            advice = f"Create a token with read access, and {_LOG_IN}"
            return Obstacle(f"The Hub refused the token (HTTP {status})", advice)
        return _unreachable(endpoint, f"HTTP {status}") if status >= 500 else None
    except Exception as error:  # huggingface_hub's HTTP library differs between versions
        return _unreachable(endpoint, first_line(error))
    return None


def _unreachable(endpoint: str, why: str) -> Obstacle:
    advice = (
        "The cache lacks it too. Check the name, the network and any proxy, raise HF_HUB_ETAG_TIMEOUT on a slow "
        "connection, or copy it from another machine and pass the path of its folder"
    )
    return Obstacle(f"The Hub at {endpoint} cannot be reached ({why})", advice, unreachable=True)
