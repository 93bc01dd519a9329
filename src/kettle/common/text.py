"""Text from models, problems and compilers, made fit to store and to show."""

import hashlib
import re

ANY_STEM = "*-" + "[0-9a-f]" * 12  # a glob for what `file_stem` gives
# Control codes, the marks that reorder text on screen, and lone surrogates, which UTF-8 lacks.
_UNSEEN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_FORMULA = re.compile(r"\s*[-=+@\uff1d\uff0b\uff0d\uff20]|\s")
# A spreadsheet in some locales starts a new cell at a semicolon or a tab, whatever the quotes.
_CELL_START = re.compile(r"""([;\t\n])(?=[ "]*[-=+@])""")


def well_formed(text: str) -> str:
    """With no lone surrogate, which UTF-8 cannot store."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain_lines(text: str) -> str:
    """Text that came as a string, as if read from a file: no byte order mark, and LF line ends."""
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def visible(text: str) -> str:
    """Spell out the characters that would hide or disguise what is around them."""
    return text if text.isprintable() else _UNSEEN.sub(_spelled_out, text)


def _spelled_out(found: re.Match[str]) -> str:
    ends_line = found.string.startswith("\r\n", found.start())
    return found[0] if ends_line else found[0].encode("unicode_escape").decode()


def spreadsheet_text(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the cell as a formula."""
    shown = _CELL_START.sub(r"\1'", visible(text))
    return f"'{shown}" if _FORMULA.match(shown) else shown


def slug(text: str, separator: str = "-") -> str:
    """Safe in a path, a URL and a shell. May be empty. Stored ids are made of it."""
    return re.sub(rf"(?:[^A-Za-z0-9_]|{separator})+", separator, text).strip(separator)


def file_stem(name: str, identity: str) -> str:
    """A name that is valid on every system, and as distinct as `identity`."""
    digest = hashlib.sha256(identity.encode(errors="backslashreplace")).hexdigest()
    return f"{slug(name.lower())[:60] or 'page'}-{digest[:12]}"
