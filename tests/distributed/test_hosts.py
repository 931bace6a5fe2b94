"""One run across two hosts, which are network namespaces joined by a veth pair."""

import json
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest

from tests.distributed import launch, scenarios

ADDRESSES = ("10.213.0.1", "10.213.0.2")  # these exist only inside the namespaces, which have no other route
LINK, SCENARIO = "wire", "grpo"


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True, timeout=60).stdout


@pytest.fixture
def hosts():
    if not shutil.which("ip"):
        pytest.skip("network namespaces need the ip command, from iproute2")
    names = [f"trunkline-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as stack:
        try:
            for name in names:
                ip("netns", "add", name)
                stack.callback(ip, "netns", "delete", name)  # which takes the link with it
            ip("-n", names[0], "link", "add", LINK, "type", "veth", "peer", "name", LINK, "netns", names[1])
        except subprocess.CalledProcessError as error:
            pytest.skip(f"cannot make network namespaces: {error.stderr.strip()}")
        for name, address in zip(names, ADDRESSES, strict=True):
            ip("-n", name, "address", "add", f"{address}/30", "dev", LINK)
            for link in ("lo", LINK):
                ip("-n", name, "link", "set", link, "up")
        yield names


def sent(host):
    return json.loads(ip("-n", host, "-json", "-statistics", "link", "show", LINK))[0]["stats64"]["tx"]["bytes"]


def stop(process):
    process.terminate()  # torchrun passes it on to its rank
    process.wait(60)


def test_fsdp_across_two_hosts_equals_one_process(hosts, models, tmp_path):
    job = {"folder": tmp_path, "models": models, "options": launch.ENGINES["fsdp"], "names": [SCENARIO]}
    logs, nodes = [tmp_path / f"{host}.log" for host in hosts], []
    with ExitStack() as stack:
        for number, host in enumerate(hosts):
            place = f"--nnodes 2 --nproc-per-node 1 --node-rank {number} --local-addr {ADDRESSES[number]}"
            torchrun = f"-m torch.distributed.run {place} --master-addr {ADDRESSES[0]} --master-port 29500".split()
            node = subprocess.Popen(
                ["ip", "netns", "exec", host, sys.executable, *torchrun, *launch.worker(("every_scenario", job))],
                env=launch.environment(tmp_path, GLOO_SOCKET_IFNAME=LINK),
                cwd=tmp_path,
                stderr=stack.enter_context(logs[number].open("w")),
            )
            stack.callback(stop, node)
            nodes.append(node)
        scenarios.play(SCENARIO, scenarios.Builder(models, tmp_path / "one"))
        assert [node.wait(600) for node in nodes] == [0, 0], [log.read_text()[-3000:] for log in logs]

    for rank in (0, 1):
        found = launch.reported(tmp_path, SCENARIO, rank)
        assert (found["world"], found["weight"]) == (2, "DTensor") and "FSDPModule" in found["wrapper"]
    launch.assert_same_run(tmp_path / SCENARIO, tmp_path / "one")
    # In every step a host sends at least its half of the weights, and the other's half of the gradient.
    size = sum(tensor.nbytes for tensor in launch.tensors(tmp_path / "one" / "model").values())
    assert min(map(sent, hosts)) > scenarios.SHARED["max_steps"] * size
