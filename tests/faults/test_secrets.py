"""Canaries go in wherever a secret can. Then every byte that was written, logged, printed or raised is searched."""

import base64
import json
import logging
import os
import threading
import traceback
import uuid
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from tests import runs
from tests.rollout import stage
from trunkline import GRPOConfig, SFTConfig, TrunklineError
from trunkline._util import redact
from trunkline.cli.main import main
from trunkline.compat import trlx
from trunkline.compat.trlx.data.configs import TRLConfig
from trunkline.compat.trlx.data.default_configs import default_sft_config

SMALL = ["--use_cpu", "--max_steps", "1", "--num_generations", "2", "--per_device_train_batch_size", "2"]
SMALL += ["--max_completion_length", "2", "--output_dir", "out", "--save_steps", "1"]


class Canaries:
    def __init__(self, shown):
        self.planted, self.shown, self.extra = [], shown, ""

    def new(self):
        """Of no known shape, so only its name or its place gives it away."""
        self.planted.append(f"c{uuid.uuid4().hex}")
        return self.planted[-1]

    def raised(self, kind, function, *arguments, **keywords):
        with pytest.raises(kind) as caught:
            function(*arguments, **keywords)
        self.extra += "".join(traceback.format_exception(caught.value))
        return str(caught.value)

    def found(self):
        """Where twelve characters in a row of any canary are. Returns what was shown too."""
        shown = self.shown() + self.extra
        places = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.stem != "given"}
        pieces = [canary[at : at + 12].encode() for canary in self.planted for at in (0, 10, 21)]
        assert pieces
        leaks = [str(path) for path, data in places.items() if any(piece in data for piece in pieces)]
        return leaks + [line for line in shown.splitlines() if any(piece.decode() in line for piece in pieces)], shown


@pytest.fixture
def canaries(capfd, caplog, monkeypatch):
    monkeypatch.setattr(redact, "_known", set())
    caplog.set_level(logging.DEBUG)
    caplog.set_level(logging.DEBUG, "trunkline")
    Path("given.jsonl").write_text('{"prompt": "Why?"}\n')
    return Canaries(lambda: "".join(capfd.readouterr()) + caplog.text)


