"""Problems that load a Hugging Face model: a cache of those models alone, and their configs."""

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from kettle.problems.formats.format import Parts
from kettle.problems.formats.kernelbench import module_parts
from kettle.problems.hub import CACHE_VARIABLE
from kettle.wire import protocol
from kettle.worker.formats.adapter import Adapter, Constructor


@dataclass
class Config:
    """A config of `transformers`, in a form that can cross to the other worker."""

    values: dict[str, Any]
    attention: str | None


def link_models(folders: Iterable[str]) -> None:
    """Before `huggingface_hub` is imported, which reads these variables once."""
    cache = Path.home() / "hub"
    cache.mkdir(exist_ok=True)
    for folder in map(Path, folders):
        if not (cache / folder.name).is_symlink():
            (cache / folder.name).symlink_to(folder)
    os.environ[CACHE_VARIABLE] = str(cache)
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    # Loading threads would escape the modes that watch and vary a constructor.
    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"


def _sent(argument: Any) -> object:
    transformers = sys.modules.get("transformers")
    if transformers and isinstance(argument, transformers.PretrainedConfig):
        return Config(argument.to_dict(), argument._attn_implementation)
    return argument


def _received(argument: object) -> object:
    if not isinstance(argument, Config):
        return argument
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[argument.values["model_type"]]
    return kind.from_dict(argument.values, attn_implementation=argument.attention)


def _constructor(model: Callable[..., object]) -> Constructor:
    return lambda *arguments: model(*map(_received, arguments))


def _parts(module: ModuleType, request: protocol.Load, _device: torch.device) -> Parts:
    return replace(
        module_parts(module, request.size),
        reference=_constructor(module.Model),
        draw_arguments=lambda: list(map(_sent, module.get_init_inputs() or [])),
    )


ADAPTER = Adapter(_parts, lambda entry, _device: _constructor(entry.target))
