"""The errors for a file that cannot be read.

A `StorageError` says that the records may be good, so `on_error="skip"` does not skip it.
"""

from hybrid_loader._core.errors import StorageError


class MissingFileError(StorageError, FileNotFoundError):
    """A file or folder is not there, or is there no longer."""


class AccessError(StorageError, PermissionError):
    """The storage refuses access."""


def unreadable(path: str, error: OSError) -> StorageError:
    """The error for a local file or folder on which a system call has failed."""
    message = f"could not read {path} ({error.strerror or error})."
    if isinstance(error, FileNotFoundError):
        return MissingFileError(f"{message} Restore it, or make the source again without it.")
    if isinstance(error, PermissionError):
        return AccessError(f"{message} Check its owner and mode.")
    return StorageError(message)


def changed(path: str) -> StorageError:
    return StorageError(
        f"{path} has changed since its source was made. Restore it, or make the source again."
    )


def link_to_nothing(path: str) -> StorageError:
    return MissingFileError(
        f"{path} is a link to nothing, where a folder of the data may be meant. Restore what it "
        "led to, or remove the link."
    )


def damaged(path: str, finding: object) -> OSError:
    """It is not a `StorageError`, since the storage works and the records themselves are bad."""
    return OSError(f"{path} is cut short or damaged ({finding}). Copy or write it again.")
