"""Uploads to the Hugging Face Hub. Only the files that are listed are uploaded, never a whole folder."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from trunkline._util.notices import notice, warn
from trunkline._util.redact import remember
from trunkline.config.training import TrainingConfig
from trunkline.engine.folders import stale
from trunkline.errors import TrunklineError, first_line
from trunkline.sharing.card import README, is_ours

STAGING = ".trunkline-upload-"
Files = Mapping[str, Path]  # path in the repository -> local file


@dataclass(frozen=True)
class HubRepository:
    """A model repository on the Hub, with the revision and the token to write to it."""

    id: str
    revision: str | None
    token: str | None = field(repr=False)

    @classmethod
    def open(cls, name: str, revision: str | None, token: str | None, private: bool | None) -> "HubRepository":
        """Creates the repository and the branch if they are missing, and checks that the token has write access."""
        token = (token or get_token() or "").strip()
        if not token:
            raise TrunklineError("push_to_hub needs a token with write access. Run hf auth login, or set HF_TOKEN.")
        if not (token.isascii() and token.isprintable()):  # the client's own error would quote the token
            raise TrunklineError("The Hub token holds a line break or another invalid character. Copy it again.")
        remember(token, "token")
        api = HfApi(token=token)
        with _explained(f"push_to_hub cannot write to {name!r}", "Check hub_model_id, the token and the network."):
            repo_id = api.create_repo(name, private=private, exist_ok=True).repo_id
            api.auth_check(repo_id, write=True)
            if private and not api.repo_info(repo_id).private:
                raise TrunklineError(
                    f"hub_private_repo is set, and {repo_id} exists and is public. Make it private, or change "
                    "hub_model_id."
                )
            if revision not in (None, "main") and not str(revision).startswith("refs/"):
                api.create_branch(repo_id, branch=str(revision), exist_ok=True)
        return cls(repo_id, revision, token)

    def commit(self, files: Files, message: str, base: str) -> Any:
        """Uploads `files` and deletes outdated ones in a single commit, so that nobody can load half of a model.

        `base` is the name of the model that training started from.
        """
        api = HfApi(token=self.token)
        files = dict(files)
        present = api.list_repo_files(self.id, revision=self.revision)
        if README in present and README in files and is_ours(files[README]) and not self._card_is_ours(api):
            notice(f"The README.md of {self.id} was written or edited on the Hub, and is kept.")
            del files[README]
        folders = {name.partition("/")[0] for name in files if "/" in name}
        old = stale(present, files, is_base=base == self.id)
        old += [name for name in present if "/" in name and name not in files and name.partition("/")[0] in folders]
        old = sorted(set(old))
        operations: list[Any] = [CommitOperationDelete(name) for name in old]
        operations += [CommitOperationAdd(name, path) for name, path in files.items()]
        commit = api.create_commit(self.id, operations, commit_message=message, revision=self.revision)
        if old:
            notice(f"Removed from {self.id}, whose history keeps them: {', '.join(old)}.")
        return commit

    def _card_is_ours(self, api: HfApi) -> bool:
        with tempfile.TemporaryDirectory() as folder:
            return is_ours(Path(api.hf_hub_download(self.id, README, revision=self.revision, local_dir=folder)))


class Hub:
    """Manages one trainer's uploads, which reach the Hub in the order they were requested. Only rank 0 uses it."""

    def __init__(self, args: TrainingConfig) -> None:
        self.args = args
        self.repository: HubRepository | None = None
        self._opened_with: tuple[Any, ...] = ()
        self._worker = ThreadPoolExecutor(1, "trunkline-upload")
        self._pending: list[Future[Any]] = []

    def open(self, token: str | None = None, revision: str | None = None, private: bool | None = None) -> HubRepository:
        """Returns the repository to upload to. Each argument that is given overrides the config's option."""
        args = self.args
        name = args.hub_model_id or Path(os.path.abspath(args.output_dir)).name
        private = args.hub_private_repo if private is None else private
        wanted = name, revision or args.hub_revision, token or args.hub_token, private
        if self.repository is None or wanted != self._opened_with:
            self.repository, self._opened_with = HubRepository.open(*wanted), wanted
        return self.repository

    @property
    def busy(self) -> bool:
        self._pending = [upload for upload in self._pending if not upload.done()]
        return bool(self._pending)

    def wait(self) -> None:
        if self.busy:
            notice("Waiting for an upload to the Hub.")
            wait(self._pending)

    def upload(self, repository: HubRepository, folder: Path, files: Files, message: str, base: str) -> Any:
        """Waits for earlier uploads, then uploads `files`, which must all be in `folder`. Returns the commit."""
        self.wait()
        command = ["hf", "upload", repository.id, str(folder), *(f"--include={name}" for name in files)]
        if repository.revision:
            command.append(f"--revision={repository.revision}")
        advice = f"The model is safe in {folder}. Try again with trainer.push_to_hub(), or: {shlex.join(command)}"
        with _explained(f"The upload to {repository.id} failed", advice):
            commit = repository.commit(files, message, base)
        notice(f"The model is on the Hub as {repository.id}.")
        return commit

    def upload_later(self, repository: HubRepository, files: Mapping[str, Path | str], message: str, base: str) -> Any:
        """Starts an upload in the background and returns its future. A failed upload logs a warning.

        Each value of `files` is the path of a file, or the file's content as a string.
        """
        staging = Path(tempfile.mkdtemp(prefix=STAGING, dir=self.args.output_dir))

        def upload() -> Any:
            try:
                advice = "The local files are safe, and the next upload tries again."
                with _explained(f"An upload to {repository.id} failed", advice):
                    return repository.commit({name: staging / name for name in files}, message, base)
            except TrunklineError as error:
                warn(str(error))
                raise
            finally:
                shutil.rmtree(staging, ignore_errors=True)

        try:
            for name, content in files.items():
                _stage(content, staging / name)
        except OSError:
            shutil.rmtree(staging, ignore_errors=True)
            raise
        self._pending.append(self._worker.submit(upload))
        return self._pending[-1]

    def tidy(self) -> None:
        """Removes the staging folders that a killed run's uploads left behind."""
        if not self.busy:
            for folder in Path(self.args.output_dir).glob(f"{STAGING}*"):
                shutil.rmtree(folder, ignore_errors=True)


def _stage(content: Path | str, place: Path) -> None:
    """Links or copies a file to `place`, since a later save may delete or replace it during the upload."""
    place.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str):
        place.write_text(content, encoding="utf-8")
        return
    try:
        os.link(content, place)
    except OSError:  # some file systems have no links
        shutil.copyfile(content, place)


@contextmanager
def _explained(failure: str, advice: str) -> Iterator[None]:
    """Turns any exception in the block into a `TrunklineError` that gives `failure`, the cause and `advice`."""
    try:
        yield
    except TrunklineError:
        raise
    except Exception as error:  # the client, its transport and its storage backend share no exception class
        status = getattr(getattr(error, "response", None), "status_code", None)
        server_message = getattr(error, "server_message", None)
        cause = f"HTTP {status}: {server_message}" if status and server_message else first_line(error)
        raise TrunklineError(f"{failure} ({cause}). {advice}") from None
