"""The HTTP server that agents call. Each API key gives access to one episode's session, and nothing else."""

import asyncio
import hashlib
import json
import secrets
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from aiohttp import web

from megarl.agents.apis import chat_completions, messages, responses
from megarl.agents.apis.common import Api, ApiError, ApiReply, ApiRequest
from megarl.agents.apis.fields import optional, parse_body, unsupported
from megarl.agents.endpoint import Endpoint
from megarl.chat.dialects import Unreadable
from megarl.chat.message import Json, image_sources
from megarl.errors import UserError
from megarl.vision.loading import ImageStore

MOST_BYTES, MOST_BYTES_WITH_IMAGES = 16 << 20, 256 << 20  # of a request; the second if the model takes images
PING_SECONDS = 5.0  # between the keep-alives of a stream that waits
_BACKLOG = 4096
_KEEP_ALIVE_SECONDS = 86_400  # so that no connection is closed just as a client reuses it


class Session(Protocol):
    """What answers the requests that carry one key: an episode, or a served model."""

    async def answer(self, request: ApiRequest, digest: bytes, is_retry: bool) -> ApiReply: ...

    def count_tokens(self, request: ApiRequest) -> int: ...

    def note_refusal(self, refusal: ApiError) -> None: ...

    def fail(self, error: BaseException) -> None: ...


Handler = Callable[[web.Request, Session], Awaitable[web.StreamResponse]]


class EndpointServer:
    """A replica's HTTP server. It starts listening with its first episode, so only on the leader."""

    def __init__(self, host: str, max_context: int, images: ImageStore | None = None, port: int = 0) -> None:
        self._max_context, self._images = max_context, images or ImageStore()
        self._sessions: dict[str, Session] = {}  # by key
        self._socket = _bind(host, port)
        address, port = self._socket.getsockname()[:2]
        self.host = name = socket.getfqdn() if address in ("0.0.0.0", "::") else host
        self._url = f"http://[{name}]:{port}/v1" if ":" in name else f"http://{name}:{port}/v1"
        self._runner: web.AppRunner | None = None

    @asynccontextmanager
    async def serving(self, session: Session, seed: int, key: str | None = None) -> AsyncIterator[Endpoint]:
        if self._runner is None:
            self._socket.listen(_BACKLOG)  # other episodes may connect before the next line returns
            await self._start()
        key = key or f"sk-megarl-{secrets.token_hex(24)}"
        self._sessions[key] = session
        try:
            yield Endpoint(self._url, key, seed)
        finally:
            del self._sessions[key]

    async def close(self) -> None:
        if self._runner:
            await self._runner.cleanup()
            self._runner = None
        self._socket.close()

    async def _start(self) -> None:
        app = web.Application(client_max_size=MOST_BYTES_WITH_IMAGES if self._images.layout else MOST_BYTES)
        routes: list[tuple[str, str, Handler]] = [
            ("POST", "chat/completions", partial(_reply, chat_completions, self._images)),
            ("POST", "responses", partial(_reply, responses, self._images)),
            ("POST", "responses/input_tokens", partial(_count, responses, self._images)),
            ("POST", "messages", partial(_reply, messages, self._images)),
            ("POST", "messages/count_tokens", partial(_count, messages, self._images)),
            ("GET", "models", self._list_models),
            ("GET", "models/{name:.+}", self._describe_model),
        ]
        for method, path, handler in routes:
            for prefix in ("/v1/", "/v1/v1/"):  # Anthropic's SDK adds one, also to a URL that has it
                app.router.add_route(method, prefix + path, partial(self._dispatch, handler))
        app.router.add_route("*", "/{path:.*}", partial(self._dispatch, _not_found))
        timeouts: Json = {"shutdown_timeout": 1, "keepalive_timeout": _KEEP_ALIVE_SECONDS}
        self._runner = web.AppRunner(app, handler_cancellation=True, access_log=None, **timeouts)
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=_BACKLOG).start()

    async def _dispatch(self, handler: Handler, request: web.Request) -> web.StreamResponse:
        """Authenticates the request before its body is read, and turns exceptions into HTTP errors."""
        bearer = request.headers.get("Authorization", "").rpartition(" ")[2]
        session = self._sessions.get(request.headers.get("X-Api-Key", "")) or self._sessions.get(bearer)
        if session is None:
            problem = "the API key is wrong, or its episode has ended"
            return _refuse(request, ApiError(problem, status=401, code="invalid_api_key"))
        try:
            return await handler(request, session)
        except Exception as error:
            return _refuse(request, _report(error, request, session))

    async def _list_models(self, request: web.Request, session: Session) -> web.Response:
        page = {"object": "list", "has_more": False, "first_id": "policy", "last_id": "policy"}
        return web.json_response(page | {"data": [self._model("policy")]})

    async def _describe_model(self, request: web.Request, session: Session) -> web.Response:
        return web.json_response(self._model(request.match_info["name"]))

    def _model(self, name: str) -> Json:
        """A model's description, with both OpenAI's and Anthropic's fields."""
        openai = {"object": "model", "created": int(time.time()), "owned_by": "megarl"}
        anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
        limits = {"max_model_len": self._max_context, "max_input_tokens": self._max_context - 1}
        return {"id": name, **openai, **anthropic, "lifecycle": "active", **limits}


