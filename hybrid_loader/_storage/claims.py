"""Telling the other processes that use a folder which units of work this one is doing.

A claim is an empty file named `<owner>.<unit>`. A process writes its claim, lists all claims, and
starts the unit only if no live process has claimed it too. Of two that claim a unit at once, at
least one sees the other, so no conditional put is needed. A claim is deleted when its unit ends,
which keeps the listing as short as the work in progress.

Each process also replaces a heartbeat file, `<owner>.beat<count>`, every few seconds. Another
process considers it dead once its files have not changed for `PATIENCE` seconds, measured by the
observer's own clock. A wrong guess only means that a unit is done twice.
"""

import collections
import contextlib
import hashlib
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Iterable

from hybrid_loader._core import daemons
from hybrid_loader._core.errors import StorageError
from hybrid_loader._storage.folders import Folder
from hybrid_loader._storage.threads import at_once

CLAIMS = ".claims"
"""The subfolder for claims. It is gone once all processes have ended normally."""
HEARTBEAT, PATIENCE = 2.0, 10.0
_CLAIM = re.compile(r"([0-9a-f]{16}-[0-9a-f]{16}-\d{1,9})\.(\w+)")


class Claims:
    """The claims of one call, and what it last saw of the others'. One thread uses it."""

    def __init__(self, folder: Folder) -> None:
        self._folder = folder / CLAIMS
        self._owner = f"{secrets.token_hex(8)}-{_host()}-{os.getpid()}"
        self._written: set[str] = set()
        self._contested: set[str] = set()
        """The claims that are written, but whose units another process has claimed too."""
        self._rivals: dict[str, str] = {}
        """For each unit that other live processes claim, the first of them by name."""
        self._seen: dict[str, tuple[set[str], float]] = {}
        """For each other process, its files and since when they have been the same."""
        self._ended = threading.Event()
        self._thread = daemons.start("claims", self._send_heartbeats, stop=self._ended.set)

    def is_taken(self, unit: str) -> bool:
        """Whether a live process other than this one had claimed the unit at the last look."""
        return _digest(unit) in self._rivals

    def take(self, units: list[str]) -> list[str]:
        """Claims the units, and returns those that this process now has alone."""
        keys = set(map(_digest, units))
        new = keys - self._written
        self._written |= keys
        self._contested |= keys
        at_once(self._write, new, self._folder.is_remote)
        self.look()
        self._contested -= keys - self._rivals.keys()
        return [unit for unit in units if not self.is_taken(unit)]

    def release(self, units: Iterable[str]) -> None:
        self._withdraw(self._written.intersection(map(_digest, units)))

    def look(self) -> None:
        """Lists the claims, and deletes those of dead processes."""
        before, owners = time.monotonic(), collections.defaultdict[str, set[str]](set)
        for claim in map(_CLAIM.fullmatch, self._folder.names()):
            if claim and claim[1] != self._owner:
                owners[claim[1]].add(claim[2])
        seen, dead, self._rivals = {}, [], {}
        for owner, keys in sorted(owners.items(), reverse=True):
            former, since = self._seen.get(owner, (None, 0.0))
            seen[owner] = keys, since if keys == former else time.monotonic()
            if before - seen[owner][1] > PATIENCE or _has_exited(owner):
                dead += [f"{owner}.{key}" for key in keys]
            else:
                self._rivals |= dict.fromkeys(keys, owner)
        self._seen = seen
        with contextlib.suppress(StorageError):  # They may be another user's files.
            at_once(self._folder.delete, dead, self._folder.is_remote)
        # Of those who want one unit, the first by name keeps its claim and the others give way.
        first = {key for key, rival in self._rivals.items() if rival < self._owner}
        self._withdraw(self._contested & first)

    def close(self) -> None:
        """Deletes this process's files, but does not wait long for a storage that has stalled."""
        self._ended.set()
        self._thread.join(PATIENCE / 2)

    def _write(self, key: str) -> None:
        self._folder.write(f"{self._owner}.{key}", b"", durable=False)

    def _delete(self, key: str) -> None:
        with contextlib.suppress(StorageError):  # It expires once this call has ended.
            self._folder.delete(f"{self._owner}.{key}")

    def _withdraw(self, keys: set[str]) -> None:
        at_once(self._delete, keys, self._folder.is_remote)
        self._written -= keys
        self._contested -= keys

    def _send_heartbeats(self) -> None:
        count = 0
        while not self._ended.wait(HEARTBEAT):
            with contextlib.suppress(StorageError):
                self._write(f"beat{count + 1}")
                self._delete(f"beat{count}")
                count += 1
        for key in [*self._written, *([f"beat{count}"] if count else [])]:
            self._delete(key)
        self._folder.remove_if_empty()


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _host() -> str:
    """An id of this host and PID namespace. Processes that share it can check each other's ids."""
    namespace = os.readlink(link) if os.path.islink(link := "/proc/self/ns/pid") else ""
    return _digest(socket.gethostname() + namespace)


def _has_exited(owner: str) -> bool:
    """True if the owner ran on this host and has ended, which is quicker than its heartbeat."""
    _, host, process = owner.split("-")
    try:
        if host == _host():
            os.kill(int(process), 0)  # Signal 0 is not sent. It only asks if the process exists.
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
