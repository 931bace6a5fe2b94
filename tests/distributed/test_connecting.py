"""A rank that cannot connect, or that ends on a failure. Each is one real process of a group of one."""

import pytest

from tests.distributed import launch

START = "import os, torch, torch.distributed as dist; from trunkline import distributed\n"
JOIN = "distributed.start(torch.device('cpu'), None, 30)\n"


def ran(code, folder):
    variables = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(launch.free_port())}
    return launch.run(["-c", f"{START}os.environ.update({variables})\n{code}"], folder)


@pytest.mark.parametrize("before", ["", "dist.init_process_group('gloo')\n"], ids=["main-group", "side-group"])
def test_a_wrong_interface_is_named(before, tmp_path):
    said = ran(f"{before}os.environ['GLOO_SOCKET_IFNAME'] = 'absent0'\n{JOIN}", tmp_path).stderr
    assert "TrunklineError: The ranks could not connect over gloo" in said
    assert "Set GLOO_SOCKET_IFNAME, which is 'absent0'" in said


@pytest.mark.parametrize(("end", "closes"), [("", True), ("raise KeyError", False)])
def test_a_rank_that_fails_does_not_wait_for_the_others_to_close_nccl(end, closes, tmp_path):
    as_nccl = "dist.get_backend, dist.destroy_process_group = lambda: 'nccl', lambda: print('closed')\n"
    assert ("closed" in ran(JOIN + as_nccl + end, tmp_path).stdout) == closes
