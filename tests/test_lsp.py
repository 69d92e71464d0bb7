"""`perfmodel lsp` in a process of its own, with pygls's client."""

import asyncio
import json
import shutil
import sys
from pathlib import Path

import pytest

from perfmodel.core.gpu import find_gpu
from perfmodel.source.comments import find_comments

types = pytest.importorskip("lsprotocol.types")
clients = pytest.importorskip("pygls.lsp.client")

SOURCE = """// perfmodel: grid=4096 block=256 stride=8
__global__ void copy(const float* x, float* y, int stride) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  y[i] = x[i * stride];
}
// perfmodel: grid=0 block=256
__global__ void idle() {}
"""


async def session(path):
    client, published = clients.LanguageClient("test", "1"), asyncio.Queue()

    @client.feature(types.TEXT_DOCUMENT_PUBLISH_DIAGNOSTICS)
    def receive(params):
        published.put_nowait({d.range.start.line: d for d in params.diagnostics})

    async def lenses():
        return await client.text_document_code_lens_async(types.CodeLensParams(document))

    async def save(text, version):
        path.write_text(text)
        change = types.TextDocumentContentChangeWholeDocument(text)
        changed = types.VersionedTextDocumentIdentifier(version=version, uri=uri)
        client.text_document_did_change(types.DidChangeTextDocumentParams(changed, [change]))
        client.text_document_did_save(types.DidSaveTextDocumentParams(document))
        return await published.get()

    uri = path.as_uri()
    document = types.TextDocumentIdentifier(uri)
    await client.start_io(sys.executable, "-m", "perfmodel", "lsp", "--gpu", "h200")
    try:
        await client.initialize_async(types.InitializeParams(types.ClientCapabilities()))
        client.initialized(types.InitializedParams())
        item = types.TextDocumentItem(uri, "cuda-cpp", 1, SOURCE)
        client.text_document_did_open(types.DidOpenTextDocumentParams(item))
        assert not await lenses() and published.empty()  # It answers while nvcc runs.

        found = await published.get()
        assert "uses 4 of every 32 bytes" in found[3].message
        assert found[5].severity == types.DiagnosticSeverity.Error and "grid" in found[5].message
        (lens,) = await lenses()
        assert lens.range.start.line == 1 and "on h200, bound by DRAM" in lens.command.title
        hover = await client.text_document_hover_async(
            types.HoverParams(document, types.Position(1, 18))
        )
        assert "hit rate" in hover.contents.value and "on empty caches" in hover.contents.value

        assert set(await save("\n" + SOURCE.replace("stride=8", "stride=1"), 2)) == {6}
        (faster,) = await lenses()
        assert faster.range.start.line == 2 and faster.command.title != lens.command.title

        broken = await save(SOURCE.replace("y[i]", "z[i]"), 3)
        assert '"z" is undefined' in broken[0].message and not await lenses()
        client.text_document_did_close(types.DidCloseTextDocumentParams(document))
        assert await published.get() == {}
    finally:
        await client.shutdown_async(None)
        client.exit(None)
        await client.stop()


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_an_editing_session(tmp_path):
    path = tmp_path / "my kernels.cu"
    path.write_text(SOURCE)
    asyncio.run(asyncio.wait_for(session(path), 120))


def test_a_comment_finds_its_kernel():
    first, second = find_comments(
        "// perfmodel: grid=8x2 block=64 n=5\n"
        "// perfmodel: name=sum<float, 4> gpu=H200 grid=1 block=32 shared_bytes=128\n"
        "template <class T, int N>  // helper(x)\n"
        "__global__ void __launch_bounds__(256)\nsum(T* x, int n) {}"
    )
    gpu, launch = first.launch(find_gpu("h100"))
    assert (first.kernel_line, launch.name, launch.grid) == (4, "sum", (8, 2, 1))
    assert (gpu.name, launch.args) == ("h100", {"n": 5})
    gpu, launch = second.launch(gpu)
    assert (gpu.name, launch.name, launch.shared_bytes) == ("h200", "sum<float, 4>", 128)


def test_the_extension_needs_a_trusted_workspace():
    manifest = Path(__file__).parent.parent / "editors" / "vscode" / "package.json"
    capabilities = json.loads(manifest.read_text())["capabilities"]
    assert capabilities["untrustedWorkspaces"]["supported"] is False
