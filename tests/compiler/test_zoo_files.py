import json
import shutil
from dataclasses import replace

import pytest

from gcodec.compiler.costs.cuts import Cut, with_cuts
from gcodec.compiler.plans import zoo_plans
from gcodec.compiler.source import read_source
from gcodec.compiler.zoo import Mapped, Member, Zoo, read_zoo, write_zoo
from gcodec.runtime.errors import GcodecError
from support.bundles import reweighted, save
from support.zoos import ZOO, classifier, mapped


@pytest.fixture
def folder(tmp_path):
    write_zoo(tmp_path, ZOO)
    return tmp_path


def summary(zoo):
    return [
        (x.source.name, dict(x.accuracy), [s.digest for s in x.sources], [m.figures for m in x.mappings])
        for x in zoo.members
    ]


def add(folder, name, source):
    (folder / "models" / name).mkdir()
    return save(source, folder / "models" / name / "mine.json")


def test_a_zoo_reads_back_and_its_mappings_are_ordinary_architectures(folder):
    notes = []
    zoo = read_zoo(folder, notes.append)
    assert (summary(zoo), zoo.settings, zoo.split, notes) == (summary(ZOO), ZOO.settings, "validation", [])
    assert read_source(folder / "models/large/10Mbps.json").digest == ZOO.members[0].sources[2].digest
    assert len(list(folder.rglob("*.safetensors"))) == 2


def test_writing_again_replaces_the_search_s_models_and_keeps_the_user_s(folder):
    add(folder, "own", classifier("own", 30, 5))
    write_zoo(folder, replace(ZOO, members=ZOO.members[1:]))
    assert [member.source.name for member in read_zoo(folder).members] == ["small", "own"]


def test_models_and_mappings_can_be_deleted_and_added_by_hand(folder):
    shutil.rmtree(folder / "models/small")
    (folder / "models/large/40Mbps.json").unlink()
    add(folder, "unknown", classifier("x", 30, 5))
    record = add(folder, "trained", classifier("x", 30, 6)).with_suffix(".training.json")
    record.write_text(json.dumps({"validation": {"accuracy": 0.95}, "test": None}))
    notes = []
    zoo = read_zoo(folder / "zoo.json", notes.append)
    assert [(x.source.name, x.accuracy.get(zoo.split), len(x.sources)) for x in zoo.members] == [
        ("large", 0.9, 2),
        ("trained", 0.95, 1),
        ("unknown", None, 1),
    ]
    assert len(notes) == 3 and '"small"' in notes[0] and "40Mbps.json" in notes[1] and "ranks last" in notes[2]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda x: add(x, "other", classifier("x", 30, 5, labels=list("abcd"))), "differ in labels"),
        (lambda x: save(classifier("x", 30, 5), x / "models/loose.json"), "a folder of its own"),
        (lambda x: save(reweighted(classifier("x", 60, 8)), x / "models/small/new.json"), "more than its cuts"),
        (lambda x: (x / "models/small/arch.safetensors").unlink(), "there is no file"),
        (lambda x: [shutil.rmtree(model) for model in (x / "models").iterdir()], "has no model"),
        (lambda x: (x / "zoo.json").write_text('{"format": 2}'), "upgrade gcodec"),
        (lambda x: (x / "zoo.json").write_text('{"constrains": {}}'), 'did you mean "constraints"'),
        (lambda x: (x / "zoo.json").write_text('{"models": [{"name": "a", "accuracy": {"test": 91}}]}'), "limit of 1"),
        (lambda x: (x / "zoo.json").write_text('{"models": [{"name": "a"}, {"name": "a"}]}'), "listed 2 times"),
    ],
)
def test_a_zoo_that_cannot_work_names_the_cause(folder, change, cause):
    change(folder)
    with pytest.raises(GcodecError, match=cause):
        read_zoo(folder)


def test_a_mapping_may_run_a_knn_again_after_its_cut(tmp_path):
    source = classifier("a", 30, 5)
    cuts = [with_cuts(source.architecture, [cut]) for cut in (Cut(3), Cut(3, repeats=0), Cut(0, "fp16"))]
    write_zoo(tmp_path, Zoo([Member(source, mappings=list(map(Mapped, cuts)))]))
    (plans,) = zoo_plans(read_zoo(tmp_path))
    assert [plan.name for plan in plans] == ["split:combine0", "split:combine0+knn", "split:input/fp16", "device"]


def test_a_mapping_of_another_model_is_not_written(tmp_path):
    member = Member(classifier("a", 30, 5), mappings=[mapped(classifier("a", 30, 6, 0), 10)])
    with pytest.raises(GcodecError, match="more than its cuts"):
        write_zoo(tmp_path, Zoo([member]))
    assert not list(tmp_path.iterdir())
