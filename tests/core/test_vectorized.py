"""The kernels' object code does its arithmetic on whole vectors.

The installed extension has no symbols, so the core is built again here to tell its kernels apart.
"""

import platform
import re
import subprocess
from pathlib import Path

import pytest

from fastoptim import _fastoptim

# For each instruction set: packed arithmetic on full-width registers, in float32 and in float64.
X86 = {
    "sse2": {32: r"\s{}ps\s.*%xmm", 64: r"\s{}pd\s.*%xmm"},
    "avx2": {32: r"\sv{}ps\s.*%ymm", 64: r"\sv{}pd\s.*%ymm"},
    "avx512": {32: r"\sv{}ps\s.*%zmm", 64: r"\sv{}pd\s.*%zmm"},
}
ARM = {"neon": {32: r"\sf{}\s+v\d+\.4s", 64: r"\sf{}\s+v\d+\.2d"}}
PACKED = X86 if platform.machine() == "x86_64" else ARM
SCALAR = r"\sv?(add|sub|mul|div|sqrt)s[sd]\s|\sf(add|sub|mul|div|sqrt)\s+[sd]\d"
FUSED = r"\svfn?m(add|sub)|\sfml[as]\s|\sfn?m(add|sub)\s"

pytestmark = [pytest.mark.parametrize("bits", [32, 64]), pytest.mark.parametrize("target", PACKED)]


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def disassembly(path):
    return output_of("objdump", "--disassemble", "--no-show-raw-insn", path)


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    folder = tmp_path_factory.mktemp("core")
    source = Path(__file__).parents[2] / "csrc"
    output_of("cmake", "-S", source, "-B", folder, "-DCMAKE_BUILD_TYPE=Release")
    kernels = [f"kernels_{target}_float{bits}" for target in PACKED for bits in (32, 64)]
    output_of("cmake", "--build", folder, "--parallel", "2", "--target", *kernels)
    return folder


@pytest.fixture(scope="module")
def installed():
    return disassembly(_fastoptim.__file__)


def test_each_rule_does_its_arithmetic_on_whole_vectors(build, target, bits):
    (path,) = build.glob(f"**/kernels_{target}_float{bits}.dir/kernels.c.o")
    code = disassembly(path)
    functions = dict(re.findall(r"^\w+ <(\w+)>:\n((?:.+\n)+)", code, re.MULTILINE))
    for rule in _fastoptim.RULES:
        sweep = functions[f"sweep_{rule}"]
        for operation in ("mul", "sub"):
            assert re.search(PACKED[target][bits].format(operation), sweep), rule
        # The compiler may multiply a coefficient by an absent slot's zero, once, before a loop.
        packed = re.findall(PACKED[target][bits].format("(?:add|sub|mul|div|sqrt)"), sweep)
        assert len(re.findall(SCALAR, sweep)) < len(packed) / 10, rule
    assert re.search(SCALAR, code), "the pattern misses the coefficients' scalar arithmetic"
    assert not re.search(FUSED, code), "fused operations would round differently on each CPU"


def test_installed_extension_has_the_packed_kernels(installed, target, bits):
    for operation in ("mul", "div", "sqrt"):
        assert re.search(PACKED[target][bits].format(operation), installed)
