"""A folder that we write to, on a disk or at a URL, in which each file is whole or absent."""

import abc
import contextlib
import dataclasses
import errno
import hashlib
import os
import secrets
from collections.abc import Mapping
from typing import Any, ClassVar

from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage import errors, url_errors, urls
from hybrid_loader._storage.files import File, LocalFile

DRAFTS = ".drafts"
"""The subfolder for files that are being written. It exists only while it holds some."""
_ATTEMPTS = 20

Data = bytes | bytearray | memoryview


def folder_at(
    path: str | os.PathLike[str], storage_options: Mapping[str, Any] | None = None, *, what: str
) -> "Folder":
    """The folder at a path or URL. It need not exist, and nothing is asked of the storage.

    `what` names the caller in errors, such as "hl.prepare".
    """
    name = os.path.expanduser(os.fsdecode(path).removeprefix("file://"))
    if not name:
        raise ValueError(f"the folder given to {what} is an empty string.")
    if not urls.is_url(name):
        return LocalFolder(os.path.abspath(name))
    store = urls.Store(name, storage_options, what)
    return RemoteFolder(urls.shown(name).rstrip("/"), store.root.rstrip("/"), store)


@dataclasses.dataclass(frozen=True)
class Folder(abc.ABC):
    """Files by name. It can be pickled and used from any thread, and it caches nothing.

    A name has no slash: use `folder / "sub"` for a subfolder. Every failure is a `StorageError`.
    """

    path: str
    """The absolute path, or the URL without its password and query."""
    is_remote: ClassVar[bool] = False

    @abc.abstractmethod
    def __truediv__(self, name: str) -> "Folder": ...

    @abc.abstractmethod
    def write(self, name: str, data: Data, *, durable: bool = True) -> None:
        """Makes or replaces a file, and the folder if need be. No reader ever sees a part of it.

        With `durable=False` a local write does not wait for the disk, so a power cut may damage it.
        """

    @abc.abstractmethod
    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        """The slice `[start:stop]` of a file, in one request, or None if there is no such file."""

    @abc.abstractmethod
    def file(self, name: str) -> File | None:
        """The file as it is now, with its size and version, or None if there is none."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """The sorted names of the files and subfolders, or none if the folder does not exist."""

    def files(self) -> dict[str, File]:
        """All the files by name, as they are now."""
        return {name: file for name in self.names() if (file := self.file(name))}

    @abc.abstractmethod
    def delete(self, name: str) -> None:
        """Deletes a file, if it exists."""

    def remove_if_empty(self) -> None:  # noqa: B027
        """Removes the folder itself. In a bucket, an empty folder is gone already."""


@dataclasses.dataclass(frozen=True)
class LocalFolder(Folder):
    """A file is written in the subfolder `DRAFTS`, and then renamed."""

    def __truediv__(self, name: str) -> "LocalFolder":
        return LocalFolder(self._path_of(name))

    def write(self, name: str, data: Data, *, durable: bool = True) -> None:
        for attempt in range(1, _ATTEMPTS + 1):
            try:
                return self._write(name, data, durable)
            except OSError as error:
                # Another writer may have removed the draft, or a folder that was empty.
                is_race = error.errno in (errno.ENOENT, errno.EEXIST, errno.ESTALE)
                if attempt == _ATTEMPTS or not is_race:
                    raise _unwritable(self._path_of(name), error) from None

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        try:
            with open(self._path_of(name), "rb") as file:
                first, end, _ = slice(start, stop).indices(os.fstat(file.fileno()).st_size)
                file.seek(first)
                return file.read(max(0, end - first))
        except FileNotFoundError:
            return None
        except OSError as error:
            raise errors.unreadable(self._path_of(name), error) from None

    def file(self, name: str) -> File | None:
        try:
            return None if os.path.isdir(path := self._path_of(name)) else LocalFile.at(path)
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.path) if name != DRAFTS)
        except OSError as error:
            if error.errno in (errno.ENOENT, errno.ESTALE):
                return []
            raise errors.unreadable(self.path, error) from None

    def delete(self, name: str) -> None:
        try:
            os.unlink(self._path_of(name))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE):
                raise _unwritable(self._path_of(name), error) from None

    def remove_if_empty(self) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.path)

    def _path_of(self, name: str) -> str:
        return os.path.join(self.path, name)

    def _write(self, name: str, data: Data, durable: bool) -> None:
        if not len(data) and not durable:  # An empty file is whole from the start.
            os.makedirs(self.path, exist_ok=True)
            open(self._path_of(name), "wb").close()
            return
        drafts, prefix = self / DRAFTS, hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
        draft = prefix + secrets.token_hex(8)
        os.makedirs(drafts.path, exist_ok=True)
        try:
            with open(os.path.join(drafts.path, draft), "wb") as file:
                file.write(data)
                file.flush()
                if durable:
                    os.fsync(file.fileno())
            os.replace(file.name, self._path_of(name))
            # Delete the drafts of killed writers. A writer that is still alive will try again.
            for other in (x for x in drafts.names() if x.startswith(prefix)):
                drafts.delete(other)
        finally:
            with contextlib.suppress(OSError):
                drafts.delete(draft)
            drafts.remove_if_empty()
        if durable:
            with contextlib.suppress(OSError):  # Some mounts cannot sync a folder.
                descriptor = os.open(self.path, os.O_RDONLY)
                try:
                    os.fsync(descriptor)
                finally:
                    os.close(descriptor)


def _unwritable(path: str, error: OSError) -> StorageError:
    message = f"could not write {path} ({error.strerror or error})."
    if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return StorageError(
            f"{message} The disk is full, or a quota or a limit on file size is reached. Free "
            "some space and run again, or use a folder on another disk."
        )
    if isinstance(error, PermissionError) or error.errno == errno.EROFS:
        return errors.AccessError(f"{message} Use a folder that you may write to.")
    return StorageError(message)


@dataclasses.dataclass(frozen=True)
class RemoteFolder(Folder):
    """A file is written with one put, which an object store shows only once it is complete."""

    location: str = dataclasses.field(repr=False)
    """The path as the file system spells it."""
    store: urls.Store = dataclasses.field(repr=False, compare=False)
    is_remote: ClassVar[bool] = True

    def __truediv__(self, name: str) -> "RemoteFolder":
        return RemoteFolder(f"{self.path}/{name}", f"{self.location}/{name}", self.store)

    def write(self, name: str, data: Data, *, durable: bool = True) -> None:
        path = f"{self.location}/{name}"

        def put(system: Any) -> None:
            if system.async_impl:
                system.pipe_file(path, bytes(data))
                return
            # The others, such as SFTP and HDFS, have real folders and show a file as it grows.
            draft = f"{self.location}/{DRAFTS}.{secrets.token_hex(8)}"
            system.makedirs(self.location, exist_ok=True)
            system.pipe_file(draft, bytes(data))
            system.mv(draft, path)

        try:
            self.store.request(path, put)
        except StorageError as error:
            reason = "its bucket does not exist." if isinstance(error, FileNotFoundError) else error
            raise type(error)(f"could not write {self.path}/{name}: {reason}") from None

    def read(self, name: str, start: int | None = None, stop: int | None = None) -> bytes | None:
        path = f"{self.location}/{name}"

        def get(system: Any) -> bytes:
            try:
                # With no range, s3fs looks the file up first, and may fetch it in several parts.
                return system.cat_file(path, start=start or 0, end=stop)
            except Exception as error:
                # S3 refuses a range that starts at or past the end, even in an empty file.
                if url_errors.answer(error).status == 416:
                    return b""
                raise

        try:
            return self.store.request(path, get)
        except FileNotFoundError:
            return None

    def file(self, name: str) -> File | None:
        try:
            return self.store.lookup(f"{self.location}/{name}")
        except FileNotFoundError:
            return None

    def names(self) -> list[str]:
        try:
            entries = self.store.entries(self.location)
        except FileNotFoundError:
            return []
        return sorted(x.name for x in entries if not x.name.startswith(DRAFTS))

    def files(self) -> dict[str, File]:
        """It takes one listing, if that tells each file's size and version."""
        entries = [x for x in self.store.entries(self.location) if not x.is_folder]
        return {x.location.rpartition("/")[2]: x for x in self.store.files_of(entries)}

    def delete(self, name: str) -> None:
        path = f"{self.location}/{name}"
        with contextlib.suppress(FileNotFoundError):
            self.store.request(path, lambda system: system.rm_file(path))
