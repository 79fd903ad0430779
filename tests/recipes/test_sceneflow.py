import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import feather

from benchmarks.claim_data import with_reversed_motions
from recipes import sceneflow
from recipes.data.sweeps.pairs import read_pair
from recipes.io.clouds import read_rows
from recipes.io.ply import write_ply
from recipes.synthetic.simulated import write_pair
from recipes.synthetic.toy_streets import toy_street
from tests import matching
from tests.helpers import assert_identical, attempt, call, contents, losses, refusal, results, rows, weights

FREE = ("predict", "--spec", "label_free", "--run", "run")


@pytest.fixture(scope="module")
def street():
    """With z up, as LiDAR has it."""
    return toy_street(3, beams=16, columns=300, ground=True).turned(np.eye(3)[[2, 0, 1]])


def save(path, points):
    suffix = Path(path).suffix.lower()
    if suffix == ".bin":
        np.column_stack([points, np.ones(len(points))]).astype("<f4").tofile(path)
    elif suffix == ".feather":
        feather.write_feather(
            pa.table({"intensity": points[:, 0], **dict(zip("zyx", points.T[::-1], strict=True))}), path
        )
    elif suffix == ".ply":
        write_ply(Path(path), points)
    else:
        np.savez(path, points=points) if suffix == ".npz" else np.save(path, points)
    return path


@pytest.mark.slow
def test_the_network_learns_motions_that_only_the_target_can_tell():
    with_targets, with_shuffled = matching.errors(Path(), 150, held_out=6)
    assert with_targets < 0.2 and with_shuffled > 0.6  # No flow at all leaves 0.7.
    assert rows("run")[-1]["val/epe3d"] < 0.06 and np.mean(losses("run")[-20:]) < np.mean(losses("run")[:5]) / 2


@pytest.mark.slow
def test_the_demo_beats_icp_on_what_moves_and_not_with_shuffled_targets():
    call(sceneflow, "--spec", "demo", "--run", "run", generated_pairs=60, steps=250, eval_every=None)
    scores = results("run")["metrics"]
    assert scores["epe3d_moving"] < 0.7 * scores["epe3d_moving_icp"]
    assert len(results("run")["items"]) == 6 and "data:image/png" in Path("run/report.html").read_text()
    Path("shuffled").mkdir()
    for name in results("run")["items"]:
        write_pair(Path("shuffled", name), with_reversed_motions(read_pair((Path("run/generated-60", name),))))
    call(sceneflow, "evaluate", "--run", "run", val_data="shuffled")
    assert results("run")["metrics"]["epe3d_moving"] > 0.95 * scores["epe3d_moving_icp"]


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["solver", "teacher"])
def test_adapting_reads_no_labels_and_continues_bit_for_bit(loss):
    tiny = {"simulated": "{streets: 1, held_out: 1, sensors: [beams16], per_pair: 1}", "network__pillars__width": 8}
    call(sceneflow, "--spec", "simulated", "--run", "first", steps=2, **tiny)
    for folder in ("true", "false"):
        Path(folder).mkdir()
        for seed in range(2):
            pair = matching.matching_pair(seed)
            write_pair(Path(folder, f"{seed}.npz"), pair if folder == "true" else replace(pair, flow=-pair.flow))
    adapt, tiny = (
        ("--spec", "adapt", "--run"),
        tiny | {"loss": loss, "up": "y", "steps": 4, "label_free__teacher_decay": 0.5},
    )
    assert "init_from=RUN" in refusal(sceneflow, *adapt, "a", data="true", **tiny)
    call(sceneflow, *adapt, "a", data="true", init_from="first", **tiny)
    call(sceneflow, *adapt, "b", data="false", init_from="first", max_minutes=1e-9, **tiny)
    assert len(losses("b")) == 1
    call(sceneflow, *adapt, "b", data="false", init_from="first", **tiny)
    assert_identical(weights("a"), weights("b"))
    assert not all(x.equal(weights("first")[name]) for name, x in weights("a").items())


