"""Loopback servers that the tests start."""

import socket
import uuid
from contextlib import contextmanager

import fsspec
from moto.server import ThreadedMotoServer


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def start_s3_server():
    """Yield the URL of an empty bucket on a new S3 server, and the options that reach it.

    The explicit endpoint, region and keys keep the client from looking for any other service.
    """
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        options = {
            "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
            "key": "test",
            "secret": "test",
            "client_kwargs": {"region_name": "eu-west-1"},
            "config_kwargs": {"proxies": {}},
        }
        bucket = f"bucket-{uuid.uuid4().hex[:8]}"
        fsspec.filesystem("s3", **options).mkdir(bucket)
        yield f"s3://{bucket}", options
    finally:
        server.stop()
