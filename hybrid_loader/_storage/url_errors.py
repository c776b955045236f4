"""Turning what fsspec's file systems raise into errors with the server's reason and no secret."""

import re
import urllib.parse
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import errors

_LASTING = (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError)
_CREDENTIALS = re.compile(r"Credential|Token|RefreshError|Authoriz|ProfileNotFound")
"""Matches the error codes of S3, and the exception classes of clients that cannot sign in."""
_NOT_SECRET = re.compile(r".*(endpoint|region|project|profile|accept|user.agent).*", re.IGNORECASE)
_SHORTEST_SECRET = 5
_LONGEST_REASON = 500


class StatusError(Exception):
    """An HTTP server has answered with an error status."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(status, message)
        self.status, self.message = status, message


class Answer(NamedTuple):
    """What the server said. The status is None if the request got no answer."""

    status: int | None
    reason: str


def shown(url: str) -> str:
    """The URL, or a text with URLs in it, without the parts that may be secret."""
    url = re.sub(r"(https?://)[^/?\s]*@", r"\1", url)
    url = re.sub(r"(?<=://)([^/@:]*):[^/]*@", r"\1@", url)
    url = re.sub(r"(://[^?]*)\?[\w-]{2,}=[^/]*(&.*)?$", r"\1", url)
    return re.sub(r"(https?://[^?]*)\?.*", r"\1", url)


def answer(error: BaseException) -> Answer:
    """Each library keeps the status somewhere else, and some only in an exception's cause."""
    cause: Any = error
    while cause is not None:
        response, message = getattr(cause, "response", None), getattr(cause, "message", "")
        if isinstance(response, dict) and "ResponseMetadata" in response:  # botocore
            said = [response["Error"].get(key) for key in ("Code", "Message")]
            reason = ": ".join(x for x in said if x and not x.isdigit())
            return Answer(response["ResponseMetadata"].get("HTTPStatusCode"), reason)
        if status := getattr(response, "status_code", None):  # huggingface_hub
            return Answer(status, getattr(cause, "server_message", None) or "")
        # The `code` of a cause may be that of aiohttp's parser, which no server has sent.
        status = getattr(cause, "status", None) or (cause is error and getattr(cause, "code", None))
        if isinstance(status, int) and status >= 300:  # aiohttp and gcsfs
            return Answer(status, str(message).removesuffix(f", {status}"))
        cause = cause.__cause__
    # gcsfs raises a plain OSError or ValueError for these two.
    if match := re.fullmatch(r"(Forbidden|Bad Request): .*\n([\s\S]*)", str(error)):
        return Answer(403 if match[1] == "Forbidden" else 400, match[2])
    return Answer(None, f"{type(error).__name__}: {error}")


def is_transient(error: BaseException) -> bool:
    """True if the same request may succeed in a moment."""
    status, reason = answer(error)
    if status:
        return status >= 500 or status in (408, 429) or reason.startswith("RequestTimeout:")
    is_lasting = isinstance(error, (*_LASTING, TypeError, ValueError))
    return not (is_lasting or _CREDENTIALS.search(type(error).__name__))


def failure(url: str, error: BaseException, attempts: int, secrets: list[str]) -> StorageError:
    """The error to raise. It must get no cause, since a library's exception may hold secrets."""
    status, reason = answer(error)
    code = reason.partition(":")[0]
    reason = shown(reason)
    for secret in secrets:
        reason = reason.replace(secret, "***")
    reason = " ".join(reason.split())[:_LONGEST_REASON].rstrip(".")
    said = ", ".join(filter(None, [f"status {status}" if status else "", reason]))
    is_credentials = status in (None, 400) and _CREDENTIALS.search(code)
    if status in (401, 403) or is_credentials or isinstance(error, PermissionError):
        return errors.AccessError(
            f"access to {url} is refused ({said}). Check your credentials and storage_options."
        )
    if status == 404 or isinstance(error, FileNotFoundError):
        said = f" ({said})" if status else ""
        return errors.MissingFileError(f"no file matches {url}{said}. Check the URL.")
    tries = f" in {attempts} attempts" if attempts > 1 else ""
    return StorageError(f"could not read {url}{tries} ({said}).")


def secrets_in(url: str, options: Mapping[str, Any]) -> list[str]:
    """The texts that a server or a client must not repeat in our messages, the longest first."""
    found = [*re.findall(r"://([^/]*)@", url), *_texts(options)]
    found = [word for text in found for word in (text, text.split(":")[-1], *text.split()[1:])]
    found += re.findall(r"[?&][^=&]*=([^&]{16,})", url)
    found += [change(x) for x in found for change in (urllib.parse.quote, urllib.parse.unquote)]
    return sorted({x for x in found if len(x) >= _SHORTEST_SECRET}, key=len, reverse=True)


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, Mapping):
        value = [item for key, item in value.items() if not _NOT_SECRET.fullmatch(str(key))]
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _texts(item)
