"""Serve a model file over HTTP on loopback, from several processes that share its memory.

Each process reloads the model when the file is replaced. The service needs the ``service`` extra:

    python examples/service.py model.zip --port 8000 --workers 2
    curl localhost:8000/recommend --json '{"user": 17, "context": {"action": "buy"}}'
    curl localhost:8000/session --json '{"events": [{"item": 3, "action": "view"}]}'
"""

import argparse
import logging
import os
import threading
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import FastAPI
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field, StrictInt, StrictStr

import daskhoals as dh

MODEL_PATH_VARIABLE = "DASKHOALS_MODEL_PATH"  # Passes the path to uvicorn's worker processes.
POLL_INTERVAL_SECONDS = 0.5
logger = logging.getLogger("uvicorn.error")

type Id = StrictInt | Annotated[StrictStr, Field(max_length=1000)]


class ListRequest(BaseModel):
    """The options that both endpoints accept. Their limits bound the work of one request."""

    model_config = ConfigDict(extra="forbid")

    n: int = Field(10, ge=1, le=100)
    context: dict[str, Id] | None = None
    banned: list[Id] | None = Field(None, max_length=1000)

    def get_options(self):
        return {"n": self.n, "context": self.context, "banned": self.banned}


class UserRequest(ListRequest):
    user: Id


class SessionRequest(ListRequest):
    events: list[dict[str, Id | float]] = Field(min_length=1, max_length=1000)


class ModelReloader:
    """Holds the newest model that loaded. A request uses the one that it found at its start."""

    def __init__(self, path):
        self.path, self.stop_event = path, threading.Event()
        self.file_version, self.load_count = self.read_file_version(), 0
        self.load_model()

    def read_file_version(self):
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def load_model(self):
        # The assignment follows the warm-up, so no request waits for the new model.
        self.model = dh.load(self.path, mmap=True).warm_up()
        self.load_count += 1

    def poll_file(self):
        while not self.stop_event.wait(POLL_INTERVAL_SECONDS):
            try:
                if (file_version := self.read_file_version()) != self.file_version:
                    self.file_version = file_version
                    self.load_model()
            except Exception:
                logger.exception("Cannot load %s. The previous model stays in use.", self.path)


def format_response(recommendations):
    columns = recommendations.to_dict("list")
    return JSONResponse([dict(zip(columns, row)) for row in zip(*columns.values())])


def create_app():
    reloader = ModelReloader(Path(os.environ[MODEL_PATH_VARIABLE]))

    @asynccontextmanager
    async def run_reloader(_):
        threading.Thread(target=reloader.poll_file, daemon=True).start()
        yield
        reloader.stop_event.set()

    app = FastAPI(title="Recommendations", lifespan=run_reloader)

    @app.exception_handler(dh.InputError)
    async def reject_request(_, error):
        return JSONResponse({"detail": str(error)}, status_code=422)

    # A list takes about a millisecond of CPU time, so it runs directly on the event loop.
    @app.post("/recommend")
    async def recommend_for_user(request: UserRequest):
        return format_response(reloader.model.recommend([request.user], **request.get_options()))

    @app.post("/session")
    async def recommend_for_session(request: SessionRequest):
        options = request.get_options()
        return format_response(reloader.model.recommend_from(request.events, **options))

    @app.get("/health")
    async def get_health():
        return {"process_id": os.getpid(), "load_count": reloader.load_count}

    return app


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", type=Path, help="a local file that save wrote")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    if not args.model.is_file():
        parser.error(f"there is no file {args.model}")
    os.environ[MODEL_PATH_VARIABLE] = str(args.model.absolute())
    uvicorn.run(
        "service:create_app",
        factory=True,
        app_dir=str(Path(__file__).parent),
        host="127.0.0.1",
        port=args.port,
        workers=args.workers,
        access_log=False,
        timeout_worker_healthcheck=120,  # The first start compiles the kernels.
    )


if __name__ == "__main__":
    main()
