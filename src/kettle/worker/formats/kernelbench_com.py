"""Calling a kernelbench.com problem: a shape sets its globals, and it runs in eval mode."""

import random
from types import ModuleType
from unittest.mock import patch

import torch

from kettle.problems.formats.format import Parts
from kettle.problems.formats.kernelbench_com import SHAPES, shapes_in
from kettle.wire import protocol
from kettle.worker.formats.adapter import Adapter


def _parts(module: ModuleType, request: protocol.Load, _device: torch.device) -> Parts:
    for name, value in shapes_in(request.files[SHAPES])[str(request.size)].items():
        is_upper = name not in vars(module) and name.upper() in vars(module)
        setattr(module, name.upper() if is_upper else name, value)

    def draw() -> object:
        """Some seed themselves, which would make all draws equal and known in advance."""
        secret, seed = random.getrandbits(48), torch.manual_seed
        with patch.object(torch, "manual_seed", lambda own: seed(secret + own % 2**48)):
            return module.get_inputs()

    return Parts(lambda *given: module.Model(*given).eval(), module.get_init_inputs, draw)


ADAPTER = Adapter(_parts, lambda entry, _device: entry.target)
