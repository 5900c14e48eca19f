"""Matches the column names that users give to those in their files."""

import re
import unicodedata


def plain(name: str) -> str:
    """The spelling that `Client ID`, `client-id` and `client_id` share."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFKC", name).strip().lower())
