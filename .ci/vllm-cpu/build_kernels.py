"""Compiles the CPU kernels that a dense Llama needs from vLLM's own source, without oneDNN or libnuma.

`python build_kernels.py SOURCE` writes SOURCE/build_min/_C_AVX2.abi3.so, and redoes only what has changed.
"""

import importlib.util
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

OPERATORS = {
    *("silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "gelu_tanh", "gelu_new", "gelu_fast", "gelu_quick"),
    *("rms_norm", "fused_add_rms_norm", "rotary_embedding", "compute_slot_mapping_kernel_impl", "init_cpu_memory_env"),
    *("cpu_has_amx_fp8", "cpu_attn_has_isa", "get_scheduler_metadata", "cpu_attn_reshape_and_cache"),
    "cpu_attention_with_kv_cache",
}
SMALL_SOURCES = ("utils", "cpu_isa", "activation", "layernorm", "pos_encoding")
LIBRARY = "TORCH_LIBRARY_EXPAND(TORCH_EXTENSION_NAME, ops) {"
FLAGS = (
    "-std=c++20 -O2 -fPIC -fopenmp -mavx2 -mf16c -w -DNDEBUG "
    "-DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED -DTORCH_EXTENSION_NAME=_C"
)


def write_if_changed(path: Path, text: str) -> None:
    """ninja goes by the times of files."""
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def generate_attention(cpu: Path) -> None:
    """For head size 64 alone, since each size adds to the time of compiling."""
    if (cpu / "cpu_attn_dispatch_generated.h").exists():
        return
    script = (cpu / "generate_cpu_attn_dispatch.py").read_text()
    script = re.sub(r"(?m)^HEAD_DIMS_32 = .*", "HEAD_DIMS_32 = [64]", script)
    script = re.sub(r"(?m)^HEAD_DIMS_16 = .*", "HEAD_DIMS_16 = []", script)
    write_if_changed(cpu / "gen_min.py", script)
    subprocess.check_call([sys.executable, "gen_min.py"], cwd=cpu)


def bindings(cpu: Path) -> str:
    """vLLM's own, less the operators that are not built."""
    head, body = (cpu / "torch_bindings.cpp").read_text().split(LIBRARY)
    statements = re.finditer(r'(?s)ops\.(?:def|impl)\(\s*"(\w+).*?\);\n', body)
    kept = "".join(statement[0] for statement in statements if statement[1] in OPERATORS)
    return f"{head}{LIBRARY}\n{kept}}}\nREGISTER_EXTENSION(TORCH_EXTENSION_NAME)\n"


def ninja_rules(cpu: Path) -> str:
    torch = Path(importlib.util.find_spec("torch").origin).parent
    python = sysconfig.get_paths()["include"]
    folders = (cpu.parent, cpu, torch / "include", torch / "include/torch/csrc/api/include", python)
    includes = " ".join(f"-I{folder}" for folder in folders)
    return f"""rule cc
  command = g++ {FLAGS} {includes} -c $in -o $out
rule ld
  command = g++ -shared -fopenmp $in -L{torch}/lib -ltorch -ltorch_cpu -lc10 -o $out
build attn.o: cc {cpu}/cpu_attn.cpp
build misc.o: cc misc.cpp
build bind.o: cc bind.cpp
build _C_AVX2.abi3.so: ld attn.o misc.o bind.o
"""


def main(source: Path) -> None:
    cpu, out = source / "csrc/cpu", source / "build_min"
    out.mkdir(exist_ok=True)
    generate_attention(cpu)
    write_if_changed(out / "bind.cpp", bindings(cpu))
    write_if_changed(out / "misc.cpp", "".join(f'#include "cpu/{name}.cpp"\n' for name in SMALL_SOURCES))
    write_if_changed(out / "build.ninja", ninja_rules(cpu))
    subprocess.check_call(["ninja", "-j2", "-C", str(out)])


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
