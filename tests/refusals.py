"""Matches what an error says, without the line of source that it quotes."""

import contextlib
import re

import pytest


@contextlib.contextmanager
def refused(kind, pattern):
    """`pytest.raises(match=)` would find the pattern in the quoted row of the table of cases."""
    with pytest.raises(kind) as caught:
        yield caught
    said = str(caught.value).replace(caught.value.span.source, "") if caught.value.span else str(caught.value)
    assert re.search(pattern, said), said
