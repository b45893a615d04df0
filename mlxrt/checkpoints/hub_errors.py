"""Why a download failed, and what to do about it."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, errors

from mlxrt.checkpoints import files, hub_cache
from mlxrt.errors import LoadError, MlxrtError

_LOG_IN = "run `hf auth login` or set HF_TOKEN"


@contextmanager
def explained(name: str) -> Iterator[None]:
    try:
        yield
    except MlxrtError:
        raise
    except Exception as error:  # The hub's client lets those of its transports through.
        raise LoadError(_explain(name, _first_cause(error))) from error


def _first_cause(error: BaseException) -> BaseException:
    """The client reports most of the hub's refusals as a file that is not in the cache."""
    while isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    return error


def _explain(name: str, error: BaseException) -> str:
    repository, revision = hub_cache.split(name)
    if isinstance(error, errors.GatedRepoError):
        address = f"{constants.ENDPOINT}/{repository}"
        return f"{name} is gated: accept its terms at {address}, then {_LOG_IN}"
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repository} has no branch, tag or commit {revision!r}"
    # The client takes a token that has expired for a repository that is private.
    blames_token = "token" in str(getattr(error, "server_message", "")).lower()
    if isinstance(error, errors.RepositoryNotFoundError) and not blames_token:
        return (
            f"{name} is neither a folder nor a model on the hub: check the spelling, "
            "or run `hf auth login` if it is private"
        )
    if isinstance(error, errors.HfHubHTTPError) and error.response.is_client_error:
        status = error.response.status_code
        reason = files.one_line(Exception(error.server_message or error.response.reason_phrase))
        cure = f"; for another token, {_LOG_IN}" if status in (401, 403) else ""
        return f"the hub refused {name} ({status}): {reason}{cure}"
    is_on_disk = hub_cache.model(name) is not None
    if isinstance(error, errors.OfflineModeIsEnabled):
        state = "is on disk but was not updated" if is_on_disk else "is not fully downloaded"
        return f"{name} {state}, and HF_HUB_OFFLINE is set: unset it"
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return (
            f"cannot save {name} in {constants.HF_HUB_CACHE} ({error.strerror}): "
            "fix that, or point HF_HOME at another folder"
        )
    state = "was not updated" if is_on_disk else "is not on disk"
    return (
        f"{name} {state}, and downloading it from {constants.ENDPOINT} failed "
        f"({files.one_line(error)}): check the network and try again; finished files are kept"
    )