class Echo(BaseHTTPRequestHandler):
    """Refuses with the credentials that it was sent, whole and in part, and with the request."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
        scheme, _, key = self.headers["Authorization"].partition(" ")
        key = base64.b64decode(key).decode() if scheme == "Basic" else key
        self.server.keys.append(key)
        self.send_response(400)
        self.end_headers()
        self.wfile.write(f"Wrong key {key} or ***{key[-14:]} in {body[-90:]}".encode())

    do_GET = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def echo():
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        server.keys, server.host = [], f"127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def line(model_folder):
    return ["--model", str(model_folder), "--dataset", "given.jsonl", "--reward_funcs", "format", *SMALL]


@pytest.mark.parametrize("command", [["grpo"], ["rlhf", "--rlhf_type", "grpo"]], ids=["grpo", "ms-swift"])
def test_a_run_its_resume_and_its_report_keep_no_token(canaries, line, command, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", canaries.new())
    for more in ([], ["--max_steps", "2", "--resume_from_checkpoint", "out/checkpoint-1"]):
        secrets = ["--hub_token", canaries.new(), "--model_init_kwargs", json.dumps({"token": canaries.new()})]
        unused = ["--vllm_server_base_url", f"http://me:{canaries.new()}@127.0.0.1:1/?sig={canaries.new()}"]
        assert main([*command, *line, *secrets, *unused, "--log_completions", *more]) == 0
    assert Path("out/report.html").exists() and Path("out/checkpoint-2").exists() and not canaries.found()[0]
    assert json.loads(Path("out/run_config.json").read_text())["options"]["model_init_kwargs"]["token"] == "<hidden>"


def test_configs_show_no_secret_and_keep_their_values(canaries):
    headers = {"extra_headers": {"X-Anything": canaries.new()}, "api-key": canaries.new(), "max_tokens": 9}
    config = GRPOConfig(hub_token=canaries.new(), model_init_kwargs={"token": canaries.new()})
    config.judge_request_kwargs = headers
    theirs = default_sft_config().evolve(
        model={"model_extra_configs": {"token": canaries.new()}},
        train={"trainer_kwargs": {"hub_token": canaries.new()}},
    )
    print(config, config.to_json_string(), config.to_sanitized_dict(), theirs, repr(theirs), theirs.model)
    leaks, shown = canaries.found()
    assert not leaks and "'max_tokens': 9" in shown
    assert config.model_init_kwargs["token"] in canaries.planted
    assert theirs.to_dict()["model"]["model_extra_configs"]["token"] in canaries.planted


def test_a_word_of_the_vocabulary_is_no_secret():
    assert SFTConfig(eos_token="END_OF_TURN").to_dict()["eos_token"] == "END_OF_TURN"
    assert str(TrunklineError("eos_token='END_OF_TURN'")) == "eos_token='END_OF_TURN'"


def test_a_name_or_a_column_that_resembles_a_secret_is_kept(canaries):
    redact.remember_flags(["--columns", "secret=solution"])
    stored = GRPOConfig("runs/sk-gpt2-small-finetuned-wiki", columns="secret=solution").to_dict()
    assert (stored["output_dir"], stored["columns"]) == ("runs/sk-gpt2-small-finetuned-wiki", {"secret": "solution"})
    assert redact.redact_text(f"solution sk-proj-a_{canaries.new()}-b") == "solution <hidden>"


def test_a_frozen_exception_is_scrubbed_and_not_replaced(canaries, monkeypatch):
    @dataclass(frozen=True)
    class Refusal(Exception):
        message: str

    def reward(**_):
        raise Refusal(os.environ["SEARCH_API_KEY"])

    monkeypatch.setenv("SEARCH_API_KEY", canaries.new())
    assert "Refusal: <hidden>" in canaries.raised(TrunklineError, lambda: runs.grpo(rewards=reward).train())
    assert not canaries.found()[0]


def test_what_is_hidden_on_one_start_only_is_no_change(monkeypatch, caplog):
    def build(folder, steps):
        return runs.sft([{"text": "Rain"}], token_cache_dir=folder, max_steps=steps, save_strategy="steps")

    caplog.set_level(logging.INFO, "trunkline")
    trainer = build("cache/experiment-12", 1)
    monkeypatch.setenv("CACHE_KEY", "experiment-12")
    trainer.train()
    monkeypatch.delenv("CACHE_KEY")
    build("cache/experiment-12", 2).train(resume_from_checkpoint=True)
    assert "max_steps 1 -> 2" in caplog.text and "token_cache_dir" not in caplog.text
    assert not redact.matches_redacted("cache/<hidden>", "other/experiment-12")


def test_a_trlx_run_keeps_no_token(canaries, model_folder):
    config = default_sft_config().evolve(
        model={"model_path": str(model_folder), "model_extra_configs": {"token": canaries.new()}},
        tokenizer={"tokenizer_path": str(model_folder), "tokenizer_extra_configs": {"use_auth_token": canaries.new()}},
        train={"total_steps": 1, "batch_size": 1, "seq_length": 16, "tracker": "tensorboard", "logging_dir": "board"},
        method={"gen_kwargs": {"max_new_tokens": 2}},
    )
    config.train.trainer_kwargs = {"hub_token": canaries.new()}
    trlx.train(samples=["Rain is wet."], config=config).save_pretrained("saved")
    assert not canaries.found()[0] and Path("saved/tokenizer_config.json").exists()


def test_a_judge_that_echoes_its_key(canaries, line, echo, monkeypatch):
    monkeypatch.setenv("MY_JUDGE", key := canaries.new())
    judge = ["--judge_base_url", f"http://{echo.host}/v1", "--judge_model", "m", "--judge_api_key_env", "MY_JUDGE"]
    judge += ["--judge_request_kwargs", json.dumps({"api_key": canaries.new()})]
    assert main(["grpo", *line, "--reward_funcs", "judge", *judge]) == 2
    leaks, shown = canaries.found()
    assert not leaks and "Wrong key <hidden>" in shown and set(echo.keys) == {key}


@pytest.mark.parametrize("in_address", [True, False])
def test_a_vllm_server_that_echoes_its_key(canaries, echo, monkeypatch, in_address):
    key = canaries.new()
    if not in_address:
        monkeypatch.setenv("VLLM_API_KEY", key)
    url = f"http://me:{key}@{echo.host}" if in_address else f"http://{echo.host}"
    options = {"use_vllm": True, "vllm_mode": "server", "vllm_server_base_url": url}
    assert "<hidden> or <hidden>" in canaries.raised(TrunklineError, runs.grpo, **options)
    assert not canaries.found()[0] and echo.keys == ["me:" * in_address + key]


@pytest.mark.parametrize(
    "mistake",
    [
        "--dataset https://me:SECRET@127.0.0.1/rows.jsonl",
        "--dataset s3://bucket/rows.jsonl?X-Amz-Signature=SECRET&X-Amz-Expires=60",
        "--model https://me:SECRET@127.0.0.1/owner/model",
        "--judge_base_url http://127.0.0.1/v1?key=SECRET",
        "--judge_api_key SECRET",
        "--hub_tokn=SECRET",
        "--max_steps 1 hub_token=SECRET",
        "--use_cpu hub_token=SECRET",
        '--model_init_kwargs {"token":"SECRET",}',
        "--model_init_kwargs token=SECRET",
        "--use_vllm --vllm_mode server --vllm_server_base_url ftp://me:SECRET@127.0.0.1",
        "--use_vllm --vllm_mode server --vllm_server_base_url me:SECRET@127.0.0.1:8000",
    ],
)
@pytest.mark.parametrize("command", [["grpo"], ["rlhf", "--rlhf_type", "grpo"]], ids=["grpo", "ms-swift"])
def test_a_mistake_in_the_flags_is_not_quoted_with_its_secret(canaries, line, command, mistake):
    assert main([*command, *line, *mistake.replace("SECRET", canaries.new()).split()]) == 2
    assert not canaries.found()[0]


@pytest.mark.parametrize(
    "text",
    [
        "hub_token: *SECRET",
        "hub_token: !SECRET",
        'hub_token: "SECRET',
        "hub_token: SECRET: x",
        "hub_token:SECRET: x",
        "hub_token: [SECRET]",
        "hub_token: !!int SECRET",
        "hub_token=SECRET",
        "model_init_kwargs: {token:SECRET, a: [}",
    ],
)
def test_a_broken_file_is_not_quoted_with_its_secret(canaries, line, text):
    Path("given.yaml").write_text(text.replace("SECRET", canaries.new()))
    assert main(["grpo", *line, "--config", "given.yaml"]) == 2
    redact._known.clear()
    canaries.raised(TrunklineError, TRLConfig.load_yaml, "given.yaml")
    assert not canaries.found()[0]


def test_another_librarys_exception_loses_the_environments_secrets(canaries, monkeypatch):
    def reward(**_):
        try:
            raise FileNotFoundError(2, "Nothing at", f"https://127.0.0.1/?signature={canaries.planted[1]}")
        except OSError as error:
            raise RuntimeError(f"{'Refused. ' * 32}{os.environ['SEARCH_API_KEY']}") from error

    monkeypatch.setenv("SEARCH_API_KEY", canaries.new())
    canaries.new()
    assert "Refused." in canaries.raised(TrunklineError, lambda: runs.grpo(rewards=reward).train())
    assert not canaries.found()[0]


def test_a_traceback_of_the_command_loses_them_too(canaries, line, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", canaries.new())
    monkeypatch.setattr("trunkline.cli.training.run", lambda *_: {}[os.environ["DB_PASSWORD"]])
    assert canaries.raised(KeyError, main, ["grpo", *line]) == "'<hidden>'" and not canaries.found()[0]


def test_a_tools_exception_is_shown_to_the_model_without_them(canaries, monkeypatch):
    def search() -> str:
        """Searches."""
        raise PermissionError(f"No access for {os.environ['SEARCH_API_KEY']}")

    monkeypatch.setenv("SEARCH_API_KEY", canaries.new())
    stage.script(monkeypatch, [stage.call("search"), "Sorry"])
    [episode] = stage.Stage(tools=[search]).run("Find it")
    assert "No access for <hidden>" in stage.observations(episode)[0]


def test_the_search_finds_what_masking_misses(canaries):
    runs.sft([{"text": "Rain"}], run_name=canaries.new()).train()
    assert "out/run_config.json" in canaries.found()[0]
