"""Programs that need a process of their own, in which nothing has been imported, loaded or compiled yet."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

PATIENCE = 300  # seconds; only a hang takes this long

simulated_card = None  # its name and SMs, while a GPU's test runs on it
SIMULATE = """
import sys
sys.path.append({folder!r})
from support import simulated_torch, simulator
simulated_torch.install(simulator.start(*{card}))
"""


def start(program, **environment):
    program = textwrap.dedent(program)
    if simulated_card and environment.get("CUDA_VISIBLE_DEVICES") != "":
        program = SIMULATE.format(folder=str(Path(__file__).parents[1]), card=simulated_card) + program
    return subprocess.Popen(
        [sys.executable, "-c", program],
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    """What the process printed; it must succeed."""
    try:
        printed, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    return printed.strip()


def run(program, **environment):
    return finish(start(program, **environment))
