"""A text model's words and their first vectors: from GloVe or word2vec, from a Hugging Face model, or random."""

import gzip
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, cast

import numpy as np
from safetensors import safe_open

from gcodec.compiler.ops import Array
from gcodec.runtime.errors import GcodecError
from gcodec.runtime.inputs.words import WordTable, tokens

HUB_PREFIX = "hf:"
_EMBEDDING = re.compile(r"(word_embeddings|wte|shared|embed_tokens|tok_embeddings|embedding)\.weight$|^embeddings$")
# Of the numbers in a table, whatever its source, so that one learning rate suits them all.
_SPREAD = 0.3
_RANDOM_SPREAD = 0.05
_Entry = tuple[str, bytes | Sequence[bytes] | Array]


def first_vectors(
    sentences: Iterable[str], source: str | None, width: int, most_words: int, seed: int
) -> tuple[list[str], Array]:
    """The training words, commonest first, and then the source's own, so that a model knows words it never met."""
    counts = Counter(word for sentence in sentences for word in tokens(sentence))
    words = [word for word, _ in counts.most_common(most_words)]
    known = _read_source(source, words, most_words) if source else {}
    words = list(dict.fromkeys([*words, *known]))[:most_words]
    vectors = np.random.RandomState(seed).normal(0, _RANDOM_SPREAD, (len(words), width)).astype(np.float32)
    if source:
        rows = [row for row, word in enumerate(words) if word in known]
        if not counts.keys() & known.keys():
            raise GcodecError(f"{source} has none of the training data's words")
        vectors[rows] = _fitted(np.stack([known[words[row]] for row in rows]), width, source)
    return words, vectors


def _fitted(vectors: Array, width: int, source: str) -> Array:
    """Centred, reduced to their principal components if they are too wide, and scaled."""
    if vectors.shape[1] < width:
        raise GcodecError(f"{source} has vectors of width {vectors.shape[1]}; set input.features to that or less")
    if not np.isfinite(vectors).all():
        raise GcodecError(f"{source} holds NaN or infinity")
    centred = vectors - vectors.mean(axis=0, dtype=np.float64)
    if vectors.shape[1] > width:
        centred = centred @ np.linalg.eigh(centred.T @ centred)[1][:, : -width - 1 : -1]
    return np.asarray(centred * (_SPREAD / (centred.std() or 1)))


def _read_source(source: str, wanted: Sequence[str], most_words: int) -> dict[str, Array]:
    if source.startswith(HUB_PREFIX) or Path(source).is_dir():
        return _read_model(source, wanted)
    if not Path(source).is_file():
        raise GcodecError(f"{source}: no such file; for a Hugging Face model, write {HUB_PREFIX}{source}")
    found: dict[str, Array] = {}
    needed = set(wanted)
    try:
        for spelling, vector in _entries(Path(source)):
            word = spelling.lower()
            if word not in found and (word in needed or (len(found) < most_words and tokens(word) == [word])):
                found[word] = (
                    np.frombuffer(vector, "<f4") if isinstance(vector, bytes) else np.array(vector, np.float32)
                )
    except (ValueError, KeyError, EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
        raise GcodecError(f"{source} is not a whole GloVe or word2vec file: {error}") from None
    return found


def _entries(path: Path) -> Iterator[_Entry]:
    if path.suffix == ".npz":
        table = WordTable(path.read_bytes())
        yield from zip(table.words, table.scaled(), strict=True)
        return
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        first = file.readline().removeprefix(b"\xef\xbb\xbf").split()
        has_counts = len(first) == 2 and all(map(bytes.isdigit, first))
        promised, width = map(int, first) if has_counts else (0, len(first) - 1)
        if width < 1:
            raise ValueError("its first line has no vector")
        if not has_counts:
            yield first[0].decode(errors="replace"), first[1:]
        count, stream = 0, cast(IO[bytes], file)
        entries: Iterator[_Entry] = _binary(stream, width) if ".bin" in path.suffixes else _textual(stream, width)
        for entry in entries:
            count += 1
            yield entry
        if count < promised:
            raise ValueError(f"its header has {promised:,} words, and its data {count:,}")


def _textual(file: IO[bytes], width: int) -> Iterator[tuple[str, Sequence[bytes]]]:
    for number, line in enumerate(file, 2):
        cells = line.rsplit(None, width)  # from the right, since some of GloVe's words hold spaces
        if cells and len(cells) != width + 1:
            raise ValueError(f"line {number} does not have {width} numbers")
        if cells:
            yield cells[0].decode(errors="replace"), cells[1:]


def _binary(file: IO[bytes], width: int) -> Iterator[tuple[str, bytes]]:
    while word := b"".join(iter(lambda: file.read(1).replace(b" ", b""), b"")).strip():
        vector = file.read(4 * width)
        if len(vector) < 4 * width:
            raise ValueError("it ends in the middle of a vector")
        yield word.decode(errors="replace"), vector


def _read_model(source: str, wanted: Sequence[str]) -> dict[str, Array]:
    """Only the input embeddings are read, from safetensors. A word of several pieces is their mean."""
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(_fetch(source, "tokenizer.json"))).compile()
        table = _embedding_table(source)
    except GcodecError:
        raise
    except Exception as error:  # the hub's client and the tokenizer each have their own
        reason = str(error).strip().partition("\n")[0]
        raise GcodecError(f"{source}: cannot read its tokenizer.json and model.safetensors ({reason})") from None
    spellings = (tokenizer.decode([index]).strip().lower() for index in range(tokenizer.get_vocab_size()))
    words = list(dict.fromkeys([*wanted, *(word for word in spellings if tokens(word) == [word])]))
    pieces = [tokenizer.encode(f" {word}", add_special_tokens=False, padding=None).ids for word in words]
    is_kept = (ids and (place < len(wanted) or len(ids) == 1) for place, ids in enumerate(pieces))
    return {word: table[ids].mean(axis=0) for word, ids, kept in zip(words, pieces, is_kept, strict=True) if kept}


def _embedding_table(source: str) -> Array:
    with safe_open(_fetch(source, "model.safetensors"), framework="pt") as file:
        for name in filter(_EMBEDDING.search, file.keys()):
            if "position" not in name:
                return np.asarray(file.get_tensor(name).float())
    raise GcodecError(f"{source} has no table of word embeddings")


def _fetch(source: str, name: str) -> Path:
    if not source.startswith(HUB_PREFIX):
        return Path(source, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(source.removeprefix(HUB_PREFIX), name))
