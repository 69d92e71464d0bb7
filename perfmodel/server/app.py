"""JSON endpoints over `Model`, and the page that uses them."""

import ipaddress
import threading
from collections.abc import Awaitable, Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import pandas as pd
from fastapi import Body, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import HTMLResponse, JSONResponse

from perfmodel import __version__
from perfmodel.core import schema
from perfmodel.core.errors import PerfmodelError, unknown
from perfmodel.core.gpu import gpu_name, known_gpus
from perfmodel.model import Model, load
from perfmodel.server.requests import MAX_BATCH, MAX_BODY_BYTES, AdviceRequest, KernelRequest

Json = dict[str, Any]
Many = Body(min_length=1, max_length=MAX_BATCH)
_PAGE_POLICY = "default-src 'none'; connect-src 'self'; script-src 'unsafe-inline'; "
_PAGE_POLICY += "style-src 'unsafe-inline'; img-src data:"


def create_app(own_models: Sequence[Model] = (), host: str = "127.0.0.1") -> FastAPI:
    """`own_models` take the place of the shipped ones for their GPUs."""
    # FastAPI's own documentation pages load their scripts from another site.
    app = FastAPI(title="perfmodel", version=__version__, docs_url=None, redoc_url=None)
    app.middleware("http")(_limit_size)
    if _is_loopback(host):  # Keeps a web page from reaching us through a name that it controls.
        hosts = [host, "localhost", "127.0.0.1", "[::1]"]
        app.add_middleware(TrustedHostMiddleware, allowed_hosts=hosts)
    app.exception_handler(PerfmodelError)(_refused)
    app.exception_handler(RequestValidationError)(_invalid)
    own = {model.gpu.name: model for model in own_models}
    names = list(dict.fromkeys([*own, *known_gpus()]))
    shipped, loading = cache(load), threading.Lock()

    def model(gpu: str) -> Model:
        name = gpu_name(gpu)
        if name not in names:
            raise PerfmodelError(f"gpu: {unknown('GPU', gpu, names)}")
        with loading:  # Or each of a burst of first requests would load its own copy.
            return own.get(name) or shipped(name)

    @app.get("/", response_class=HTMLResponse, include_in_schema=False)
    def page() -> HTMLResponse:
        text = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
        return HTMLResponse(text, headers={"Content-Security-Policy": _PAGE_POLICY})

    @app.get("/gpus")
    def gpus() -> list[Json]:
        """Each GPU's roofs, and what its model covers with which held-out errors."""
        return [
            {"name": name, "title": gpu.title, "peak_tflops": gpu.peak_tflops}
            | {"dram_gbps": gpu.dram_gbps, "coverage": schema.records(model(name).accuracy())}
            for name in names
            for gpu in [model(name).gpu]
        ]

    @app.post("/advise")
    def advise(request: AdviceRequest) -> Json:
        """The best kernels for one problem."""
        advice = model(request.gpu).advise(**request.arguments())
        pairs = zip(advice, advice.kernels, strict=True)
        rows = [row | {"kernel": str(kernel)} for row, kernel in pairs]
        return {"ranking": rows, "verdict": advice.verdict, "notes": advice.notes}

    @app.post("/predict")
    def predict(request: KernelRequest) -> Json:
        """One kernel's runtime and energy. With no kernel, the library's default."""
        frame = pd.DataFrame([request.arguments()])
        frame.attrs["source"] = ""
        return schema.records(model(request.gpu).predict(frame))[0]

    @app.post("/explain")
    def explain(request: KernelRequest) -> Json:
        """Why a kernel takes its time, and faster sizes nearby."""
        explanation = model(request.gpu).explain(**request.arguments())
        return explanation.to_dict() | {"lines": explanation.lines()}

    @app.post("/advise/batch")
    def advise_batch(requests: Annotated[list[AdviceRequest], Many]) -> list[Json]:
        return _each(advise, requests)

    @app.post("/explain/batch")
    def explain_batch(requests: Annotated[list[KernelRequest], Many]) -> list[Json]:
        return _each(explain, requests)

    @app.post("/predict/batch")
    def predict_batch(requests: Annotated[list[KernelRequest], Many]) -> list[Json]:
        frame = pd.DataFrame([request.arguments() for request in requests])
        frame.attrs["source"] = "body"
        groups = frame.groupby(pd.Series([request.gpu for request in requests]))
        return schema.records(
            pd.concat([model(gpu).predict(rows) for gpu, rows in groups]).sort_index()
        )

    return app


def _each(answer: Callable[[Any], Json], requests: list[Any]) -> list[Json]:
    answers = []
    for i, request in enumerate(requests):
        try:
            answers.append(answer(request))
        except PerfmodelError as error:
            raise PerfmodelError(f"body, row {i}: {error}") from None
    return answers


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


async def _limit_size(
    request: Request, proceed: Callable[[Request], Awaitable[Response]]
) -> Response:
    if "transfer-encoding" in request.headers:
        return JSONResponse({"detail": "the request needs a Content-Length"}, 411)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        return JSONResponse({"detail": f"the body is over {MAX_BODY_BYTES:,} bytes"}, 413)
    return await proceed(request)


def _refused(request: Request, error: PerfmodelError) -> Response:
    return JSONResponse({"detail": str(error)}, 422)


def _invalid(request: Request, error: RequestValidationError) -> Response:
    """Names each field. FastAPI's own answer repeats the input, which need not be valid JSON."""
    faults = [
        f"{'.'.join(map(str, fault['loc'][1:])) or 'body'}: "
        f"{fault['msg'].removeprefix('Value error, ')}"
        for fault in error.errors()[:10]
    ]
    return JSONResponse({"detail": "; ".join(faults).encode(errors="replace").decode()}, 422)
