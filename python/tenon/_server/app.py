"""The routes."""

import time
from collections.abc import Sequence
from functools import partial

import prometheus_client
from fastapi import FastAPI, Request, Response
from pydantic_core import to_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import Route

from tenon._server.api_key import ApiKeyGuard
from tenon._server.body import Body
from tenon._server.chat import ChatReply
from tenon._server.completions import CompletionReply
from tenon._server.errors import ApiError
from tenon._server.generation import GenerationEndpoint, Queue
from tenon._server.metrics import Metrics
from tenon._server.model import ServedModel
from tenon._server.protocol import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from tenon._server.reply import Json

# Clients tokenize a text to learn how much of it to cut, so it may be longer than the context.
_LEAST_TOKENIZE_LIMIT = 1 << 19


def build_app(model: ServedModel, *, api_keys: Sequence[str], max_pending: int) -> FastAPI:
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    if api_keys:
        app.add_middleware(ApiKeyGuard, keys=api_keys)
    for kind in (ApiError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _report)

    queue = Queue(max_pending)
    metrics = Metrics(model.engine, model.names[0])
    chat = GenerationEndpoint(ChatRequest, ChatReply, model, queue, metrics)
    completions = GenerationEndpoint(CompletionRequest, CompletionReply, model, queue, metrics)
    app.router.routes += [
        Route("/v1/chat/completions", chat, methods=["POST"]),
        Route("/v1/completions", completions, methods=["POST"]),
    ]
    card = {"object": "model", "created": int(time.time()), "owned_by": "tenon"}
    card["max_model_len"] = model.engine.max_model_len

    @app.get("/v1/models")
    async def list_models() -> Response:
        return _json({"object": "list", "data": [{"id": name} | card for name in model.names]})

    @app.get("/v1/models/{name:path}")
    async def describe_model(name: str) -> Response:
        return _json({"id": model.name_for(name)} | card)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        with queue.hold(1):
            return await (await Body.read(request)).handle(TokenizeRequest, partial(_tokenize, model))

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        with queue.hold(1):
            return await (await Body.read(request)).handle(DetokenizeRequest, partial(_detokenize, model))

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        if model.engine.failure is not None:  # The route needs no key, so the cause stays in the log.
            raise ApiError("the engine failed", status=503, code="engine_failed")
        return Response()

    @app.get("/metrics")
    async def show_metrics() -> Response:
        return Response(metrics.render(), media_type=prometheus_client.CONTENT_TYPE_LATEST)

    return app


def _json(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")


def _tokenize(model: ServedModel, fields: TokenizeRequest) -> Response:
    model.name_for(fields.model)
    if (fields.prompt is None) == (not fields.messages):
        raise ApiError("give either prompt or messages", "prompt")
    is_chat = fields.prompt is None
    text = model.chat_text(fields) if fields.prompt is None else fields.prompt
    if model.is_far_longer(text, most := max(model.engine.max_model_len, _LEAST_TOKENIZE_LIMIT)):
        raise ApiError(f"the text has far more than {most} tokens", "messages" if is_chat else "prompt")
    adds = not is_chat if fields.add_special_tokens is None else fields.add_special_tokens
    tokens = model.tokenizer.encode(text, add_special_tokens=adds)
    return _json({"count": len(tokens), "max_model_len": model.engine.max_model_len, "tokens": tokens})


def _detokenize(model: ServedModel, fields: DetokenizeRequest) -> Response:
    model.name_for(fields.model)
    for token in dict.fromkeys(fields.tokens):
        if not model.tokenizer.has_token(token):
            raise ApiError(f"tokens holds the id {token}, which the tokenizer lacks", "tokens")
    return _json({"prompt": model.tokenizer.decode(fields.tokens)})


async def _report(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        error = ApiError(message, status=error.status_code, headers=error.headers)
    elif isinstance(error, ClientDisconnect):
        error = ApiError("the connection closed before the body had arrived")
    elif not isinstance(error, ApiError):
        error = ApiError("the server failed; its log has the cause", status=500)
    return error.response()