@pytest.mark.slow
def test_a_mean_teacher_stops_a_hardly_trained_network_from_moving_what_is_still():
    matching.errors(Path(), 25, held_out=6)
    before = rows("run")[-1]["val/epe3d_still"]
    for seed in range(1000, 1040):
        write_pair(Path("pairs", f"{seed}.npz"), replace(matching.matching_pair(seed), flow=None, moving=None))
    shutil.rmtree("pairs/train"), shutil.move("pairs/val", "val")
    settings = {"init_from": "run", "data": "pairs", "val_data": "val", "up": "y", "network__pillars__radius": 5}
    settings |= {
        "loss": "teacher",
        "simulated__streets": 0,
        "steps": 80,
        "eval_every": 80,
        "lr__initial": 3e-3,
        "label_free__teacher_decay": 0.8,
    }
    call(sceneflow, "--spec", "adapt", "--run", "adapted", **settings)
    after = rows("adapted")[-1]
    assert after["val/epe3d_still"] < before / 3 and after["val/epe3d_moving"] < 0.2


def test_every_format_axis_and_unit_gives_the_same_flow_in_its_own_terms(street):
    quick = {"label_free__steps": 5}
    call(sceneflow, *FREE, "--input", save("a.npy", street.source), save("b.npy", street.target), **quick)
    expected = np.load("run/predictions/a.npy")
    assert np.median(np.linalg.norm(expected - street.flow, axis=1)) < 0.03
    for first, second in (("c.BIN", "d.feather"), ("e.ply", "f.npz")):
        call(sceneflow, *FREE, "--input", save(first, street.source), save(second, street.target), **quick)
        np.testing.assert_array_equal(np.load(f"run/predictions/{Path(first).stem}.npy"), expected)
    source, target, flow = (x[:, [1, 2, 0]] * [-1024, -1024, 1024] for x in (street.source, street.target, expected))
    inputs = save("g.npy", source), save("h.npy", target)
    call(sceneflow, *FREE, "--input", *inputs, "--output", "flow.npy", up="-y", metres_per_unit=1 / 1024, **quick)
    np.testing.assert_allclose(np.load("flow.npy"), flow, atol=1e-3)
    scene = np.load("flow.scene.npz")
    ends = source @ scene["ego_motion"][:3, :3].T + scene["ego_motion"][:3, 3] + scene["residual_flow"]
    np.testing.assert_allclose(ends, source + flow, atol=0.05)


@pytest.mark.slow
def test_a_sequence_gives_a_row_for_every_row_of_all_but_its_last_cloud(street, tiny_spec):
    call(sceneflow, *tiny_spec(sceneflow), "--run", "run", steps=1)
    report, holed = Path("run/report.html").read_bytes(), np.insert(street.source[::9], 5, np.nan, axis=0)
    inputs = save("0.npy", holed), save("1.npy", street.target[::8]), save("2.npy", street.source[::9])
    assert "rows that are not finite get NaN" in attempt(sceneflow, "predict", "--run", "run", "--input", *inputs)
    flow = np.load("run/predictions/0.npy")
    assert np.flatnonzero(np.isnan(flow).any(axis=1)).tolist() == [5] and flow.shape == holed.shape
    assert sorted(x.name for x in Path("run/predictions").iterdir()) == [
        "0.npy",
        "0.scene.npz",
        "1.npy",
        "1.scene.npz",
        "map.ply",
        "poses.tum",
        "poses.txt",
        "report.html",
        "tracks.csv",
    ]
    scene = np.load("run/predictions/0.scene.npz")
    assert len(scene["ground"]) == len(holed) and not scene["moving"][5] and scene["object_id"][5] == -1
    assert Path("run/report.html").read_bytes() == report
    inputs = save("2.npy", street.source[::9]), save("3.npy", street.target[::8])
    attempt(sceneflow, "predict", "--run", "run", "--input", *inputs, "--output", "clean")
    np.testing.assert_array_equal(np.load("clean/2.npy"), np.delete(flow, 5, axis=0))
    assert len(np.unique(np.load("clean/2.npy"), axis=0)) == len(holed) - 1  # Far more than `points`, each its own.


