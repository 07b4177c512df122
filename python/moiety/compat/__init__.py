"""Other libraries' functions, with their signatures, on Moiety's kernels. Importing this imports torch."""

from moiety.compat._flashinfer import ActivationType, cutlass_fused_moe, forget_weights
from moiety.compat._grouped_mm import grouped_mm
from moiety.compat._scaled_grouped_mm import scaled_grouped_mm

__all__ = ["ActivationType", "cutlass_fused_moe", "forget_weights", "grouped_mm", "scaled_grouped_mm"]
