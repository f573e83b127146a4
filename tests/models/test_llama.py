"""The embedded model, against a tiny random checkpoint on a mock hub. Nothing is downloaded."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
import pytest
import trio

from hercules_trio._util.errors import ConfigError
from hercules_trio.models import LocalModel
from hercules_trio.models._llama import serve
from hercules_trio.models._llama._llama_worker.files import (
    Repository,
    Unusable,
    cache_root,
    choose_gguf,
)

needs_extra = pytest.mark.skipif(
    not all(map(find_spec, ["xllamacpp", "gguf", "huggingface_hub"])),
    reason="needs the extra `local`",
)

NAME = "test/smollm-tiny"
CHAT = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 4, "temperature": 0}
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "vocab_size": 320,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
SHAPES = {
    "embed_tokens": (320, 64),
    "norm": (64,),
    "layers.0.input_layernorm": (64,),
    "layers.0.post_attention_layernorm": (64,),
    "layers.0.self_attn.q_proj": (64, 64),
    "layers.0.self_attn.k_proj": (32, 64),
    "layers.0.self_attn.v_proj": (32, 64),
    "layers.0.self_attn.o_proj": (64, 64),
    "layers.0.mlp.gate_proj": (48, 64),
    "layers.0.mlp.up_proj": (48, 64),
    "layers.0.mlp.down_proj": (64, 48),
}


def random_weights():
    import numpy as np

    rng = np.random.default_rng(0)
    return {name: rng.normal(size=shape).astype("<f4") for name, shape in SHAPES.items()}


def checkpoint(config=CONFIG, weights=None):
    from gguf.vocab import bytes_to_unicode

    header, data = {}, b""
    for name, values in (weights or random_weights()).items():
        raw = (values.view("<u4") >> 16).astype("<u2").tobytes()
        span = [len(data), len(data) + len(raw)]
        header[f"model.{name}.weight"] = {
            "dtype": "BF16",
            "shape": values.shape,
            "data_offsets": span,
        }
        data += raw
    index = json.dumps(header).encode()
    special = ["<|im_start|>", "<|im_end|>"]
    tokens = [*special, *bytes_to_unicode().values(), "hi"]
    tokenizer = {
        "added_tokens": [{"id": i, "content": t, "special": True} for i, t in enumerate(special)],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False},
        "model": {"type": "BPE", "vocab": {t: i for i, t in enumerate(tokens)}, "merges": ["h i"]},
    }
    return {
        "config.json": json.dumps(config).encode(),
        "tokenizer.json": json.dumps(tokenizer).encode(),
        "model.safetensors": len(index).to_bytes(8, "little") + index + data,
    }


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.requests.append((self.command, path))
        status, headers = 200, {"X-Repo-Commit": "a" * 40}
        if NAME not in path:
            status, headers, body = 404, {"X-Error-Code": "RepoNotFound"}, b""
        elif "/tree/" in path:
            tree = [
                {"type": "file", "path": p, "size": len(b), "oid": "0"}
                for p, b in hub.files.items()
            ]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/"):
            body = json.dumps({"id": NAME, "sha": "a" * 40}).encode()
        else:
            body = hub.files[path.split("/", 5)[5]]
        self.send_response(status)
        headers |= {"Content-Length": str(len(body)), "ETag": hashlib.sha256(body).hexdigest()}
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            if hub.stall and path.endswith(".safetensors"):
                self.wfile.write(body[:1000])
                hub.stalled.set()
                with suppress(ConnectionError):
                    self.rfile.read()
                hub.hung_up.set()
            else:
                self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *args):
        pass


class Hub(ThreadingHTTPServer):
    """Serves `files` as the repository NAME. With `stall`, the weights never finish."""

    def __init__(self):
        self.files, self.requests, self.stall = checkpoint(), [], False
        self.stalled, self.hung_up = threading.Event(), threading.Event()
        super().__init__(("127.0.0.1", 0), HubHandler)

    def weight_downloads(self):
        return sum(m == "GET" and p.endswith(".safetensors") for m, p in self.requests)


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """An empty cache, no token, and a hub address that refuses connections."""
    for variable in list(os.environ):
        if variable.startswith(("HF_", "HUGGING")) or variable.lower().endswith("_proxy"):
            monkeypatch.delenv(variable)
    monkeypatch.setenv("HERCULES_TRIO_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{unanswered.getsockname()[1]}")
        yield


@pytest.fixture
def hub(isolated, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def cached():
    return sorted(p for p in cache_root().rglob("*") if p.is_file() and p.name != ".lock")


def client(endpoint):
    headers = {"Authorization": f"Bearer {endpoint.api_key}"}
    return httpx2.AsyncClient(base_url=endpoint.base_url, headers=headers, timeout=60)


async def start(name=NAME):
    async with serve(name, context_tokens=256) as endpoint:
        return endpoint


async def refusal(name=NAME):
    with pytest.raises(ConfigError) as caught:
        await start(name)
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def happened(event):
    assert await trio.to_thread.run_sync(event.wait, 60, abandon_on_cancel=True)


async def is_listening(url):
    try:
        stream = await trio.open_tcp_stream("127.0.0.1", urlsplit(url).port)
    except OSError:
        return False
    await stream.aclose()
    return True


@needs_extra
async def test_serves_both_apis_concurrently_to_the_key_holder_only(hub, capfd):
    # Random weights write invalid UTF-8 unless they are held to letters.
    body = {**CHAT, "grammar": "root ::= [a-z]{20}", "logit_bias": [[258, 1000]]}

    async def ask(route):
        response = await http.post(route, json=body)
        assert response.status_code == 200, response.text

    async with serve(NAME, context_tokens=256) as endpoint, client(endpoint) as http:
        async with trio.open_nursery() as nursery:
            for route in ["/chat/completions", "/messages"] * 3:
                nursery.start_soon(ask, route)
        del http.headers["Authorization"]
        assert (await http.post("/chat/completions", json=body)).status_code == 401
    assert not await is_listening(endpoint.base_url)
    assert endpoint.api_key not in repr(endpoint)
    out, err = capfd.readouterr()
    assert out == ""
    notice, *bar, converting = filter(None, err.splitlines())
    assert NAME in notice and "kB" in notice and "trying things out" in notice
    assert all("%|" in line for line in bar) and "100%" in bar[-1]
    assert converting.startswith("Converting")


@needs_extra
async def test_two_starts_share_one_download_and_later_ones_need_no_hub(hub, capfd):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(start)
        nursery.start_soon(start)
    assert hub.weight_downloads() == 1
    hub.requests.clear()
    capfd.readouterr()
    [file] = cached()
    assert (await start()).api_key != (await start(str(file))).api_key
    assert hub.requests == []
    assert capfd.readouterr() == ("", "")


@needs_extra
async def test_conversion_keeps_values_and_pairs_rotary_rows(hub):
    import gguf
    import numpy as np

    await start()
    reader = gguf.GGUFReader(cached()[0])
    got = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    weights = random_weights()
    head = [row for i in range(16) for row in (i, i + 16)]
    for name, expected in {
        "attn_q": weights["layers.0.self_attn.q_proj"][head + [row + 32 for row in head]],
        "attn_k": weights["layers.0.self_attn.k_proj"][head],
        "attn_v": weights["layers.0.self_attn.v_proj"],
        "ffn_down": weights["layers.0.mlp.down_proj"],
    }.items():
        np.testing.assert_allclose(got[f"blk.0.{name}.weight"], expected, atol=0.05)


@needs_extra
async def test_granite_keeps_its_scales_and_has_its_stacked_matrices_split(hub):
    import gguf
    import numpy as np

    weights = random_weights()
    gate, up, down = (weights.pop(f"layers.0.mlp.{name}_proj") for name in ("gate", "up", "down"))
    weights["layers.0.shared_mlp.input_linear"] = np.concatenate([gate, up])
    weights["layers.0.shared_mlp.output_linear"] = down
    scales = {"attention_multiplier": 0.5, "embedding_multiplier": 12, "residual_multiplier": 0.25}
    config = {**CONFIG, **scales, "logits_scaling": 4, "model_type": "granitemoehybrid"}
    hub.files = checkpoint({**config, "layer_types": ["mamba"]}, weights)
    assert "Mamba" in await refusal()
    hub.files = checkpoint(config, weights)
    await start()
    reader = gguf.GGUFReader(cached()[0])
    got = {t.name: gguf.dequantize(t.data, t.tensor_type) for t in reader.tensors}
    for name, expected in {"gate": gate, "up": up, "down": down}.items():
        np.testing.assert_allclose(got[f"blk.0.ffn_{name}.weight"], expected, atol=0.05)
    keys = "attention.scale", "embedding_scale", "residual_scale", "logit_scale"
    assert [reader.fields[f"granite.{key}"].contents() for key in keys] == [0.5, 12, 0.25, 4]


@needs_extra
async def test_native_calls_need_a_template_with_tools(hub):
    assert not (await start()).template_has_tools
    with pytest.raises(ConfigError, match="has no tools"):
        async with LocalModel(NAME, context_tokens=256, tool_calls="native"):
            pass


@needs_extra
async def test_gguf_repository(hub):
    await start()
    [file] = cached()
    hub.files = {"sub/tiny-Q8_0.gguf": file.read_bytes(), "tiny-Q4_K_M.gguf": b"<html>"}
    await start(f"{NAME}:q8_0")
    assert "not a GGUF file" in await refusal(f"{NAME}:Q4_K_M")
    assert len(cached()) == 2


@needs_extra
async def test_cancelled_download_stops_and_leaves_no_litter(hub):
    hub.stall = True
    async with trio.open_nursery() as nursery:
        nursery.start_soon(start)
        await happened(hub.stalled)
        nursery.cancel_scope.cancel()
    await happened(hub.hung_up)
    hub.stall = False
    await start()
    assert [path.suffix for path in cached()] == [".gguf"]


@needs_extra
@pytest.mark.parametrize("downloading", [True, False])
async def test_worker_dies_with_a_killed_parent(hub, downloading):
    hub.stall = downloading
    script = f"""