def test_predict_refuses_bad_input_before_writing_anything(street):
    good = save("a.npy", street.source), save("b.npy", street.target)
    Path("cut.bin").write_bytes(b"0" * 20)
    before = contents(".")
    assert "two or more clouds" in refusal(sceneflow, *FREE, "--input", "a.npy")
    assert "would replace the input" in refusal(sceneflow, *FREE, "--input", *good, "--output", ".")
    assert "cut.bin" in refusal(sceneflow, *FREE, "--input", "a.npy", "cut.bin")
    assert "absent.npy" in refusal(sceneflow, *FREE, "--input", *good, "absent.npy")
    for name, cloud in (("nan.npy", np.full((3, 3), np.nan)), ("utm.npy", street.source + 5e6)):
        assert f"{name} has only 0 points" in refusal(sceneflow, *FREE, "--input", "a.npy", save(name, cloud))
    assert "=0.3048" in refusal(sceneflow, *FREE, "--input", *(save(f"feet{x}", np.load(x) / 0.3048) for x in good))
    assert before.items() <= contents(".").items() and not Path("run/predictions").exists()
    assert "no weights to train" in refusal(sceneflow, "--spec", "label_free")


def test_a_pair_that_its_crop_empties_is_named_and_not_swapped(tiny_spec):
    cloud = np.random.default_rng(0).random((30, 3))
    for name, depth in (("train/near", 0), ("train/far", 50), ("val/near", 0), ("val/far", 50)):
        Path("data", name).mkdir(parents=True)
        for file in ("pc1", "pc2"):
            np.save(f"data/{name}/{file}.npy", np.add(cloud, [0, 0, depth]))
    printed = call(sceneflow, *tiny_spec(sceneflow), "--run", "run", data="data", max_depth=35, batch_size=1, steps=2)
    assert printed.count("far/pc1.npy: no point is left") == 2
    assert sorted(x > 0 for x in losses("run")) == [False, True]
    assert results("run")["items"]["val/far"] == {} and results("run")["metrics"] == results("run")["items"]["val/near"]


@pytest.mark.slow
def test_evaluate_scores_the_held_out_pairs_of_its_own_data_and_all_of_other_data(tiny_spec, streets):
    call(sceneflow, *tiny_spec(sceneflow), "--run", "run", steps=1, val_share=0.25)
    held_out = results("run")
    shutil.copytree(streets, "other")
    call(sceneflow, "evaluate", "--run", "run", data="other", val_share=0.5)
    assert results("run") == held_out and len(held_out["items"]) == 3
    printed = call(sceneflow, "evaluate", "--run", "run", method="label_free")
    assert "predict --run run --set method=label_free --input" in printed
    assert results("run")["items"].keys() == held_out["items"].keys()
    for file in Path("other").iterdir():  # Thinned copies cannot be told from other pairs of much the same street.
        np.savez(file, **{name: rows[::2] for name, rows in dict(np.load(file)).items()})
    assert "may be converted copies" in call(sceneflow, "evaluate", "--run", "run", data="other")
    assert len(results("run")["items"]) == 12 and not results("run")["held_out"]


@pytest.mark.parametrize("rigid_first", [False, True])
@pytest.mark.slow
def test_the_label_free_loss_fine_tunes_a_network_on_bare_sweeps(street, tiny_spec, rigid_first):
    Path("sweeps").mkdir(), save("sweeps/0.bin", street.source), save("sweeps/1.bin", street.target)
    np.savez("labelled.npz", pc1=street.source, pc2=street.target, flow=street.flow)
    settings = {
        "network__width": 0.125,
        "points": 1500 if rigid_first else 600,
        "rigid_first": rigid_first,
        "network__init": "normal",
        "network__gain": 0.08,
    }
    call(sceneflow, *tiny_spec(sceneflow), "--run", "first", steps=1, **settings)
    call(sceneflow, "evaluate", "--run", "first", data="labelled.npz")
    tuning = {"data": "sweeps", "init_from": "first", "steps": 30, "lr": 3e-3, "augment": "{}"}
    assert "set loss=label_free" in refusal(sceneflow, "--spec", "first/spec.json", "--run", "tuned", **tuning)
    call(sceneflow, "--spec", "first/spec.json", "--run", "tuned", loss="label_free", **tuning)
    call(sceneflow, "evaluate", "--run", "tuned", data="labelled.npz")
    assert rows("tuned")[-1]["chamfer"] < rows("tuned")[0]["chamfer"]
    assert results("tuned")["metrics"]["epe3d"] < 0.9 * results("first")["metrics"]["epe3d"]


