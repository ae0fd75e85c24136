"""A sentence as a graph: its distinct words, joined both ways when they stand near each other."""

from __future__ import annotations

import io
import re
import unicodedata
from typing import TYPE_CHECKING, Any, Mapping, Sequence

import numpy as np

from gcodec.runtime.errors import InputError
from gcodec.runtime.sample import Sample

if TYPE_CHECKING:
    from numpy.typing import NDArray

TEXT_CHARACTERS = 1 << 20
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # Chinese and Japanese, in which each character stands for a word
_MARKS = "\u0300-\u036f\u05b0-\u05bd\u064b-\u065f\u0900-\u0963\u0966-\u0eff"  # vowel signs, which `\w` leaves out
_LETTER, _PUNCTUATION = rf"(?:[^\W_{_UNSPACED}{_MARKS}]|[{_MARKS}])", "!?,"
# "doesn't" is "does" and "n't", as GloVe has them. Stored tables depend on this, so it must never change.
_TOKEN = re.compile(
    rf"[{_UNSPACED}]|{_LETTER}+(?=n't\b)|n't\b|(?<=\w)'(?:s|re|ve|ll|d|m)\b|{_LETTER}+|[{_PUNCTUATION}]"
)
_LARGEST_CODE = 127


def tokens(text: str) -> list[str]:
    if len(text) > TEXT_CHARACTERS:
        raise InputError(f"the text is past the limit of {TEXT_CHARACTERS:,} characters")
    return _TOKEN.findall(unicodedata.normalize("NFKC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'"))


def word_graph(text: str, rows: Mapping[str, int], window: int) -> Sample:
    """Its `x` is each node's row. An unknown word has no node, but still keeps its neighbours apart."""
    nodes: dict[str, int] = {}
    places = [nodes.setdefault(word, len(nodes)) if word in rows else None for word in tokens(text)]
    if nodes.keys() <= set(_PUNCTUATION):
        raise InputError("it has no word that the model knows")
    pairs = {pair for gap in range(1, window + 1) for pair in zip(places, places[gap:]) if None not in pair}
    edges = sorted({edge for a, b in pairs if a != b for edge in ((a, b), (b, a))})
    return Sample(np.array([rows[word] for word in nodes]), np.array(edges, np.int64).reshape(-1, 2).T.copy())


class WordTable:
    """An `.npz` of `words` (UTF-8, one a line), their `vectors` (int8 or float32), and each one's `scales` factor."""

    def __init__(self, content: bytes) -> None:
        with np.load(io.BytesIO(content), allow_pickle=False) as arrays:
            self.words: list[str] = arrays["words"].tobytes().decode().split("\n")
            self.vectors, self.scales = arrays["vectors"], arrays["scales"]
        self.rows = {word: row for row, word in enumerate(self.words)}

    def graph(self, text: str, window: int) -> Sample:
        rows, edge_index = word_graph(text, self.rows, window)
        return Sample(self.scaled(rows), edge_index)

    def scaled(self, rows: NDArray[Any] | slice = slice(None)) -> NDArray[np.float32]:
        return np.asarray(self.vectors[rows] * self.scales[rows, None])


def pack_words(words: Sequence[str], vectors: NDArray[np.float32], bits: int) -> bytes:
    scales = np.ones(len(vectors), np.float32)
    stored: NDArray[Any] = vectors
    if bits == 8:
        scales = np.maximum(np.abs(vectors).max(axis=1), 1e-30) / np.float32(_LARGEST_CODE)
        stored = np.rint(vectors / scales[:, None]).astype(np.int8)
    file = io.BytesIO()
    np.savez_compressed(file, words=np.frombuffer("\n".join(words).encode(), np.uint8), vectors=stored, scales=scales)
    return file.getvalue()