import trio
from hercules_trio.models._llama import serve
async def main():
    async with serve({NAME!r}, context_tokens=256) as endpoint:
        print(endpoint.base_url, flush=True)
        await trio.sleep_forever()
trio.run(main)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        try:
            if downloading:
                await happened(hub.stalled)
            else:
                url = (await trio.to_thread.run_sync(parent.stdout.readline)).decode().strip()
                assert await is_listening(url)
        finally:
            parent.kill()
    if downloading:
        await happened(hub.hung_up)
    else:
        with trio.fail_after(60):
            while await is_listening(url):
                await trio.sleep(0.01)


@needs_extra
@pytest.mark.parametrize(
    ("file", "change", "expected"),
    [
        ("config.json", {"model_type": "bert"}, "architecture is 'bert'"),
        ("config.json", {"rope_scaling": {"factor": 8}}, "rope_scaling"),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Metaspace"}}, "tokenizer"),
    ],
)
async def test_unsupported_checkpoint_is_refused_before_its_weights(hub, file, change, expected):
    hub.files[file] = json.dumps(json.loads(hub.files[file]) | change).encode()
    assert expected in await refusal()
    assert hub.weight_downloads() == 0
    assert cached() == []


@needs_extra
async def test_truncated_weights_are_not_cached(hub):
    hub.files["model.safetensors"] = hub.files["model.safetensors"][:-100]
    assert "cannot convert" in await refusal()
    assert cached() == []


