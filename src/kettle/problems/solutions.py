"""Solutions that are more than one Python file: a folder, a C++ or CUDA file, or a `solution.json`.

A job carries each as one text, in which a line such as `# ==> kernel.cu <==` starts each file.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from pydantic import Field

from kettle.common.errors import UsageError
from kettle.common.text import plain_lines, well_formed
from kettle.problems.formats.documents import Document, load_json, validated
from kettle.problems.formats.format import MODEL_NEW, Format, files_in
from kettle.problems.replies import defines
from kettle.problems.source import FILE_MARK, read_source, read_text

MANIFEST = "solution.json"
_COMPILED = (".cu", ".cpp", ".cc", ".cxx", ".c")
_NATIVE = (*_COMPILED, ".cuh", ".h", ".hpp", ".inl")
SUFFIXES = (".py", *_NATIVE)
_USUAL_ENTRIES = ("solution.py", "submission.py")
_BINDING = re.compile(r"^[ \t]*(?:PYBIND11_MODULE|TVM_FFI_DLL_EXPORT_TYPED_FUNC)\b", re.MULTILINE)
_IMPORT = re.compile(r"^(?:import|from)[ \t]+\w", re.MULTILINE)
_CUDA = re.compile(r"__global__|<<<|#[ \t]*include[ \t]*<(?:cu|ATen/cuda|c10/cuda)")
_INCLUDE = re.compile(r'^[ \t]*#[ \t]*include[ \t]*"(?:[^"\n]*/)?([^"/\n]+)"', re.MULTILINE)
_PATH = re.compile(r"(?:[\w+-][\w.+ -]{0,99}/){0,8}[\w+-][\w.+ -]{0,99}", re.ASCII)


class _Source(Document):
    path: str
    content: str | None = None  # None: the file lies beside the manifest


class CompileOptions(Document):
    cflags: tuple[str, ...] = ()
    cuda_cflags: tuple[str, ...] = ("-O3", "--use_fast_math")
    ld_flags: tuple[str, ...] = ("-lcuda",)


class Spec(Document):
    entry_point: str
    language: str = ""  # flashinfer-bench's spelling
    languages: tuple[str, ...] = ()
    target_hardware: tuple[str, ...] = ()
    destination_passing_style: bool = True
    compile_options: CompileOptions | None = None


class Manifest(Document):
    name: str = "solution"
    author: str = ""
    spec: Spec
    sources: tuple[_Source, ...] = Field(min_length=1)


@dataclass(frozen=True)
class SolutionFiles:
    files: Mapping[str, str]
    entry_file: str
    entry_name: str
    manifest: Manifest | None = None

    @property
    def is_native(self) -> bool:
        return self.entry_file.endswith(_NATIVE)

    @property
    def compiled(self) -> list[str]:
        """Not those that another file includes, or that are extensions of their own."""
        included = {name for text in self.files.values() for name in _INCLUDE.findall(text)}
        has_own = self.entry_file.endswith(_COMPILED) and _BINDING.search(self.entry_text)
        return [
            path
            for path, text in self.files.items()
            if path.endswith(_COMPILED)
            and PurePosixPath(path).name not in included
            and (path == self.entry_file or not (has_own and _BINDING.search(text)))
        ]

    @property
    def uses_cuda(self) -> bool:
        return any(path.endswith(".cu") or _CUDA.search(self.files[path]) for path in self.compiled)

    @property
    def uses_tvm_ffi(self) -> bool:
        """flashinfer-bench's usual binding, in place of pybind11."""
        return any("TVM_FFI_DLL_EXPORT" in self.files[path] for path in self.compiled)

    @property
    def entry_text(self) -> str:
        return self.files[self.entry_file]


def is_header(path: str) -> bool:
    return path.endswith(_NATIVE) and not path.endswith(_COMPILED)


def is_packed(text: str) -> bool:
    return bool(FILE_MARK.match(text.lstrip()))


def is_extension(text: str) -> bool:
    """C++ or CUDA that binds its functions, and not Python that holds such code."""
    return bool(_BINDING.search(text)) and not _IMPORT.search(text)


def pack(files: Mapping[str, str]) -> str:
    for path, text in files.items():
        _check_path(path)
        if FILE_MARK.search(text):
            raise UsageError(f"{path} has a line like `# ==> FILE <==`, which starts another file.")
    # A comment in the file's own language, so that one file with its mark is still that file.
    marks = {path: "//" if path.endswith(_NATIVE) else "#" for path in files}
    return "".join(f"{marks[p]} ==> {p} <==\n{text.rstrip()}\n" for p, text in files.items())


def unpack(text: str, *, flat: bool = False) -> dict[str, str]:
    """With `flat`, each file is known by its name alone."""
    _, *parts = FILE_MARK.split(text.lstrip())
    files: dict[str, str] = {}
    for written, content in zip(parts[::2], parts[1::2], strict=True):
        path = written.rpartition("/")[2] if flat else written.removeprefix("./")
        if _check_path(path) in files:
            raise UsageError(f"The file {path} is given twice.")
        files[path] = content
    return files


def _check_path(path: str) -> str:
    if not _PATH.fullmatch(path) or path.endswith(" "):
        raise UsageError(f"{path[:120]!r} must be a plain relative path, inside the solution.")
    return path


def solution_files(text: str, form: Format) -> SolutionFiles | None:
    """None for one Python file. `text` has been cleaned."""
    if is_packed(text):
        files = unpack(text)
    elif text.lstrip().startswith("{") and '"sources"' in text:
        files = {MANIFEST: text}
    elif form.is_function and is_extension(text):
        files = {"solution.cu" if _CUDA.search(text) else "solution.cpp": text}
    else:
        return None
    if MANIFEST in files:
        return _described(files, MANIFEST)
    return SolutionFiles(files, _entry_file(files, form), form.entry_name)


