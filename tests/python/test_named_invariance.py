"""`batch_invariant=True` holds with a named tactic too, or the tactic is refused."""

import pytest
from support.backends import every_tactic
from support.calls import random_ids, random_layer
from support.card import half
from support.compare import assert_exact

import moiety


def first(call, tokens):
    return call | {name: call[name][:tokens] for name in ("x", "ids", "weights")}


def layer(device):
    return random_layer(device, random_ids(300, 2, 4), 4, hidden=1024, width=512, dtype=half(device))


@every_tactic
def test_a_named_tactic_gives_a_token_the_same_bits_in_any_batch(backend):
    call = layer(backend.device) | {"batch_invariant": True, "tactic": backend.tactic}
    whole = moiety.fused_moe(**call)
    for tokens in (1, 7, 65):
        assert_exact(moiety.fused_moe(**first(call, tokens)), whole[:tokens])


@pytest.mark.gpu
def test_the_small_batch_kernel_is_refused():
    with pytest.raises(ValueError, match="is not batch-invariant"):
        moiety.fused_moe(**first(layer("cuda"), 1), batch_invariant=True, tactic="small_batch")
