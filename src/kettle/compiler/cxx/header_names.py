"""The names that a header declares. Also a script, for the sandbox: it imports none of kettle."""

import json
import re
import sys
from pathlib import Path

GLOBAL = ""  # the scope of macros, and of names in no namespace

# By outermost namespace. Some names too many, such as the types of variables, and none too few.
Names = dict[str, set[str]]

_TOKEN = re.compile(r'"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'|\w+|[{}();]')


def scan_names(preprocessed: str) -> Names:
    """Reads the output of `-E -dD`."""
    names = {GLOBAL: set(re.findall(r"^#define (\w+)", preprocessed, re.MULTILINE))}
    scopes = [GLOBAL]
    statement: list[str] = []
    depth = 0  # inside classes, functions and parameter lists
    for token in _TOKEN.findall(re.sub(r"^#.*", "", preprocessed, flags=re.MULTILINE)):
        if depth:
            depth += (token in "({") - (token in ")}")
        elif token == "(":
            depth = 1
        elif token == "{":
            if "namespace" in statement[:-1] and "inline" not in statement:
                scopes.append(scopes[-1] or statement[statement.index("namespace") + 1])
            elif {"namespace", "enum"} & set(statement) or statement[-2:-1] == ["extern"]:
                scopes.append(scopes[-1])
            else:
                depth = 1
            statement = []
        elif token in ";}":
            if token == "}" and len(scopes) > 1:
                scopes.pop()
            statement = []
        else:
            statement.append(token)
            if not (len(token) == 1 and token.isupper()):  # a template's parameter
                names.setdefault(scopes[-1], set()).add(token)
    return names


def read_names(files: list[Path]) -> Names:
    names: Names = {GLOBAL: set()}
    for file in files:
        for scope, found in json.loads(file.read_bytes()).items():
            names.setdefault(scope, set()).update(found)
    return names


if __name__ == "__main__":
    scanned = scan_names(Path(sys.argv[1]).read_text(errors="replace"))
    Path(sys.argv[2]).write_text(json.dumps(scanned, default=sorted))