@needs_extra
async def test_unknown_repository(hub):
    assert "no repository test/absent" in await refusal("test/absent")


@needs_extra
async def test_no_network():
    assert "check the network" in await refusal()


@needs_extra
async def test_damaged_gguf_reports_the_log(tmp_path, capfd):
    (tmp_path / "m.gguf").write_bytes(b"GGUF" + bytes(40))
    message = await refusal(str(tmp_path / "m.gguf"))
    assert "did not start" in message and "version" in message
    assert capfd.readouterr() == ("", "")


async def test_bad_paths_from_a_folder_that_shadows_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([".", ""]))
    for module in ("json", "_llama_worker"):
        Path(f"{module}.py").write_text("raise SystemExit('shadowed')")
    assert "does not exist" in await refusal("models/absent.gguf")
    assert "is not a GGUF file" in await refusal("json.py")
    assert "is not a file" in await refusal(str(tmp_path))


async def test_missing_extra(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys; sys.modules['xllamacpp'] = None; print('noise', end='', flush=True)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    message = await refusal()
    assert 'pip install ".[local]"' in message
    assert 'pip install "hercules-trio[local]"' in message


@pytest.mark.parametrize("setting", ["context_tokens", "threads"])
async def test_settings_must_be_positive(setting):
    with pytest.raises(ConfigError, match=setting):
        async with serve(**{setting: 0}):
            pass


SPLIT = ["big/m-Q6_K-00001-of-00002.gguf", "big/m-Q6_K-00002-of-00002.gguf"]
FILES = ["m-BF16.gguf", "m-F16.gguf", "m.q4_k_m.gguf", "mmproj-Q8_0.gguf", "README.md", *SPLIT]


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (None, ["m.q4_k_m.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("m-BF16.gguf", ["m-BF16.gguf"]),
        ("Q6_K", SPLIT),
        (SPLIT[1], SPLIT),
    ],
)
def test_choice_of_file(selector, expected):
    assert choose_gguf(Repository("a/b", selector), FILES) == expected


@pytest.mark.parametrize(("selector", "files"), [("Q8_0", FILES), (None, ["m-BF.gguf", "x.gguf"])])
def test_no_clear_choice_lists_the_files(selector, files):
    with pytest.raises(Unusable, match=r"it has .*m-BF"):
        choose_gguf(Repository("a/b", selector), files)


def test_cache_location(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_root() == tmp_path / "cache"
    monkeypatch.delenv("HERCULES_TRIO_CACHE")
    assert cache_root() == tmp_path / "xdg" / "hercules-trio"


@pytest.mark.skipif(sys.platform != "linux", reason="each system has a folder of its own")
def test_the_default_cache_is_in_the_home_folder(tmp_path, monkeypatch):
    pytest.importorskip("platformdirs")
    monkeypatch.delenv("HERCULES_TRIO_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert cache_root() == tmp_path / ".cache" / "hercules-trio"
