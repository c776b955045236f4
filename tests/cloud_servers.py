"""Loopback servers that speak enough of two cloud APIs for their real clients to read a folder.

They are written from the clients' source, so they show that we use the clients rightly, and not
how the real services behave.
"""

import contextlib
import hashlib
import json
import select
import urllib.parse
from pathlib import Path

import pytest

from tests.http_server import Handler, Server


class _ApiHandler(Handler):
    def send_json(self, value, status=200, headers=()):
        self.send(status, "application/json", json.dumps(value), headers)

    def parts(self):
        """The request's path, and its query as a dict."""
        path, _, query = self.path.partition("?")
        return urllib.parse.unquote(path), dict(urllib.parse.parse_qsl(query))


class _CloudStorage(_ApiHandler):
    """The JSON API, with one bucket whose name is "bucket"."""

    def do_GET(self):
        # With each lookup, gcsfs asks whether the path is a folder, and does not wait for the
        # answer. That request may arrive at any later time, so it is not counted.
        query = self.parts()[1]
        if query.get("maxResults") != "1":
            return super().do_GET()
        # If the answer is "no" and comes first, gcsfs looks the file up again, and that request
        # could be counted late. So for a file, let the client hang up instead.
        is_file = Path(self.directory, query.get("prefix", "")).is_file()
        if is_file and not self.server.refusal and select.select([self.connection], [], [], 5)[0]:
            self.close_connection = True
            return None
        return self.send(*self.server.refusal) if self.server.refusal else self.answer(False)

    def answer(self, is_short):
        (path, query), root = self.parts(), Path(self.directory)
        name = path.partition("/b/bucket/o")[2].removeprefix("/")
        file = root / name
        if not name:
            folder = root / query.get("prefix", "")
            inside = sorted(folder.iterdir()) if folder.is_dir() else []
            prefixes = [f"{x.relative_to(root)}/" for x in inside if x.is_dir()]
            items = [self._described(x) for x in inside if x.is_file()]
            return self.send_json({"kind": "storage#objects", "prefixes": prefixes, "items": items})
        if not file.is_file() or query.get("generation") not in (None, _generation(file)):
            return self.send_json({"error": {"code": 404, "message": "No such object"}}, 404)
        if query.get("alt") == "media":
            return self.send_file(file, is_short)
        return self.send_json(self._described(file))

    def _described(self, file):
        name, size = str(file.relative_to(self.directory)), str(file.stat().st_size)
        return {"bucket": "bucket", "name": name, "size": size, "generation": _generation(file)}


def _generation(file):
    return str(file.stat().st_mtime_ns)


class _Hub(_ApiHandler):
    """One dataset, "user/corpus". As on the Hub, a download of a large file is redirected."""

    def do_POST(self):
        form = self.rfile.read(int(self.headers["Content-Length"])).decode()
        self.asked = urllib.parse.parse_qs(form)["paths"]
        self.do_GET()

    def answer(self, is_short):
        path, root = self.parts()[0], Path(self.directory)
        if path.startswith("/cdn/"):
            return self.send_file(root / path.removeprefix("/cdn/"), is_short)
        action, _, rest = (
            path.partition("/datasets/user/corpus")[2].removeprefix("/").partition("/")
        )
        file = root / rest.removeprefix("main").removeprefix("/")
        if action in ("", "revision"):
            return self.send_json({"id": "user/corpus"})
        if action == "paths-info":
            files = [root / name for name in self.asked]
            return self.send_json([self._described(x) for x in files if x.exists()])
        if action == "tree" and file.is_dir():
            return self.send_json([self._described(x) for x in sorted(file.iterdir())])
        if action == "resolve" and file.is_file():
            found = self._described(file)
            tag = found["lfs"]["oid"] if "lfs" in found else found["oid"]
            place = urllib.parse.quote(f"/cdn/{found['path']}")
            return self.send_json("", 302, [("Location", place), ("X-Linked-ETag", f'"{tag}"')])
        return self.send_json({"error": "Not found"}, 404, [("X-Error-Code", "EntryNotFound")])

    def _described(self, file):
        name = str(file.relative_to(self.directory))
        if file.is_dir():
            return {"type": "directory", "path": name, "oid": "0"}
        data = file.read_bytes()
        found = {"type": "file", "path": name, "size": len(data)}
        found["oid"] = hashlib.sha1(data).hexdigest()
        if file.suffix != ".jsonl":
            digest = hashlib.sha256(data).hexdigest()
            found["lfs"] = {"oid": digest, "size": len(data), "pointerSize": 130}
            found["xetHash"] = digest[::-1]
        return found


@contextlib.contextmanager
def serve_cloud_storage(folder):
    """Gives the server, the folder's URL and the `storage_options` that reach it."""
    with pytest.MonkeyPatch.context() as patch, Server(folder, handler=_CloudStorage) as server:
        # The default client would also ask for the bucket's kind over gRPC, which we do not serve.
        patch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
        # With these, it asks no other host for anything, such as a metadata server.
        patch.setenv("STORAGE_EMULATOR_HOST", server.url)
        patch.setenv("GCSFS_NO_TELEMETRY", "1")
        patch.setenv("NO_GCE_CHECK", "true")
        gcsfs = pytest.importorskip("gcsfs")
        assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem
        yield server, "gs://bucket", {"endpoint_url": server.url, "token": "anon"}


@contextlib.contextmanager
def serve_hub(folder):
    """Gives the server, the folder's URL and the `storage_options` that reach it."""
    hub = pytest.importorskip("huggingface_hub")
    with pytest.MonkeyPatch.context() as patch, Server(folder, handler=_Hub) as server:

        def refuse_other_hosts(request):
            if not str(request.url).startswith(f"{server.url}/"):
                pytest.fail(f"the client was about to ask for {request.url}")

        hooks = hub.get_session().event_hooks
        patch.setitem(hooks, "request", [refuse_other_hosts, *hooks["request"]])
        patch.setattr(hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        patch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        yield server, "hf://datasets/user/corpus", {"endpoint": server.url, "token": False}
