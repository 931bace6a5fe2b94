import json
from pathlib import Path

import pytest

from tests import tiny
from tests.sampling.vllm import servers


@pytest.fixture(scope="session")
def served(tmp_path_factory):
    """A model whose generation config would change any draw that left a field out."""
    folder = tmp_path_factory.mktemp("served")
    servers.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    hidden = {"do_sample": True, "top_k": 2, "top_p": 0.5, "min_p": 0.3, "temperature": 0.3, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(hidden | {"eos_token_id": tiny.EOS}))
    return folder


@pytest.fixture(scope="session")
def wires(tmp_path_factory):
    return tmp_path_factory.mktemp("wires")


@pytest.fixture(scope="session")
def both(served, wires, tmp_path_factory):
    """They start side by side. Each test worker that asks has its own."""
    logs, started = tmp_path_factory.mktemp("vllm"), []
    flags = "--dtype float32 --logprobs-mode processed_logprobs --enable-lora --max-lora-rank 8"
    flags += ' --worker-extension-cls file_transport.Extension --weight-transfer-config {"backend":"file"}'
    environment = {"PYTHONPATH": str(Path(__file__).parent), "FILE_TRANSPORT": str(wires)}
    try:
        started.append(
            servers.Server(served, logs / "a.log", flags, VLLM_ALLOW_RUNTIME_LORA_UPDATING="1", **environment)
        )
        started.append(servers.Server(served, logs / "b.log", "--dtype bfloat16"))
        yield started
    finally:
        for one in started:
            one.kill()


@pytest.fixture
def server(both):
    """float32, with processed log-probs, LoRA and the native transfer."""
    return both[0].wait()


@pytest.fixture
def plain(both):
    """bfloat16, and otherwise vLLM's defaults: raw log-probs and no LoRA."""
    return both[1].wait()


@pytest.fixture
def proxy(server):
    proxy = servers.Proxy(server.url)
    yield proxy
    proxy.stop()
