"""The Hugging Face models that a problem names, as KernelBench's level 4 does, in the local cache.

Workers may read those models' own files. The rest of the cache, and the token beside it, they
may not.
"""

import ast
import os
import re
from pathlib import Path

from kettle.common.syntax import last_name, try_parse
from kettle.records.job import Problem

FORMAT = "hub"
CACHE_VARIABLE = "HF_HUB_CACHE"
# Those of KernelBench's level 4. Anyone can download them, so a server need not keep them secret.
PUBLIC_MODELS = {
    *("gpt2", "EleutherAI/gpt-neo-2.7B", "facebook/bart-large", "facebook/opt-1.3b"),
    *(
        "google/bigbird-roberta-base",
        "google/electra-small-discriminator",
        "google/reformer-enwik8",
    ),
}
_PART = r"\w(?:[\w.-]{0,94}\w)?"
_MODEL_ID = re.compile(rf"(?!.*(?:--|\.\.))(?:{_PART}/)?{_PART}", re.ASCII)


def models_of(problem: Problem) -> tuple[str, ...]:
    return named_models(problem.source) if problem.format == FORMAT else ()


def named_models(source: str) -> tuple[str, ...]:
    """What `from_pretrained` is given: a literal, or a global that is set to one."""
    if "from_pretrained" not in source or not (tree := try_parse(source)):
        return ()
    literals = {}
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Constant(str(text))):
                literals[name] = text
            case ast.AnnAssign(ast.Name(name), _, ast.Constant(str(text))):
                literals[name] = text
    names = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and node.args and last_name(node) == "from_pretrained":
            first = node.args[0]
            literal = first.value if isinstance(first, ast.Constant) else None
            names.append(literal or literals.get(last_name(first)))
    return tuple(dict.fromkeys(n for n in names if isinstance(n, str) and _MODEL_ID.fullmatch(n)))


def hub_cache() -> Path:
    """Where `huggingface_hub` keeps it, which need not be installed."""
    env = os.environ
    home = env.get("HF_HOME", f"{env.get('XDG_CACHE_HOME', '~/.cache')}/huggingface")
    cache = env.get(CACHE_VARIABLE, env.get("HUGGINGFACE_HUB_CACHE", f"{home}/hub"))
    return Path(os.path.expandvars(os.path.expanduser(cache))).absolute()  # noqa: PTH111


def model_folder(name: str) -> Path:
    return hub_cache() / f"models--{name.replace('/', '--')}"


def is_downloaded(name: str) -> bool:
    return any(path.is_file() for path in model_folder(name).glob("snapshots/*/*"))


def readable_paths(name: str) -> list[Path]:
    """Its folder, and those of its files that lie in the store which models share."""
    folder, store = model_folder(name), hub_cache().resolve() / "blobs"
    targets = (path.resolve() for path in folder.glob("blobs/*"))
    return [folder, *(path for path in targets if path.is_relative_to(store) and path.is_file())]
