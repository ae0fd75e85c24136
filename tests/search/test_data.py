"""Data sets in each layout, and word vectors from each source."""

import gzip

import h5py
import numpy as np
import pytest
import safetensors.numpy

from gcodec.runtime import GcodecError
from gcodec.runtime.manifest import ModelInfo
from gcodec.search.data.dataset import Example, Split, held_out, relabelled
from gcodec.search.data.layouts import open_dataset
from gcodec.search.vocabulary import first_vectors
from support import needs
from support.bundles import uniform

POINTS = ModelInfo("m", True, "points", 8, 0, 3, "none", None)
GRAPH = POINTS._replace(kind="graph")
ROWS = [("1", 'good, and "fun"'), ("0", "bad; dull"), ("1", "fine"), ("0", "slow"), ("0", "poor"), ("1", "great")]


def summary(split):
    return [split.classes[example.y] for example in split.examples]


def table(delimiter, rows=ROWS):
    def cell(text):
        return '"' + text.replace('"', '""') + '"' if '"' in text or delimiter in text else text

    return "".join(delimiter.join(map(cell, row)) + "\n" for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        "".join(f"{label}\t{text}\n" for label, text in ROWS),
        *(table(delimiter) for delimiter in ",;\t"),
        "\ufeffReviews\r\n\r\n" + table(";", [("Label", "Text"), *ROWS]).replace("\n", ";\r\n;;\r\n"),
        table(
            ",", [("", "sentence", "label"), *((str(i), text, f"{label}.0") for i, (label, text) in enumerate(ROWS))]
        ),
        table(",", [row[::-1] for row in ROWS]),
    ],
)
def test_labelled_tables_as_people_save_them(tmp_path, text):
    (tmp_path / "a.csv").write_bytes(text.encode())
    split = open_dataset(tmp_path / "a.csv", GRAPH).train()
    assert list(zip(summary(split), (example.x for example in split.examples), strict=True)) == ROWS


