"""Reads a solution's own C++ and CUDA files into a request, which then names none of its paths."""

import re
from collections.abc import Sequence
from pathlib import Path

from kettle.compiler.cxx.local_includes import CannotInline, inline_includes, read_source
from kettle.compiler.request import BuildRequest

_CPP, _CUDA = (".cpp", ".cc", ".cxx", ".c"), (".cu",)  # torch gives C to the C++ compiler too
_NAMING_FOLDERS = {
    "extra_include_paths": "(.+)",
    "extra_cflags": r"-I ?(\S+)",
    "extra_cuda_cflags": r"-I ?(\S+)",
}


def reading_files(request: BuildRequest, files: Sequence[Path]) -> BuildRequest:
    """Raises `CannotInline` for what only a build in this worker could find or read."""
    home = Path.home().resolve()
    request, folders = _without_own_folders(request)
    flags = " ".join([*request.extra_cflags, *request.extra_cuda_cflags, *request.extra_ldflags])
    is_own = all(f.suffix in _CPP + _CUDA and f.is_relative_to(home) and f.is_file() for f in files)
    names_a_file = str(home) in flags or re.search(r"-include|-L[^/]|\.[oa]\b", flags)
    if not (files and is_own) or names_a_file:
        raise CannotInline

    def texts(suffixes: tuple[str, ...]) -> tuple[str, ...]:
        chosen = [file for file in files if file.suffix in suffixes]
        return tuple(inline_includes(read_source(file), file, folders, home) for file in chosen)

    sources = {"cpp_sources": texts(_CPP), "cuda_sources": texts(_CUDA), "from_files": True}
    return request.model_copy(update=sources)


def with_own_headers(request: BuildRequest) -> BuildRequest:
    """For `load_inline`."""
    request, folders = _without_own_folders(request)

    def joined(texts: tuple[str, ...]) -> tuple[str, ...]:
        text = "\n".join(texts)
        return (inline_includes(text, None, folders, Path.home().resolve()),) if texts else ()

    if not folders:
        return request
    sources = {key: joined(getattr(request, key)) for key in ("cpp_sources", "cuda_sources")}
    return request.model_copy(update=sources)


def _without_own_folders(request: BuildRequest) -> tuple[BuildRequest, list[Path]]:
    """With all include folders, if any is its own. Those differ with each worker's scratch."""
    folders: list[Path] = []
    home, changes = Path.home().resolve(), {}
    for key, pattern in _NAMING_FOLDERS.items():
        kept = []
        for text in getattr(request, key):
            found = re.fullmatch(pattern, text.strip())
            folders += [Path(found[1]).resolve()] if found else []
            if not (found and folders[-1].is_relative_to(home)):
                kept.append(text)
        changes[key] = tuple(kept)
    has_own = any(folder.is_relative_to(home) for folder in folders)
    return request.model_copy(update=changes), folders if has_own else []