def _bind(host: str, port: int) -> socket.socket:
    try:
        family, kind, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        bound = socket.socket(family, kind)
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port > 0)
        bound.bind(address)
    except (OSError, UnicodeError) as error:
        if port:
            raise UserError(f"cannot listen on port {port}: {error}") from error
        problem = f"agent.host={host} is no address of {socket.gethostname()} ({error})"
        raise UserError(f"{problem}; 0.0.0.0 stands for each node's own") from error
    return bound


async def _reply(api: Api, images: ImageStore, request: web.Request, session: Session) -> web.StreamResponse:
    body = await _read(request)
    parsed = parse_body(body)
    api_request = replace(await _with_images(api.read(parsed), images), model=optional(parsed, "model", str))
    digest = hashlib.sha256(request.path.encode() + body).digest()
    is_retry = request.headers.get("X-Stainless-Retry-Count", "0") != "0"
    if not api_request.stream:
        return web.json_response(api.write(parsed, await session.answer(api_request, digest, is_retry)))
    answering = asyncio.create_task(session.answer(api_request, digest, is_retry))
    try:
        await asyncio.wait([answering], timeout=PING_SECONDS)
        if answering.done():  # so a refusal, which comes at once, has its HTTP status
            events = "".join(api.stream(parsed, answering.result()))
            return web.Response(text=events, content_type="text/event-stream")
        return await _stream_when_ready(api, parsed, request, session, answering)
    finally:
        answering.cancel()


async def _stream_when_ready(
    api: Api, body: Json, request: web.Request, session: Session, answering: asyncio.Task[ApiReply]
) -> web.StreamResponse:
    """Keeps the client's read time-out from expiring. By now a failure can only be sent as an event."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
    with suppress(ConnectionError):
        await response.prepare(request)
        while not answering.done():
            await response.write(api.KEEP_ALIVE.encode())
            await asyncio.wait([answering], timeout=PING_SECONDS)
        if error := answering.exception():
            refusal = _report(error, request, session)
            events = f"event: error\ndata: {json.dumps(_error_body(request, refusal))}\n\n"
        else:
            events = "".join(api.stream(body, answering.result()))
        await response.write_eof(events.encode())
    return response


async def _count(api: Api, images: ImageStore, request: web.Request, session: Session) -> web.Response:
    tokens = session.count_tokens(await _with_images(api.read(parse_body(await _read(request))), images))
    kind = {"object": "response.input_tokens"} if api is responses else {}
    return web.json_response({**kind, "input_tokens": tokens})


async def _with_images(request: ApiRequest, images: ImageStore) -> ApiRequest:
    """Checks and stores the request's images, on a thread, so that other episodes' requests go on."""
    all_messages, first = [*request.instructions, *request.messages], len(request.instructions)
    if not image_sources(all_messages):
        return request
    if not images.layout:
        problem = f"images in messages are not supported here: {images.why_blind}"
        raise ApiError(problem, "messages", code="unsupported_parameter")
    try:
        loaded = await asyncio.to_thread(images.for_episode, all_messages)
    except Unreadable as error:
        if error.field:  # such as a URL, which would fail in every episode
            raise unsupported(error.field, str(error)) from error
        raise ApiError(str(error), "messages", code="invalid_image") from error
    return replace(request, instructions=loaded[:first], messages=loaded[first:])


async def _not_found(request: web.Request, session: Session) -> web.Response:
    raise ApiError(f"there is no {request.method} {request.path[:200]} here", status=404)


async def _read(request: web.Request) -> bytes:
    too_large = ApiError(f"the body is larger than {request.client_max_size >> 20} MiB", status=413)
    if (request.content_length or 0) > request.client_max_size:
        raise too_large
    try:
        return await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise too_large from None
    except (web.RequestPayloadError, ConnectionError) as error:
        raise ApiError(f"the body could not be read: {error}") from error


def _report(error: BaseException, request: web.Request, session: Session) -> ApiError:
    """Tells the session of a request's failure, and returns the error that the client gets."""
    if not isinstance(error, ApiError):
        session.fail(error)
        return ApiError("the episode cannot go on", status=503)
    if request.method == "POST":  # clients use other methods to discover routes
        session.note_refusal(error)
    return error


def _error_body(request: web.Request, refusal: ApiError) -> Json:
    is_anthropic = "/messages" in request.path or "anthropic-version" in request.headers
    return messages.error(refusal) if is_anthropic else chat_completions.error(refusal)


def _refuse(request: web.Request, refusal: ApiError) -> web.Response:
    body = _error_body(request, refusal)
    return web.json_response(body, status=refusal.status, headers={"X-Should-Retry": "false"})
