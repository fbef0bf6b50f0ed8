"""Loopback servers that the tests start."""

import socket
import threading
import uuid
from contextlib import contextmanager

import fsspec
from moto.server import ThreadedMotoServer
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer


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


@contextmanager
def start_ftp_server(directory, user, password):
    """Yield the address of a new FTP server on which `user` may change `directory`."""
    authorizer = DummyAuthorizer()
    authorizer.add_user(user, password, str(directory), perm="elradfmw")
    handler = type("Handler", (FTPHandler,), {"authorizer": authorizer, "auth_failed_timeout": 0})
    server = FTPServer(("127.0.0.1", 0), handler, ioloop=IOLoop())
    is_stopped = threading.Event()

    def serve_requests():
        while not is_stopped.is_set():
            server.ioloop.loop(0.01, blocking=False)
        server.close_all()

    thread = threading.Thread(target=serve_requests, daemon=True)
    thread.start()
    try:
        yield "{}:{}".format(*server.address)
    finally:
        is_stopped.set()
        thread.join()
