import platform
import shutil
from pathlib import Path

import pytest
import torch

from trunkline.cpu import check, kernels


def forget():
    kernels.library.cache_clear()
    check.failure_reason.cache_clear()


@pytest.fixture
def rebuilding():
    forget()
    yield
    forget()


@pytest.fixture(scope="module", params=[8, 16])
def vectors(request):
    """The kernels at each vector width, on three threads. A compiler emulates a width that the CPU lacks."""
    if platform.system() != "Linux" or not shutil.which("cc") or " avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("the kernels need Linux, AVX2 and a C compiler")
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "FLAGS", (*kernels.FLAGS, f"-DWIDTH={request.param}"))
        forget()
        torch.set_num_threads(3)
        assert check.failure_reason() is None and kernels.library().panel_width() == 2 * request.param
        yield
    torch.set_num_threads(threads)
    forget()
