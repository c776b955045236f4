"""moto's S3 server on loopback, with one bucket."""

import contextlib
import uuid
from typing import Any, NamedTuple

import pytest


class Bucket(NamedTuple):
    url: str
    options: dict[str, Any]
    """The `storage_options` that reach it."""
    client: Any
    """boto3's, so that a test does not write with the library that it reads with."""

    def put(self, name, data):
        self.client.put_object(Bucket=self.url.removeprefix("s3://"), Key=name, Body=data)

    def delete(self, name):
        self.client.delete_object(Bucket=self.url.removeprefix("s3://"), Key=name)


@contextlib.contextmanager
def serve_bucket():
    """Use it as `with serve_bucket() as bucket`."""
    pytest.importorskip("s3fs")
    boto3, moto = pytest.importorskip("boto3"), pytest.importorskip("moto.server")
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        # With these and `endpoint_url`, no client looks for another host or for real keys.
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_ACCESS_KEY_ID", "dummy")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "dummy")
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        server = moto.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        server.start()
        stack.callback(server.stop)
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client, name = boto3.client("s3", endpoint_url=endpoint), uuid.uuid4().hex
        stack.callback(client.close)
        client.create_bucket(Bucket=name)
        yield Bucket(
            f"s3://{name}", {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}, client
        )


@contextlib.contextmanager
def requests_to_s3():
    """A list that gets the method and the path of each request to the server."""
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication as Application

    requests, answer = [], Application.__call__

    def noted(application, environ, start_response):
        requests.append((environ["REQUEST_METHOD"], environ["PATH_INFO"]))
        return answer(application, environ, start_response)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Application, "__call__", noted)
        yield requests
