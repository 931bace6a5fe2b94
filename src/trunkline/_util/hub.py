"""Asks the Hub once whether it gives a repository, so that a load neither waits on it nor fails obscurely.

Left alone, the libraries try each missing file for half a minute or more, and some requests have no time limit.
"""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from trunkline._util.notices import notice
from trunkline.errors import first_line

KEPT_SECONDS = 120  # for which an answer stands, unless a load fails
_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@dataclass(frozen=True)
class Obstacle:
    cause: str
    advice: str
    chosen: bool = False  # by the user, who need not be told
    unreachable: bool = False  # and so the same for every repository

    def __str__(self) -> str:
        return f"{self.cause}. {self.advice}."


_answers: dict[tuple[Any, ...], tuple[float, Obstacle | None]] = {}
_announced: set[tuple[str, Obstacle]] = set()


@contextmanager
def reaching(name: str, kind: str = "model", options: Mapping[str, Any] | None = None) -> Iterator[Obstacle | None]:
    """Gives what keeps the Hub from serving `name`, if anything does. The libraries then read their caches alone."""
    obstacle = _obstacle(name, kind, options or {})
    with ExitStack() as stack:
        for module in filter(None, map(sys.modules.get, ("huggingface_hub.constants", "datasets.config"))):
            if obstacle and not module.HF_HUB_OFFLINE:  # they read the variable once, at import
                stack.callback(setattr, module, "HF_HUB_OFFLINE", False)
                vars(module)["HF_HUB_OFFLINE"] = True
        try:
            yield obstacle
        except Exception:
            _answers.clear()  # the user may mend the cause, and try again in this process
            raise


def announce_cached(name: str, obstacle: Obstacle | None) -> None:
    if obstacle and not obstacle.chosen and (name, obstacle) not in _announced:
        _announced.add((name, obstacle))
        notice(f"Using the cached copy of {name}. {obstacle.cause}.")


def _obstacle(name: str, kind: str, options: Mapping[str, Any]) -> Obstacle | None:
    from huggingface_hub import constants

    if constants.HF_HUB_OFFLINE or options.get("local_files_only"):
        switch = "HF_HUB_OFFLINE" if constants.HF_HUB_OFFLINE else "local_files_only"
        return Obstacle(f"{switch} is set, and the cache lacks it", f"Check the name, or unset {switch} once", True)
    everything = (constants.ENDPOINT,)
    question = (*everything, name, kind, options.get("revision"), options.get("token"))
    for when, answer in filter(None, map(_answers.get, (everything, question))):
        if time.monotonic() - when < KEPT_SECONDS:
            return answer
    answer = _ask(*question)
    _answers[everything if answer and answer.unreachable else question] = time.monotonic(), answer
    return answer


def _ask(endpoint: str, name: str, kind: str, revision: str | None, token: Any) -> Obstacle | None:
    """The Hub checks access before it looks for the file, so the file need not exist."""
    from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(name, "config.json", repo_type=kind, revision=revision, endpoint=endpoint)
    try:
        get_hf_file_metadata(url, token=token, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except errors.GatedRepoError:
        page = f"{endpoint}/{'datasets/' * (kind == 'dataset')}{name}"
        return Obstacle("It is gated", f"Ask for access at {page} and then {_LOG_IN}")
    except errors.RevisionNotFoundError:
        return Obstacle(f"It has no revision {revision!r}", "Give one of its branches, tags or commits")
    except errors.RepositoryNotFoundError:  # the Hub does not tell a stranger which it is
        cause = "The Hub has nothing of that name, or it is private"
        return Obstacle(cause, f"Check the spelling, and for a private one {_LOG_IN}")
    except errors.HfHubHTTPError as error:
        if (status := error.response.status_code) in (401, 403):
            return Obstacle(f"The Hub refused the token (HTTP {status})", f"Make one that may read it, and {_LOG_IN}")
        return _unreachable(endpoint, f"HTTP {status}") if status >= 500 else None
    except Exception as error:  # the HTTP library under it differs from version to version
        return _unreachable(endpoint, first_line(error))
    return None


def _unreachable(endpoint: str, why: str) -> Obstacle:
    advice = (
        "The cache lacks it too. Check the name, the network and any proxy, raise HF_HUB_ETAG_TIMEOUT on a slow line, "
        "or copy it from another machine and name its folder"
    )
    return Obstacle(f"The Hub at {endpoint} cannot be reached ({why})", advice, unreachable=True)
