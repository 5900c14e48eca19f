"""Reading and writing the text of configs."""

import codecs
import json
import re
import tomllib
from pathlib import Path
from typing import Any

import tomli_w

from fedtypes.core.errors import Code, FedtypesValueError

Table = dict[str, Any]


def config_error(message: str, hint: str | None = None) -> FedtypesValueError:
    return FedtypesValueError(message, Code.CONFIG, hint=hint)


def read_toml(path: Path) -> Table:
    """The table in a file, also as Windows editors save it."""
    try:
        content = path.read_bytes()
        text = _decode(content)
        return tomllib.loads(re.sub(r"\r\n?", "\n", text))
    except OSError as error:
        raise config_error(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError as error:
        raise config_error(f"{path} is not UTF-8 text: {error}", "save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"at line (\d+)", str(error))
        line = re.split(r"\r\n?|\n", text)[int(place[1]) - 1] if place else ""
        raise FedtypesValueError(
            f"{path} is not valid TOML: {error}",
            Code.CONFIG,
            details=[line] if line else [],
            hint="write a Windows path in 'single quotes'" if "\\" in line else None,
        ) from None


def _decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:  # The encoding of a comment does not matter. That of a value is never guessed.
        return re.sub(rb"(?m)#[^\"'\r\n]*\r?$", b"", content).decode("utf-8-sig")


def to_toml(table: Table) -> str:
    """Text that `read_toml` reads back."""
    return tomli_w.dumps(table)


def _key(name: str) -> str:
    return name if re.fullmatch(r"[A-Za-z0-9_-]+", name) else inline(name)


def inline(value: Any) -> str:
    """One value as TOML, on one line. The folders of a sweep are named by it, so it must not change."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_key(name)} = {inline(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(inline, value)) + "]"
    if isinstance(value, str | bool):
        return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
    return repr(value)
