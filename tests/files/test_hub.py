"""What is fetched from the hub, by its real client from a mock on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from safetensors.torch import save

import sparsekit as sk

from .test_reading import GPTQ, STATE, assert_equal, read

client = pytest.importorskip("huggingface_hub")
COMMIT, WEIGHTS = "1" * 40, save(STATE)


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `files` as any repo, and lists the names in its `fetched`."""

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        name = path.partition("/resolve/")[2].partition("/")[2]
        headers, status = {"X-Repo-Commit": COMMIT}, 200
        if "/tree/" in path:
            listed = [
                {"type": "file", "path": n, "size": len(c), "oid": hashlib.sha1(c).hexdigest()}
                for n, c in files.items()
            ]
            body = json.dumps(listed).encode()
        elif path.startswith("/api/"):
            siblings = [{"rfilename": each} for each in files]
            body = json.dumps({"id": "a/b", "sha": COMMIT, "siblings": siblings}).encode()
        elif self.server.is_gated:
            status, body = 401, b""
            headers |= {"X-Error-Code": "GatedRepo", "X-Error-Message": "Please log in."}
        else:
            body = files[name]
            headers["ETag"] = f'"{hashlib.sha1(body).hexdigest()}"'
            self.server.fetched.add(name)
        self.send_response(status)
        for key, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.files, server.fetched, server.is_gated = {}, set(), False
    api = client.HfApi(f"http://127.0.0.1:{server.server_port}", token=False)
    monkeypatch.setattr(client, "snapshot_download", api.snapshot_download)
    monkeypatch.setattr(client, "list_repo_files", api.list_repo_files)
    template = api.endpoint + "/{repo_id}/resolve/{revision}/{filename}"  # which transformers uses
    monkeypatch.setattr(client.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(client.constants, "ENDPOINT", api.endpoint)
    monkeypatch.setattr(client.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(client.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    yield server
    server.shutdown()
    server.server_close()


SHARDS = {
    "model.safetensors.index.json": json.dumps(
        {"weight_map": {name: f"{name[0]}[1].safetensors" for name in STATE}}
    ).encode(),
    **{f"{k}[1].safetensors": save({n: t for n, t in STATE.items() if n[0] == k}) for k in "ab"},
}
UNWANTED = dict.fromkeys(
    ["model.fp16.safetensors", "pytorch_model.bin", "model/a.safetensors"], b"x"
)


@pytest.mark.parametrize(
    ("wanted", "others"),
    [
        ({"config.json": b"{}", "model.safetensors": WEIGHTS}, UNWANTED),
        ({"config.json": b"{}", **SHARDS}, UNWANTED | {"consolidated.safetensors": b"x"}),
        ({"consolidated.safetensors": WEIGHTS}, {"README.md": b"x", "training_args.bin": b"x"}),
    ],
)
def test_only_what_is_read_is_fetched_and_then_serves_offline(wanted, others, hub, monkeypatch):
    hub.files = wanted | others
    assert_equal(read("owner/model"), STATE)
    assert hub.fetched == set(wanted)
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    assert_equal(read("owner/model"), STATE)


@pytest.mark.parametrize(
    ("config", "use", "cause"),
    [(GPTQ, read, "quantised"), ({"model_type": "mine"}, sk.from_pretrained, "'mine'")],
)
def test_the_config_is_checked_before_any_weight_is_fetched(config, use, cause, hub):
    hub.files = {"config.json": json.dumps(config).encode(), "model.safetensors": WEIGHTS}
    with pytest.raises(sk.SparsekitError, match=cause):
        use("owner/model")
    assert hub.fetched == {"config.json"}


def test_a_repo_of_another_format_is_named_and_not_fetched(hub):
    hub.files = {"model-q8.gguf": b"GGUF"}
    with pytest.raises(sk.SparsekitError, match="GGUF file"):
        read("owner/model")
    assert hub.fetched == set()


def test_the_hubs_own_remedy_is_passed_on(hub, monkeypatch):
    hub.files, hub.is_gated = {"config.json": b"{}", "model.safetensors": WEIGHTS}, True
    with pytest.raises(sk.SparsekitError, match=r"gated repo.*Please log in"):
        read("owner/gated")
    monkeypatch.setattr(client.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(sk.SparsekitError, match="HF_HUB_OFFLINE"):
        read("owner/unseen")


@pytest.mark.parametrize("path", ["./owner/model", Path("./owner/model"), "owner/model/"])
def test_a_local_path_that_is_missing_is_not_looked_for_on_the_hub(path, hub):
    hub.files = {"config.json": b"{}", "model.safetensors": WEIGHTS}
    for use in (read, sk.from_pretrained, sk.explain):
        with pytest.raises(sk.SparsekitError, match=r"there is no such file$"):
            use(path)
    assert hub.fetched == set()
