"""NVIDIA's published peak rates. All are dense: half the figure that is marked "with sparsity"."""

from typing import NamedTuple


class Datasheet(NamedTuple):
    """In TFLOP/s. All but the first are for tensor cores."""

    fp32: float
    tf32: float | None
    half: float
    fp8: float | None = None


_A100 = Datasheet(19.5, 156, 312)
_HOPPER_SXM = Datasheet(67, 494, 989, 1979)

# By the driver's whole name, since variants of one chip differ.
DATASHEETS = {
    "NVIDIA H200": _HOPPER_SXM,
    "NVIDIA H100 80GB HBM3": _HOPPER_SXM,
    "NVIDIA H100 PCIe": Datasheet(51, 378, 756, 1513),
    "NVIDIA A100-SXM4-40GB": _A100,
    "NVIDIA A100-SXM4-80GB": _A100,
    "NVIDIA A100-PCIE-40GB": _A100,
    "NVIDIA A100 80GB PCIe": _A100,
    "NVIDIA A10": Datasheet(31.2, 62.5, 125),
    "NVIDIA L40S": Datasheet(91.6, 183, 362, 733),
    "NVIDIA L4": Datasheet(30.3, 60, 121, 242),
    "Tesla T4": Datasheet(8.1, None, 65),
}