def test_a_quotation_mark_in_a_tsv_swallows_no_rows(tmp_path):
    (tmp_path / "a.tsv").write_text('1\t"open\n0\tmiddle\n1\tclosed"\n0\tlast\n')
    assert summary(open_dataset(tmp_path / "a.tsv", GRAPH).train()) == list("1010")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (table(",") + "1,one, two\n", "line 7 is not one label"),
        (table(",", [("stars", "words"), *ROWS * 2]), "line 1 may be a header"),
        (table(",") + '1,"open\n', "quotation marks"),
        ("", "two columns"),
        ("label,text\n", "no rows"),
        (table(",").encode("utf-16"), "UTF-8"),
    ],
)
def test_ambiguous_tables_are_refused_with_their_cause(tmp_path, content, message):
    (tmp_path / "a.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(GcodecError, match=rf"a\.csv.*{message}"):
        open_dataset(tmp_path / "a.csv", GRAPH).train()


@pytest.mark.parametrize(
    "layout", ["{label}/{split}/{index}.off", "{split}/{label}/deep/{index}.ply", "{label}/{split}{index}.xyz"]
)
def test_class_folders(tmp_path, layout):
    for index, (label, split) in enumerate([("sofa", "Training"), ("bed", "Training"), ("sofa", "TEST")]):
        path = tmp_path / layout.format(label=label, split=split, index=index)
        path.parent.mkdir(parents=True, exist_ok=True)
        for each in (path, path.with_name(".DS_Store"), tmp_path / "README.txt"):
            each.touch()
    dataset = open_dataset(tmp_path, POINTS)
    found = [summary(read()) for read in (dataset.train, dataset.test) if read]
    assert found == ([["bed", "sofa", "sofa"]] if "xyz" in layout else [["bed", "sofa"], ["sofa"]])


def test_the_hdf5_release(tmp_path):
    for name, labels in (("train0", [2, 0]), ("train1", [1]), ("test0", [2])):
        with h5py.File(tmp_path / f"ply_data_{name}.h5", "w") as file:
            file["data"], file["label"] = uniform(len(labels), 20, 3), np.uint8(labels)[:, None]
    (tmp_path / "shape_names.txt").write_text("bed\ncup\nsofa\n")
    dataset = open_dataset(tmp_path, POINTS)
    assert (summary(dataset.train()), summary(dataset.test()), dataset.test().up) == (
        ["sofa", "bed", "cup"],
        ["sofa"],
        "y",
    )


def test_graphs_in_one_file_are_divided_by_batch(tmp_path):
    edges = np.array([[3, 0, 2], [4, 1, 4]])
    np.savez(tmp_path / "g.npz", x=uniform(6, 3), edge_index=edges, y=[-1, 1, -1], batch=[0, 0, 1, 1, 1, 2])
    split = open_dataset(tmp_path / "g.npz", GRAPH).train()
    assert summary(split) == ["-1", "1", "-1"]
    assert [x.edge_index.tolist() for x in split.examples] == [[[0], [1]], [[1, 0], [2, 2]], [[], []]]


def test_masks_outrank_names_and_no_file_is_left_out_in_silence(tmp_path):
    np.savez(
        tmp_path / "g_train.npz", x=uniform(3, 3), edge_index=np.int32([[0], [1]]), y=[0, 1, 1], train_mask=[1, 1, 0]
    )
    assert open_dataset(tmp_path, GRAPH).train().examples[0].y.tolist() == [0, 1, -1]
    np.savez(tmp_path / "a.npz", x=uniform(3, 3), y=0)
    with pytest.raises(GcodecError, match=r"and a\.npz is not"):
        open_dataset(tmp_path, GRAPH)
    (tmp_path / "a.csv").write_text("n,dull film\ny,great film\nn,bad\ny,good\n")
    assert summary(open_dataset(tmp_path / "a.csv", GRAPH).train()) == list("nyny")


def test_labels_are_matched_by_name_or_by_number_and_never_by_luck():
    def places(classes, labels):
        examples = [Example("", None, None, np.array(index)) for index in range(len(classes))]
        return [int(example.y) for example in relabelled(Split(classes, examples), labels)]

    assert places(["a", "c"], ["c", "b", "a"]) == [2, 0] and places(["0", "2"], ["a", "b", "c"]) == [0, 2]
    for classes, labels in [(["a", "d"], ["a", "b"]), (["0", "1"], ["1", "2"]), (["3"], ["a", "b"])]:
        with pytest.raises(GcodecError, match="not among"):
            places(classes, labels)


def test_a_held_out_share_is_disjoint_and_takes_from_each_class():
    examples = [Example(str(index), None, None, np.array(y)) for index, y in enumerate([0] * 60 + [1] * 30 + [2])]
    rest, held = held_out(examples, 0.1, seed=3)
    assert (
        np.bincount([x.y for x in held]).tolist() == [6, 3]
        and len({x.name for x in rest + held}) == len(rest + held) == 91
    )
    (rest,), (held,) = held_out([Example("", None, None, np.arange(-1, 40).clip(max=1))], 0.1, seed=3)
    assert ((rest.y >= 0).astype(int) + (held.y >= 0)).tolist() == [0] + [1] * 40 and 4 <= (held.y >= 0).sum() <= 5


def test_the_real_sets():
    def sizes(path, model=GRAPH):
        dataset = open_dataset(needs.data() / path, model)
        return [len(read().examples) for read in (dataset.train, dataset.test) if read]

    assert sizes("mr") == sizes("mr/mr_train.tsv") == [7108, 3554] and sizes("mr/original") == [10662]
    assert sizes("modelnet/modelnet40_test.npz", POINTS) == [2468] and sizes("tu/ENZYMES") == [600]
    mutag = open_dataset(needs.data() / "tu/MUTAG", GRAPH).train()
    assert summary(mutag).count("1") == 125 and np.concatenate([x.x for x in mutag.examples]).shape == (3371, 7)


def test_every_source_of_word_vectors_gives_the_same_table(tmp_path):
    words, vectors = ["the", "Film", "unseen", "good"], uniform(4, 6)
    lines = "".join(f"{word} {' '.join(map(str, row))}\n" for word, row in zip(words, vectors, strict=True))
    binary = b"4 6\n" + b"".join(
        word.encode() + b" " + row.tobytes() + b"\n" for word, row in zip(words, vectors, strict=True)
    )
    files = {
        "glove.txt": lines.encode(),
        "w.vec": f"4 6\r\n{lines}\n".encode(),
        "w.bin": binary,
        "w.bin.gz": gzip.compress(binary),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "tokenizer.json").write_text(
        '{"version": "1.0", "added_tokens": [], "pre_tokenizer": {"type": "Whitespace"}, "model": {"type": "WordLevel",'
        '"unk_token": "[UNK]", "vocab": {"the": 0, "film": 1, "unseen": 2, "good": 3, "[UNK]": 4}}}'
    )
    tensors = {"position_embeddings.weight": uniform(5, 6), "word_embeddings.weight": vectors[[0, 1, 2, 3, 0]]}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")

    def loaded(name, most=9):
        return first_vectors(["good film", "the film"], str(tmp_path / name), 3, most, seed=0)

    for name in (*files, ""):
        assert loaded(name)[0] == ["film", "good", "the", "unseen"]
        np.testing.assert_allclose(loaded(name)[1], loaded("glove.txt")[1], atol=1e-5)
    centred, kept = vectors[[1, 3, 0, 2]] - vectors.mean(axis=0), loaded("w.bin")[1]
    np.testing.assert_allclose(kept @ kept.T / kept.var() / 3, centred @ centred.T / centred.var() / 6, atol=1e-4)
    assert loaded("w.bin", most=2)[0] == ["film", "good"]
    for name, content in files.items():
        (tmp_path / name).write_bytes(content[:-20])
        with pytest.raises(GcodecError, match="not a whole"):
            loaded(name)
