"""A score is of held-out data, and a run says what made it."""

import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recipes import deepsdf, metasdf, nerf, sceneflow
from recipes.data.held_out import Record, Splitter
from tests.helpers import call, contents, refusal, results, steps


def scored(run="run"):
    return sorted(results(run)["items"])


def forget_the_split():
    """As release 0.1 left its checkpoints."""
    for file in Path("run/checkpoints").glob("*/state.json"):
        state = json.loads(file.read_text())
        held_out = list(state.pop("split")["held_out"])
        state.pop("val_split", None)
        file.write_text(json.dumps(state | {"pairs": {"fingerprint": 0, "held_out": held_out}}))


@pytest.mark.parametrize("released", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_deleting_a_photo_shifts_no_view_into_the_score(tiny_spec, photos, released):
    shutil.copytree(photos / "train", "data/train")
    shutil.copy(photos / "transforms_train.json", "data/transforms.json")
    call(nerf, *tiny_spec(nerf), "--run", "run", data="data", holdout_every=4, steps=1)
    before = results("run")
    if released:
        forget_the_split()
    Path("data/train/r_1.png").unlink()
    assert "differ from those of the checkpoint" in call(nerf, "evaluate", "--run", "run") or released
    assert results("run") == before and len(before["items"]) == 4
    call(nerf, "--run", "run", steps=2)
    assert scored() == sorted(before["items"])
    assert "are not scored" in call(nerf, "evaluate", "--run", "run", holdout_every=2)
    assert (
        set(scored()) < set(before["items"]) and "holdout_every is 2 for these" in Path("run/report.html").read_text()
    )


@pytest.mark.parametrize("released", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nor_does_adding_a_pair(tiny_spec, streets, released):
    shutil.copytree(streets, "data", ignore=shutil.ignore_patterns("0000[0-5].npz"))
    call(sceneflow, *tiny_spec(sceneflow), "--run", "run", data="data", val_share=0.3, steps=1)
    before = results("run")
    if released:
        forget_the_split()
    shutil.copytree(streets, "data", dirs_exist_ok=True)
    assert "new: 00000.npz" in call(sceneflow, "evaluate", "--run", "run") or released
    assert results("run") == before
    call(sceneflow, "--run", "run", steps=2)
    assert scored() == sorted(before["items"])


@pytest.mark.slow
def test_a_trained_pair_is_known_under_another_name_in_other_data_and_after_init_from(tiny_spec, streets):
    shutil.copytree(streets, "data", ignore=shutil.ignore_patterns("0000[0-5].npz"))
    call(sceneflow, *tiny_spec(sceneflow), "--run", "run", data="data", steps=1)
    for part, numbers in (("train", [0]), ("val", [1, 2, 7])):
        Path("other", part).mkdir(parents=True)
        for number in numbers:
            shutil.copy(streets / f"0000{number}.npz", f"other/{part}/0000{9 - number}.npz")
    assert "val/00002.npz" in call(sceneflow, "evaluate", "--run", "run", data="other")
    call(sceneflow, *tiny_spec(sceneflow), "--run", "tuned", data="other", init_from="run", steps=1)
    call(sceneflow, "evaluate", "--run", "tuned")
    assert scored() == scored("tuned") == ["val/00007.npz", "val/00008.npz"]


@pytest.mark.parametrize("recipe", [deepsdf, metasdf])
@pytest.mark.parametrize("released", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_nor_does_deleting_a_shape(recipe, tiny_spec, prepared, released):
    shutil.copytree(prepared, "data", ignore=shutil.ignore_patterns("Solids"))
    call(recipe, *tiny_spec(recipe), "--run", "run", data="data", test_share=0.17, steps=1)
    first, second = scored()
    if released:
        forget_the_split()
    Path("data/SdfSamples", f"{first}.npz").unlink()
    assert f"gone: {first}" in call(recipe, "--run", "run", steps=2)
    assert scored() == [second]


def test_scores_of_what_was_trained_on_are_marked_everywhere(tiny_spec, streets):
    shutil.copytree(streets, "data", ignore=shutil.ignore_patterns("0000*"))
    call(sceneflow, *tiny_spec(sceneflow), "--run", "run", data="data", steps=1)
    assert "2 items, not known to be held out" in call(sceneflow, "evaluate", "--run", "run")
    assert results("run")["held_out"] is False and "not known to be held out" in Path("run/report.html").read_text()


@given(
    st.lists(
        st.tuples(st.sets(st.integers(0, 11), min_size=3), st.integers(2, 4), st.booleans()), min_size=2, max_size=4
    )
)
def test_whatever_happens_to_the_data_no_trained_item_passes_for_held_out(tmp_path_factory, stages):
    folder, past, trained = tmp_path_factory.mktemp("items"), [], set()
    for numbers, every, renamed in stages:
        files = [folder / f"{'x' * renamed}{number}" for number in sorted(numbers)]
        for file, number in zip(files, sorted(numbers), strict=True):
            file.write_text(str(number))
        parts = [x for x in files if x not in files[::every]], files[::every]
        splitter = Splitter(*parts, lambda x: (x.name, [x]), lambda _: [], Record("data", [every]), past, "items")
        scoring, training = splitter.for_scoring(drawn=True), splitter.for_training(drawn=True)
        assert not (scoring.is_held_out and trained & {x.read_text() for x in scoring.held_out})
        trained |= {x.read_text() for x in training.train}
        assert not (training.is_held_out and trained & {x.read_text() for x in training.held_out})
        past = [Record(**training.note)]


@pytest.mark.many_cases
@pytest.mark.parametrize(("recipe", "rate"), [(deepsdf, "code_lr"), (metasdf, "lr"), (nerf, "lr"), (sceneflow, "lr")])
def test_a_finished_run_refuses_a_change_that_would_train_nothing(recipe, rate, tiny_spec):
    call(recipe, *tiny_spec(recipe), "--run", "run", steps=2)
    before = {name: content for name, content in contents("run").items() if name.name != "train.log"}
    for key, value in (("seed", 1), (rate, 0.5), ("steps", 1), ("batch_size", 2)):
        message = refusal(recipe, "--run", "run", **{key: value})
        assert key in message and "new --run" in message
    assert "only when a run begins" in refusal(recipe, "--run", "run", steps=3, init_from="run")
    assert before.items() <= contents("run").items()
    call(recipe, "--run", "run", description="mine", keep_checkpoints=2, gradient_accumulation_steps=2)
    call(recipe, "--run", "run", steps=3, seed=1)
    call(recipe, "--run", "run", steps=4)
    changes = json.loads(Path("run/spec.json").read_text())["provenance"]["changes"]
    assert {"key": "seed", "was": 0, "now": 1, "from_step": 3} in changes and steps("run")[-1] == 4
    assert "seed is 1 from step 3" in Path("run/report.html").read_text()


def test_a_duplicate_among_the_held_out_is_neither_scored_nor_trained_on_later():
    files = [Path(name) for name in ("a/0.obj", "a/1.obj", "b/0.stl", "b/1.stl")]
    for file, content in zip(files, "xyzy", strict=True):
        file.parent.mkdir(exist_ok=True)
        file.write_text(content)
    Path("b/1.stl").rename(twin := Path("b/1.obj"))
    parts, past = (files[:2], [files[2], twin]), []
    for _ in range(3):
        split = Splitter(
            *parts, lambda x: (str(x), [x]), lambda _: [], Record("data", []), past, "shapes", "id"
        ).for_training(True)
        assert (split.train, split.held_out) == (files[:2], [files[2]])
        past = [Record(**split.note)]


def test_a_folder_of_test_shapes_alone_is_scored_and_not_trained_on(tiny, prepared):
    call(deepsdf, *tiny, "--run", "run", steps=1)
    name = min(file.relative_to(prepared / "SdfSamples") for file in prepared.glob("SdfSamples/*/*/*.npz"))
    shutil.copytree(prepared, "alone", ignore=lambda _, names: [x for x in names if "." in x and name.stem not in x])
    Path("test.json").write_text(json.dumps({name.parts[0]: {name.parts[1]: [name.stem]}}))
    settings = {"data": "alone", "test_split": "test.json"}
    call(deepsdf, "evaluate", "--run", "run", **settings)
    assert scored() == [name.with_suffix("").as_posix()]
    assert "left to train on" in refusal(deepsdf, *tiny, "--run", "other", **settings)