@pytest.mark.slow
@pytest.mark.parametrize(("poses", "on_still"), [("auto", 0.005), ("null", 0.02)])
def test_label_free_meets_its_aims_on_a_real_pair(real_data, poses, on_still):
    call(sceneflow, *FREE, "--input", real_data / "sceneflow" / "av2_original", poses=poses)
    labels = feather.read_table(next((real_data / "sceneflow" / "av2_original").rglob("flow_labels.feather")))
    source = read_rows(min((real_data / "sceneflow" / "av2_original").rglob("lidar/*.feather")))
    truth = np.column_stack([labels[f"flow_t{axis}_m"] for axis in "xyz"])
    errors = np.linalg.norm(np.load(next(Path("run/predictions").glob("*.npy"))) - truth, axis=1)
    moving = np.array(labels["dynamic"])
    assert errors[~moving].mean() <= on_still and errors[moving].mean() <= 0.08
    assert results("run")["metrics"]["epe3d"] == pytest.approx(errors.mean(), rel=1e-4)
    assert results("run")["metrics"]["epe3d_zero"] == pytest.approx(0.159, abs=1e-3)
    call(sceneflow, "evaluate", *FREE[1:], data=real_data / "sceneflow" / "av2_original", poses=poses)
    counted = moving & ~np.array(labels["is_ground_0"]) & (np.abs(source[:, :2]).max(axis=1) <= 50)
    assert results("run")["metrics"]["threeway_foreground_dynamic"] == pytest.approx(errors[counted].mean(), rel=1e-3)


@pytest.mark.slow
def test_label_free_on_other_sensors(real_data):
    call(sceneflow, "evaluate", *FREE[1:], data=real_data / "sceneflow" / "more" / "hdl32.npz")
    assert results("run")["metrics"]["epe3d"] < 0.026  # Two people walk in it, whom its labels call still.
    for file in (real_data / "sceneflow" / "more").glob("kitti*"):
        call(sceneflow, "evaluate", *FREE[1:], data=file)
        assert results("run")["metrics"]["epe3d"] < 0.02


@pytest.mark.slow
def test_another_methods_flows_are_scored_on_the_same_points_in_the_files_own_units():
    random = np.random.default_rng(0)
    Path("pairs").mkdir(), Path("theirs").mkdir()
    for name in "ab":
        source, flow = random.uniform(-9000, 9000, (2, 300, 3)) * [[[1]], [[0.1]]]
        np.save(f"theirs/{name}.npy", flow + np.array([0, 30, 40]))
        source[7] = np.nan
        np.savez(f"pairs/{name}.npz", pc1=source, pc2=source + flow, flow=flow)
    command = "evaluate", "--spec=fast", "--run=run", "--input=theirs"
    settings = {"data": "pairs", "val_data": "pairs", "metres_per_unit": 0.001, "up": "z", "points": 100}
    call(sceneflow, *command, **settings)
    assert results("run")["metrics"]["epe3d"] == pytest.approx(0.05, rel=1e-4)
    for rows_given, cause in ((np.zeros((299, 3)), "has 299 rows"), (np.full((300, 3), np.nan), "no finite flow")):
        np.save("theirs/b.npy", rows_given)
        assert cause in refusal(sceneflow, *command, **settings)
    Path("theirs/b.npy").unlink()
    assert "no flow for 1 of the 2" in refusal(sceneflow, *command, **settings)
