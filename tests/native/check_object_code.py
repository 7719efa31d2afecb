"""Checks that each rule's loop does its arithmetic on whole vectors, with no fused multiply-add.

usage: check_object_code.py OBJDUMP BUILD_FOLDER
"""

import re
import subprocess
import sys
from pathlib import Path

RULE_LIST = Path(__file__).parents[2] / "csrc/rules/list.h"

# For each instruction set: packed arithmetic on full-width registers, in float32 and in float64.
PACKED = {
    "sse2": {"32": r"\s{}ps\s.*%xmm", "64": r"\s{}pd\s.*%xmm"},
    "avx2": {"32": r"\sv{}ps\s.*%ymm", "64": r"\sv{}pd\s.*%ymm"},
    "avx512": {"32": r"\sv{}ps\s.*%zmm", "64": r"\sv{}pd\s.*%zmm"},
    "neon": {"32": r"\sf{}\s+v\d+\.4s", "64": r"\sf{}\s+v\d+\.2d"},
}
SCALAR = r"\sv?(add|sub|mul|div|sqrt)s[sd]\s|\sf(add|sub|mul|div|sqrt)\s+[sd]\d"
FUSED = r"\svfn?m(add|sub)|\sfml[as]\s|\sfn?m(add|sub)\s"


def loops(code, rules):
    """A rule's loop is the longest function that is named for it, and not for a longer name."""
    found = dict.fromkeys(rules, "")
    for name, body in re.findall(r"^\w+ <([\w.]+)>:\n((?:.+\n)+)", code, re.MULTILINE):
        named = [rule for rule in rules if f"_{rule}_" in f"_{name.replace('.', '_')}_"]
        if rule := max(named, key=len, default=None):
            found[rule] = max(found[rule], body, key=len)
    return found


def faults(code, packed, rules):
    for rule, loop in loops(code, rules).items():
        if not all(re.search(packed.format(operation), loop) for operation in ("mul", "sub")):
            yield f"no function named for {rule} multiplies and subtracts whole vectors"
        # A few coefficients may be combined once, before a loop.
        vector = len(re.findall(packed.format("(?:add|sub|mul|div|sqrt)"), loop))
        if 10 * (scalar := len(re.findall(SCALAR, loop))) > vector:
            yield f"{rule} has {scalar} scalar operations beside {vector} on vectors"
    if not re.search(SCALAR, code):
        yield "the pattern misses the coefficients' scalar arithmetic"
    if re.search(FUSED, code):
        yield "fused operations would round differently on each CPU"


def main(objdump, folder):
    rules = re.findall(r"\bX\((\w+)\)", RULE_LIST.read_text())
    objects = sorted(Path(folder).rglob("loop.c.o"))
    if not (rules and objects):
        sys.exit(f"found {len(rules)} rules in {RULE_LIST}, and {len(objects)} loops in {folder}")
    found = []
    for path in objects:
        isa, bits = re.search(r"kernels_(\w+)_float(\d+)\.dir", str(path)).groups()
        code = subprocess.check_output([objdump, "-d", "--no-show-raw-insn", path], text=True)
        found += [f"{isa}, float{bits}: {f}" for f in faults(code, PACKED[isa][bits], rules)]
    if found:
        sys.exit("\n".join(found))
    print(f"{len(rules)} rules are vectorized in {len(objects)} objects")


if __name__ == "__main__":
    main(*sys.argv[1:])
