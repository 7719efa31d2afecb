import re

from observing import ROOT, run_python

import fastoptim as fo


def test_the_three_runs_of_a_shortened_demo_learn_and_agree():
    source, changes = re.subn(
        r"(?m)^(?=if __name__)", "EPOCHS = 4\n", (ROOT / "examples/digits.py").read_text()
    )
    assert changes == 1
    output = run_python(source, FASTOPTIM_NUM_THREADS="2")
    reference, dense, outer = map(float, re.findall(r"([\d.]+)%", output))
    assert min(reference, dense, outer) >= 95
    assert max(abs(reference - dense), abs(reference - outer)) <= 1
    assert f"instruction set: {fo.info()['available_isas'][-1]}, threads: 2" in output
