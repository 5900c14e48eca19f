"""Downloads files into the cache."""

import hashlib
import os
import uuid
from pathlib import Path

import platformdirs

from fedtypes.core.errors import Code, FedtypesValueError
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.files import read_bytes

_TIMEOUT_SECONDS = 60
_MOST_BYTES = 2**28  # Several times the largest file: a server that never stops must not fill the memory.


def cached_download(url: str, name: str, sha256: str) -> Path:
    """The file `name` in the cache. It is fetched unless it is there and whole, and never stored in part.

    `sha256` is that of the content after decompression, because mirrors compress differently.
    """
    cache = os.environ.get("FEDTYPES_CACHE_DIR") or platformdirs.user_cache_dir("fedtypes")
    path = Path(cache) / "datasets" / name
    if _is_whole(path, sha256):
        return path
    content = _fetch(url)
    partial = path.with_name(f"{path.name}.{uuid.uuid4().hex}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            if not _is_whole(partial, sha256):
                raise data_error(
                    f"the download of {url} has the wrong checksum", "try again, or another `url`"
                )
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        hint = "set FEDTYPES_CACHE_DIR to another folder"
        raise FedtypesValueError(f"cannot write {path}: {error.strerror}", Code.STORAGE, hint=hint) from error
    return path


def _is_whole(path: Path, sha256: str) -> bool:
    try:
        return hashlib.sha256(read_bytes(path)).hexdigest() == sha256
    except FedtypesValueError:
        return False


def _fetch(url: str) -> bytes:
    # These are slow to import, and most runs download nothing.
    import http.client
    import urllib.request

    try:
        with urllib.request.urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            return bytes(response.read(_MOST_BYTES))
    except (OSError, ValueError, http.client.HTTPException) as error:
        hint = "fetch the files in another way, and give their `folder`"
        raise data_error(f"cannot download {url}: {error}", hint) from error
