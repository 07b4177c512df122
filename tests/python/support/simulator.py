"""The simulated card of tests/simulator. Once it has started, it is this process's driver and only GPU."""

import ctypes
import json
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pytest

import moiety
from moiety import _native

BUILT = Path(moiety.__file__).parents[2] / "tests/simulator"
# Between them they have every mix of early and late copies and products, and both orders of kernels.
TIMINGS = (0, 3, 5, 6)

Edit = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)


class Fault(AssertionError):
    """A kernel did what it must not."""


@cache
def library():
    loaded = ctypes.CDLL(str(BUILT / "libmoiety_simulator.so"))
    loaded.simulator_synchronize.restype = loaded.simulator_take_forms.restype = ctypes.c_char_p
    return loaded


def compile_to_ptx():
    """In this process and those that it starts."""
    os.environ["MOIETY_NVRTC"] = str(BUILT / "libmoiety_nvrtc_to_ptx.so")
    os.environ["MOIETY_CACHE_DIR"] = str(BUILT / "kernels")  # or PTX would take the place of real kernels


def start(name, sms, **changes):
    """Returns its profile. With few SMs, small problems take several waves. Memory slows down to match."""
    profiles = {profile["name"]: profile for profile in json.loads(_native.profiles())}
    if name not in profiles:
        raise pytest.UsageError(f"--simulate is {name!r}; expected one of {', '.join(profiles)}")
    card = profiles[name] | changes
    library().simulator_start(
        name.encode(),
        card["architecture"],
        sms,
        card["shared_per_block"],
        card["shared_per_sm"],
        card["l2_bytes"],
        ctypes.c_double(card["clock_hz"]),
        ctypes.c_double(card["memory_bytes_per_second"] * sms / card["sms"]),
    )
    return card | {"sms": sms}


def ptx_of(source, *options):
    nvrtc = ctypes.CDLL(os.environ["MOIETY_NVRTC"])
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"source", 0, None, None)
    options += ("--no-cache",)  # for its cache it would ask the driver, which is the mock
    words = (ctypes.c_char_p * len(options))(*map(str.encode, options))
    what = "ProgramLog" if nvrtc.nvrtcCompileProgram(program, len(options), words) else "PTX"
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert what == "PTX", text.value.decode()
    return text.value.decode()


def adopt(address, size):
    library().simulator_adopt(ctypes.c_uint64(address), ctypes.c_uint64(size))


def give_up(address):
    library().simulator_give_up(ctypes.c_uint64(address))


def set_timing(number):
    library().simulator_set_timing(ctypes.c_uint64(number))


def synchronize():
    if fault := library().simulator_synchronize():
        raise Fault(fault.decode())


def set_capturing(captures):
    library().simulator_set_capturing(captures)


def take_captured():
    """A number for the launches that were captured since the last call, which `replay` takes."""
    return library().simulator_take_captured()


def replay(number):
    library().simulator_replay(number)


def take_forms():
    """Since the last call: the opcodes of the kernels that were new, and the modes that any has run."""
    return set(library().simulator_take_forms().decode().splitlines())


@contextmanager
def tritons_rules():
    """Without the checks that Triton's kernels would fail, which docs/simulator.md lists."""
    library().simulator_set_tritons_rules(True)
    try:
        yield
    finally:
        library().simulator_set_tritons_rules(False)


@contextmanager
def edited(edit, most_steps=100_000):
    """Launches run `edit(ptx)` in place of their PTX. That may never end, so each warp has `most_steps`."""
    texts = []

    @Edit
    def callback(ptx):
        texts.append(ctypes.create_string_buffer(edit(ptx.decode()).encode()))
        return ctypes.addressof(texts[-1])

    library().simulator_set_edit(callback)
    usual_steps = library().simulator_set_most_steps(most_steps)
    try:
        yield
    finally:
        library().simulator_set_edit(None)
        library().simulator_set_most_steps(usual_steps)