def _described(beside: Mapping[str, str], where: str) -> SolutionFiles:
    manifest = validated(Manifest, load_json(beside[MANIFEST], where), where)
    files = {}
    for source in manifest.sources:
        path = _check_path(source.path.removeprefix("./"))
        if path in files or (not source.content and path not in beside and source.content is None):
            fault = "twice" if path in files else "with no content"
            raise UsageError(f"{where} lists {path} {fault}.")
        files[path] = well_formed(plain_lines(source.content or beside.get(path, "")))
    entry_file, _, name = manifest.spec.entry_point.removeprefix("./").rpartition("::")
    if entry_file not in files or not name.isidentifier():
        raise UsageError(f"{where}: `entry_point` must be FILE::FUNCTION, with one of its sources.")
    return SolutionFiles(files, entry_file, name, manifest)


def _entry_file(files: Mapping[str, str], form: Format) -> str:
    names = {form.entry_name} if form.is_function else {form.entry_name, MODEL_NEW}
    code = {p: t for p, t in files.items() if p.endswith(SUFFIXES if form.is_function else ".py")}
    found = [
        path
        for path, text in code.items()
        if path not in ("reference.py", form.shared_as) and any(defines(text, n) for n in names)
    ]
    # A Python file that wraps an extension is the entry, and not the extension.
    python = [p for p in found if p.endswith(".py") and _defines_at_top(code[p], names)]
    usual = [path for path in _USUAL_ENTRIES if path in python]
    choices = usual[:1] or python or [p for p in found if p.endswith(_NATIVE)] or found
    if len(choices := choices or (list(code) if len(code) == 1 else [])) == 1:
        return choices[0]
    if choices:
        raise UsageError(
            f"Both {choices[0]} and {choices[1]} define `{form.entry_name}`. Keep one, or name "
            "the one to grade solution.py."
        )
    raise UsageError(f"None of the solution's files defines `{form.entry_name}`.")


def _defines_at_top(text: str, names: set[str]) -> bool:
    return defines(re.sub(r"(?m)^[ \t].*", "", text), f"(?:{'|'.join(names)})")


def read_solution(path: Path, limit_bytes: int) -> str:
    """A file or a folder, as the text that a job carries."""
    if os.path.isdir(path):  # noqa: PTH112 (never raises, as for too long a name)
        manifests = sorted(path.glob("solution*.json"))
        if len(manifests) > 1 and path / MANIFEST not in manifests:
            raise UsageError(f"{path} holds several solutions. Name one, such as {manifests[0]}.")
        text = read_solution(manifests[0], limit_bytes) if manifests else _folder(path, limit_bytes)
    elif path.suffix == ".json":
        text = read_text(path, limit_bytes)
        text = text if is_packed(text) else _manifest(path, text, limit_bytes)
    elif path.suffix in _NATIVE:
        text = _file(path, limit_bytes)
        text = text if is_packed(text) else pack(_with_headers(path, limit_bytes))
    else:
        return read_source(path, limit_bytes)
    if len(text.encode()) > limit_bytes:
        raise UsageError(f"{path} is larger than the limit of {limit_bytes:,} bytes for a source.")
    return text


def _file(path: Path, limit_bytes: int) -> str:
    """Messages quote its lines, so a link must not lead to another kind of file."""
    if path.resolve().suffix not in SUFFIXES or not os.path.isfile(path):  # noqa: PTH113
        raise UsageError(f"{path} is not an existing Python, C++ or CUDA file.")
    return (read_source if path.suffix == ".py" else read_text)(path, limit_bytes)


def _folder(folder: Path, limit_bytes: int) -> str:
    files, total = {}, 0
    for path in files_in(folder, SUFFIXES, ("build",)):
        name = path.relative_to(folder).as_posix()
        files[name] = _file(path, limit_bytes)
        if (total := total + len(name) + len(files[name])) > limit_bytes:
            break  # the caller refuses it
    if not files:
        raise UsageError(f"{folder} holds no Python, C++ or CUDA file, and no {MANIFEST}.")
    return pack(dict(sorted(files.items())))


def _with_headers(path: Path, limit_bytes: int) -> dict[str, str]:
    """The file, and those beside it that it includes."""
    name = path.name if _PATH.fullmatch(path.name) else f"solution{path.suffix}"
    files, waiting = {name: _file(path, limit_bytes)}, [name]
    while waiting:
        for header in _INCLUDE.findall(files[waiting.pop()]):
            if header not in files and header.endswith(_NATIVE) and _is_beside(path, header):
                files[header] = _file(path.parent / header, limit_bytes)
                waiting.append(header)
    return files


def _is_beside(path: Path, name: str) -> bool:
    return bool(_PATH.fullmatch(name)) and (path.parent / name).is_file()


def _manifest(path: Path, text: str, limit_bytes: int) -> str:
    """Its sources become files of their own, which a person can read and a model can edit."""
    written = load_json(text, str(path))
    manifest = validated(Manifest, written, str(path))
    outside = (_check_path(s.path.removeprefix("./")) for s in manifest.sources if not s.content)
    beside = {n: _file(path.parent / n, limit_bytes) for n in outside if (path.parent / n).exists()}
    described = _described({**beside, MANIFEST: text}, str(path))
    assert isinstance(written, dict)
    listed = written | {"sources": [{"path": name} for name in described.files]}
    return pack({MANIFEST: json.dumps(listed, indent=2), **described.files})
