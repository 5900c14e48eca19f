"""Reads the text of a play, by speaker."""

import re
import unicodedata
from collections.abc import Mapping

import numpy as np

from fedtypes.core.checks import check_integer
from fedtypes.core.errors import Code, warn
from fedtypes.simulation.data.common import data_error
from fedtypes.simulation.data.readers.charsets import read_utf8
from fedtypes.simulation.data.readers.examples import Examples
from fedtypes.simulation.data.readers.files import PathLike
from fedtypes.simulation.data.readers.tokens import tokenize

_HEADING = re.compile(r"(\w[^:]{0,39}?)\s*:\s*(.*)")


def read_play(
    path: PathLike, sequence_length: int, vocabulary: str | None, encoding: str | None
) -> tuple[Examples, list[str], list[int]]:
    """Examples for predicting the next character, speaker after speaker, with their names and sizes."""
    length = check_integer("sequence_length", sequence_length, 1)
    spoken = _lines_by_speaker(path, encoding)
    examples, counts = next_character_examples(spoken, length, vocabulary, str(path))
    return examples, list(spoken), counts


def next_character_examples(
    spoken: Mapping[str, list[str]], length: int, vocabulary: str | None, source: str
) -> tuple[Examples, list[int]]:
    """Windows of `length` tokens over each speaker's lines, and how many each speaker has."""
    windows, counts = [], []
    for lines in spoken.values():
        text = "\n".join(lines) + "\n"
        # Windows share one character, so that each but the speaker's first is a target exactly once.
        starts = range(0, len(text) - 1, length)
        windows += [text[start : start + length + 1] for start in starts]
        counts.append(len(starts))
    tokens = tokenize(windows, vocabulary, source)
    tokens = np.pad(tokens, [(0, 0), (0, length + 1 - tokens.shape[1])])
    targets = np.ascontiguousarray(tokens[:, 1:])
    # An input is padding exactly where its target is, so that a mask of the one serves the other.
    return {"x": np.where(targets == 0, 0, tokens[:, :-1]), "y": targets}, counts


def _lines_by_speaker(path: PathLike, encoding: str | None) -> dict[str, list[str]]:
    text = unicodedata.normalize("NFC", read_utf8(path, encoding).decode()).replace("\u00a0", " ")
    spoken: dict[str, list[str]] = {}
    speaker, after_blank, unspoken = None, True, 0
    for line in map(str.strip, text.split("\n")):
        # Verse often ends in a colon, so only a name in capitals heads a speech wherever it stands.
        heading = _HEADING.fullmatch(line)
        if heading and ((after_blank and not heading[2]) or _is_name(heading[1], after_blank)):
            speaker, words = heading[1], heading[2]
        else:
            words = line
        after_blank = not line
        if speaker is None:
            unspoken += bool(words)
        elif words:
            spoken.setdefault(speaker, []).append(words)
    if not spoken:
        raise data_error(f"{path} has no speeches", "head each with a line such as `ROMEO:`")
    if unspoken:
        warn(f"{path}: left out {unspoken} lines that stand before the first speech", Code.DOUBTFUL_DATA)
    return spoken


def _is_name(text: str, after_blank: bool) -> bool:
    return text.isupper() and (after_blank or len(text) > 1)
