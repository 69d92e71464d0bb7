import shutil
import socket
import subprocess
import sys

import pytest
from fastapi.testclient import TestClient
from playwright.sync_api import expect, sync_playwright

from perfmodel.server.app import create_app

PROBLEM = {"gpu": "h100", "m": 512, "n": 4096, "k": 1024}


@pytest.fixture(scope="module")
def client():
    return TestClient(create_app(), base_url="http://localhost")


def test_answers_match_python_singly_and_in_batches(client, h100):
    answer = client.post("/advise", json=PROBLEM).json()
    times = [row["pred_runtime_us"] for row in answer["ranking"]]
    assert times == pytest.approx(h100.advise(512, 4096, 1024).costs)
    requests = [PROBLEM, PROBLEM | {"gpu": "a100"}, PROBLEM | {"m": 8}]
    for path in ("/advise", "/predict", "/explain"):
        singles = [client.post(path, json=request).json() for request in requests]
        assert client.post(f"{path}/batch", json=requests).json() == singles
        assert path in client.get("/openapi.json").json()["paths"]
    assert "mi300x" in [gpu["name"] for gpu in client.get("/gpus").json()]


@pytest.mark.parametrize(
    ("change", "word"),
    [
        ({"m": 0}, "m:"),
        ({"n": "many"}, "n:"),
        ({"k": True}, "k:"),
        ({"dtype": "bf17"}, "dtype:"),
        ({"top": 10**6}, "top:"),
        ({"gpu": "perfmodel/data/gpus/h100.toml"}, "gpu:"),
        ({"gpu": "perfmodel/data/models/h100.model"}, "gpu:"),
        ({"candidates": "shapes.csv"}, "candidates:"),
        ({"k": 1001, "backend": "cutlass"}, "k must"),
    ],
)
def test_bad_input_names_the_field(client, change, word):
    for path, body in ("/advise", PROBLEM | change), ("/advise/batch", [PROBLEM, PROBLEM | change]):
        response = client.post(path, json=body)
        assert response.status_code == 422 and word in response.json()["detail"]


def test_size_and_host_limits(client):
    json = {"content-type": "application/json"}
    assert client.post("/advise", content=b" " * 2**21).status_code == 413
    assert client.post("/advise", content=iter([b"{}"])).status_code == 411
    assert client.post("/predict/batch", json=[PROBLEM] * 1001).status_code == 422
    assert client.post("/advise", content=b'{"m": NaN}', headers=json).status_code == 422
    assert client.get("/gpus", headers={"host": "elsewhere.example"}).status_code == 400


@pytest.fixture
def address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "perfmodel", "serve", "--port", str(port)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            assert "127.0.0.1" in next(line for line in server.stderr if "running on" in line)
            yield f"http://127.0.0.1:{port}/"
        finally:
            server.terminate()


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_the_page_in_a_browser(address):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requested, errors = [], []
        page.on("request", lambda request: requested.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        expect.set_options(timeout=30_000)
        page.goto(address)
        expect(page.locator("tbody tr")).to_have_count(5)
        expect(page.locator("#reason")).to_contain_text("bound by")
        expect(page.locator("svg circle")).to_be_visible()
        page.select_option("[name=gpu]", "a100")
        expect(page.locator("tbody tr")).to_have_count(1)
        page.select_option("[name=objective]", "energy")
        expect(page.locator("#error")).to_contain_text("no model of cublas's power")
        expect(page.locator("main")).to_be_hidden()
    assert not errors and all(url.startswith(address) for url in requested)
