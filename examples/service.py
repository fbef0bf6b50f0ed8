"""Serve a model file over HTTP on loopback, from several processes that share its memory.

Each process reloads the model when the file is replaced. The service needs the ``service`` extra:

    python examples/service.py model.zip --port 8000 --workers 2
    curl localhost:8000/recommend --json '{"user": 17, "context": {"action": "buy"}}'
    curl localhost:8000/session --json '{"events": [{"item": 3, "action": "view"}]}'
    curl localhost:8000/similar --json '{"item": 3, "where": {"in_stock": true}}'
"""

import argparse
import json
import logging
import os
import threading
import time
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Literal

import uvicorn
from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from pydantic import BaseModel, Field, StrictBool, StrictFloat, StrictInt, StrictStr

import daskhoals as dh

MODEL_PATH_VARIABLE = "DASKHOALS_MODEL_PATH"  # Passes the path to uvicorn's worker processes.
POLL_INTERVAL_SECONDS = 0.5
MAX_RETRY_INTERVAL_SECONDS = 5
logger = logging.getLogger("uvicorn.error")

# A length limit also makes pydantic refuse a string that is not valid Unicode.
type Text = Annotated[StrictStr, Field(max_length=1000)]
type Id = Annotated[StrictInt, Field(ge=-(2**63), lt=2**63)] | Text
type Value = StrictBool | Id | Annotated[StrictFloat, Field(allow_inf_nan=False)] | None


class Range(BaseModel, extra="forbid"):
    """A condition on a numeric attribute. It includes both bounds."""

    min: Value = None
    max: Value = None


type Conditions = dict[Text, Value | Annotated[list[Value], Field(max_length=1000)] | Range]


class ListRequest(BaseModel, extra="forbid"):
    """The options that every endpoint accepts. Their limits bound the work of one request."""

    n: int = Field(10, ge=1, le=100)
    banned: list[Id] | None = Field(None, max_length=1000)
    where: Conditions | None = None
    where_not: Conditions | None = None

    def get_options(self):
        """Return only the options that the request has, so that the model's defaults apply."""
        names = self.model_fields_set - {"user", "item", "events"}
        options = {name: getattr(self, name) for name in names}
        for name in "where", "where_not":
            if options.get(name):
                options[name] = {
                    column: slice(value.min, value.max) if isinstance(value, Range) else value
                    for column, value in options[name].items()
                }
        return options


class PersonalRequest(ListRequest):
    context: dict[Text, Id | list[Id]] | None = None
    exclude: Literal["context", "all"] | dict[Text, Id | list[Id]] | None = "context"


class UserRequest(PersonalRequest):
    user: Id


class SessionRequest(PersonalRequest):
    events: list[dict[Text, Value]] = Field(min_length=1, max_length=1000)


class SimilarRequest(ListRequest):
    item: Id


class RelatedRequest(SimilarRequest):
    context: dict[Text, Id | list[Id]] | None = None


class ModelReloader:
    """Holds the newest model that loaded. A request uses the one that it found at its start."""

    def __init__(self, path):
        self.path, self.stop_event = path, threading.Event()
        self.load_count, self.load_error = 0, None
        self.load_model()

    def read_file_version(self):
        status = self.path.stat()
        return status.st_ino, status.st_mtime_ns, status.st_size

    def load_model(self):
        file_version = self.read_file_version()
        # The assignment follows the warm-up, so no request waits for the new model.
        self.model = dh.load(self.path, mmap=True).warm_up(item_neighbors=True)
        self.file_version, self.load_error = file_version, None
        self.load_count += 1

    def poll_file(self):
        """Load each new version of the file. A failed load is retried at growing intervals."""
        interval = POLL_INTERVAL_SECONDS
        while not self.stop_event.wait(interval):
            try:
                if self.read_file_version() != self.file_version:
                    self.load_model()
                interval, self.load_error = POLL_INTERVAL_SECONDS, None
            except Exception as error:
                interval = min(2 * interval, MAX_RETRY_INTERVAL_SECONDS)
                self.load_error = type(error).__name__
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

    @app.exception_handler(RequestValidationError)
    async def reject_body(_, error):
        # The default response repeats the input, and fails to encode NaN or a surrogate.
        details = [{key: entry[key] for key in ("type", "loc", "msg")} for entry in error.errors()]
        return Response(json.dumps({"detail": details}), 422, media_type="application/json")

    # A list takes about a millisecond of CPU time, so it runs directly on the event loop.
    @app.post("/recommend")
    async def recommend_for_user(request: UserRequest):
        return format_response(reloader.model.recommend([request.user], **request.get_options()))

    @app.post("/session")
    async def recommend_for_session(request: SessionRequest):
        options = request.get_options()
        return format_response(reloader.model.recommend_from(request.events, **options))

    @app.post("/similar")
    async def find_similar_items(request: SimilarRequest):
        options = request.get_options()
        return format_response(reloader.model.similar_items([request.item], **options))

    @app.post("/related")
    async def find_related_items(request: RelatedRequest):
        options = request.get_options()
        return format_response(reloader.model.related_items([request.item], **options))

    @app.get("/health")
    async def get_health():
        latest_time = reloader.model.summary()["latest_event_time"]
        return {
            "process_id": os.getpid(),
            "load_count": reloader.load_count,
            "load_error": reloader.load_error,
            "latest_event_time": latest_time and latest_time.isoformat(),
            "age_seconds": latest_time and time.time() - latest_time.timestamp(),
        }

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
