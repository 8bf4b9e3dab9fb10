"""Define the routes of the API."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException

from probestack.config.base import shortened
from probestack.config.serve import ServeConfig
from probestack.detector.inference import Detector
from probestack.errors import listed
from probestack.serve.bodies import RowTexts, parse_json, read_score_request
from probestack.serve.chat import ChatRequest
from probestack.serve.errors import ApiError
from probestack.serve.generator import RemoteGenerator
from probestack.serve.guard import HEALTH_ROUTE, Guard
from probestack.serve.replies import ChatCompletion
from probestack.serve.service import DetectorService, ReplyStream


def build_api(detector: Detector, config: ServeConfig) -> FastAPI:
    """Load the detector's model, and return the application that serves it."""
    generator = RemoteGenerator(config.generator, config) if config.generator else None
    routes = _Routes(DetectorService(detector, config), generator, config)
    # FastAPI's pages of documentation would load scripts from other sites.
    app = FastAPI(openapi_url=None, redirect_slashes=False, lifespan=routes.lifespan)
    app.add_middleware(Guard, config=config)
    for kind in ApiError, HTTPException, Exception:
        app.add_exception_handler(kind, _error_response)
    app.post("/v1/chat/completions")(routes.chat)
    app.get("/v1/models")(routes.models)
    app.get("/v1/models/{name:path}")(routes.model)
    for path in "/score", "/v1/score":
        app.post(path)(routes.score)
    app.api_route(HEALTH_ROUTE, methods=["GET", "HEAD"])(routes.health)
    return app


@dataclass(frozen=True)
class _Routes:
    service: DetectorService
    generator: RemoteGenerator | None
    config: ServeConfig
    started: int = field(default_factory=lambda: int(time.time()))

    @asynccontextmanager
    async def lifespan(self, app: FastAPI) -> AsyncIterator[None]:
        with self.service.running():
            yield
        if self.generator:
            await self.generator.close()

    async def chat(self, request: Request) -> Response:
        self.service.require_questions()
        chat = ChatRequest.parse(parse_json(await request.body()), self.generator is not None)
        asked_for = chat.parameters.get("model") if self.generator else None
        model = self.config.generator_model or asked_for or self.service.model_name
        completion = ChatCompletion(model, self._answer(chat, model))
        return completion.streamed(chat.include_usage) if chat.stream else await completion.whole()

    async def _answer(self, chat: ChatRequest, model: str) -> ReplyStream:
        service, generator = self.service, self.generator
        with service.queued(1):
            answer = generator.answer(chat, model, service) if generator else service.answer(chat)
            async with aclosing(answer):
                async for item in answer:
                    yield item

    async def score(self, request: Request) -> Response:
        asked = read_score_request(parse_json(await request.body()), self.config.max_queue)
        items = [asked] if isinstance(asked, RowTexts) else asked
        with self.service.queued(len(items)):
            ratings = await self.service.rate(items)
        return JSONResponse(ratings[0] if isinstance(asked, RowTexts) else {"results": ratings})

    async def models(self) -> Response:
        names = await self._model_names()
        return JSONResponse({"object": "list", "data": list(map(self._model, names))})

    async def model(self, name: str) -> Response:
        if name not in (names := await self._model_names()):
            raise ApiError(404, "model_not_found", f"This server has only {listed(names)}.")
        return JSONResponse(self._model(name))

    async def _model_names(self) -> list[str]:
        """Return the names that a client may ask for."""
        if self.config.generator_model:
            return [self.config.generator_model]
        theirs = await self.generator.model_names() if self.generator else []
        return theirs or [self.service.model_name]

    def _model(self, name: str) -> dict[str, Any]:
        return {"id": name, "object": "model", "created": self.started, "owned_by": "probestack"}

    async def health(self) -> Response:
        return JSONResponse({"status": "ok", "queued": self.service.n_queued})


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = (
            f"There is no route {request.method} {shortened(request.scope['path'])}; use POST "
            f"/v1/chat/completions, POST /score, GET /v1/models or GET {HEALTH_ROUTE}."
        )
        error = ApiError(error.status_code, "unknown_route", message, headers=error.headers)
    return ApiError.of(error).response()
