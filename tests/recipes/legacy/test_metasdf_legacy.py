"""The originals' checkpoints, flags and data give the originals' numbers."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh

from common.spec import make_spec
from recipes import metasdf
from recipes.data.shapes.ifnet import cloud_file, read_parts, shapes_of
from recipes.data.shapes.tasks import Tasks
from recipes.evaluation.distances import Gaps
from recipes.io.records import Surface
from recipes.legacy.metasdf import names, read_checkpoint, read_spec
from recipes.models.ifnet import voxelize
from recipes.models.metasdf import MetaSDF
from tests.helpers import (
    REFERENCE,
    RunsCode,
    assert_identical,
    attempt,
    call,
    contents,
    refusal,
    results,
    rows,
    weights,
)

GOLDEN = REFERENCE / "metasdf"
RATES = ["static", "global", "per_step", "simple_per_parameter", "per_parameter"]
STAGE_1 = "if-net/experiments/iPC50_dist-0.5_0.5_sigmas-0.1_0.01_v16_mShapeNetPoints_sdf_sep_"
FLAGS = "-res", 16, "-pc_samples", 50, "-batch_size", 2, "-inner_steps", 2, "-n_workers", 0
QUICK = {"queries": 32, "resolution": 12}


def arrays(name, prefix=""):
    found = np.load(GOLDEN / f"{name}.npz")
    return {key.removeprefix(prefix): torch.from_numpy(x) for key, x in found.items() if key.startswith(prefix)}


def seeded_weights(name):
    recipe = json.loads((GOLDEN / f"{name}.json").read_text())
    random = np.random.RandomState(recipe["seed"])
    drawn = {key: x["mean"] + x["std"] * random.standard_normal(x["shape"]) for key, x in recipe["tensors"].items()}
    return {
        key: torch.tensor(x, dtype=torch.long if "num_batches" in key else torch.float32) for key, x in drawn.items()
    }


def save(path, state, epoch=3):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"epoch": epoch, "model_state_dict": state}, path)
    return Path(path)


def opened(path, *overrides):
    spec = make_spec(metasdf.Spec, read_spec(path), list(overrides), path)
    model = metasdf.MetaLearner(spec)
    read_checkpoint(path, spec.inner).load_weights(model)
    return spec, model.eval()


def adapted_sdf(spec, model, points, queries, num_steps):
    volumes = model.encode(points)
    adapted = metasdf.adapt(spec, model, model.inputs(volumes, points), 0 * points[..., 0], num_steps)
    return model.sdf(model.decoder(model.inputs(volumes, queries), adapted))


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    return save(tmp_path_factory.mktemp("full") / "checkpoint_epoch_3.tar", seeded_weights("full_32"))


@pytest.fixture
def ifnet_data():
    """Balls of seven sizes in FS-SDF's layout."""
    root, random = Path("if-net/shapenet"), np.random.default_rng(0)
    for index in range(7):
        radius, folder = 0.2 + 0.04 * index, root / "data" / "balls" / str(index)
        folder.mkdir(parents=True)
        (ball := trimesh.creation.icosphere(2, radius)).export(folder / "isosurf_scaled.off")
        for noise in (0.0, 0.01):
            cloud = ball.sample(50) + noise
            np.savez(folder / cloud_file(16, 50, noise), point_cloud=cloud)
        for sigma in (0.1, 0.01):
            points = ball.sample(300) + random.normal(0, sigma, (300, 3))
            sdf = np.linalg.norm(points, axis=1) - radius
            np.savez(folder / f"boundary_{sigma}_samples_sdf.npz", points=points, occupancies=sdf)
    parts = {"train": [f"/balls/{index}" for index in range(4)], "val": ["/balls/4", "/balls/5"], "test": ["/balls/6"]}
    np.savez(root / "split.npz", **parts)
    np.savez(root / "cat_splits.npz", small=parts | {"train": np.array(["/balls/0"])}, evil={"train": RunsCode()})
    return root


def test_voxels_and_features_are_the_originals(full):
    expected, (spec, model) = arrays("full_32"), opened(full)
    assert torch.equal(voxelize(expected["points"], 32), expected["voxels"].float())
    features = model.inputs(model.encode(expected["points"]), expected["query_points"][:, :6])
    order = names.feature_order(spec.encoder.volume_channels)
    torch.testing.assert_close(features, expected["features"][..., order], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("key", "divisor", "num_steps"), [("unadapted", 8, 0), *((f"divisor_{d}", d, 5) for d in (1, 2, 8))]
)
def test_fs_sdf_gives_the_originals_distances_whatever_else_is_in_the_batch(full, key, divisor, num_steps):
    expected, (spec, model) = arrays("full_32"), opened(full, f"inner.divisor={divisor}")
    for batch in ([0, 1], [1]):
        with torch.no_grad():
            sdf = adapted_sdf(spec, model, expected["points"][batch], expected["query_points"][batch], num_steps)
        torch.testing.assert_close(sdf, expected[f"sdf_{key}"][batch].float(), rtol=0, atol=1e-4)


def test_fs_sdf_gives_the_originals_training_loss_and_gradients(full):
    expected = arrays("full_32")
    _, model = opened(full, "inner.divisor=2")
    context = torch.nn.functional.pad(expected["points"], (0, 1))
    queries = torch.cat([expected["query_points"], expected["query_sdf"][..., None]], dim=2)
    loss = model.double().train()(context.double(), queries.double(), 5)[0].mean()
    loss.backward()
    assert loss.item() == pytest.approx(expected["train_loss"].item(), rel=1e-4)
    theirs = {ours: f"encoder.{name}" for ours, name in names.encoder_names("five_level").items()}
    theirs |= {ours: f"decoder.{name}" for ours, name in names.meta_names(4, False, "per_parameter", 5).items()}
    norms = {theirs[name]: x.grad.norm().item() for name, x in model.named_parameters()}
    assert norms == pytest.approx({key: x.item() for key, x in arrays("full_32", "train_grad_norm/").items()}, rel=1e-3)


def test_if_nets_three_level_model_opens_with_its_sign_turned():
    expected, (_, model) = arrays("three_level_32"), opened(save("if.tar", seeded_weights("three_level_32")))
    outputs = model.decoder(model.inputs(model.encode(expected["points"]), expected["query_points"]))
    torch.testing.assert_close(-outputs[..., 0], expected["raw"], rtol=0, atol=1e-5)
    assert not model.meta_trained


def check_meta_gradients(spec, model, theirs, case, order):
    """Load a golden case into a model, and compare outputs, outer loss and every gradient that the case has."""
    model.double().load_state_dict({k: case[f"state/{theirs[k]}"] for k, _ in model.named_parameters()}, strict=False)
    inputs = {key: case[key].clone().requires_grad_() for key in ("context_x", "query_x")}
    features = {key: x if model.encoder else model.inputs([], x) for key, x in inputs.items()}
    outputs = model.decoder(
        features["query_x"], metasdf.adapt(spec, model, features["context_x"], case["context_y"], spec.inner.steps)
    )
    losses = metasdf.shape_losses(model, outputs, case["query_y"], model.outer_sigma, outer=True)
    loss = losses.mean() * (outputs.shape[1] if model.encoder else 1)
    loss.backward()
    torch.testing.assert_close((outputs.view_as(case["raw"]), loss), (case["raw"], case["loss"]), rtol=1e-9, atol=1e-9)
    gradients = {theirs[name]: x.grad for name, x in model.named_parameters()} | {k: x.grad for k, x in inputs.items()}
    expected = {key.split("/")[1]: x for key, x in case.items() if key.startswith(f"grad_{order}/")}
    assert len(expected) >= 8
    for key, x in expected.items():  # One case is stored in single precision.
        torch.testing.assert_close(
            gradients[key], x.double(), rtol=1e-8 if x.dtype == torch.float64 else 1e-7, atol=1e-9
        )


@pytest.mark.parametrize("order", ["first", "second"])
@pytest.mark.parametrize("rates", RATES)
def test_inner_loop_and_meta_gradients_are_fs_sdfs(rates, order):
    case = arrays("inner_loop") | arrays("inner_loop", f"{rates}/")
    inner = {"steps": 3, "rates": rates, "first_order": order == "first", "divisor": 3}
    spec = metasdf.Spec(points=20, inner=inner, decoder={"dims": [12] * 3}, encoder={"width": 0.01})
    model = MetaSDF(spec.encoder, spec.decoder, spec.inner)
    model.encoder.levels = torch.nn.ModuleList()  # The golden case gives features directly, 14 of them.
    model.decoder = type(model.decoder)(spec.decoder, 14, False)
    for name in [name for name in model.rates if name.startswith("tensor0_")]:
        model.rates[name] = torch.zeros(12, 14)
    check_meta_gradients(spec, model, names.meta_names(4, False, rates, 3), case, order)

    spec.inner.divisor = 1
    alone = metasdf.adapt(spec, model, case["context_x"][:1], case["context_y"][:1], 3)
    torch.testing.assert_close(model.decoder(case["query_x"][:1], alone)[..., 0], case["raw_first_shape_alone"])


@pytest.mark.parametrize("order", ["first", "second"])
@pytest.mark.parametrize(("name", "rates", "num_steps"), [("pe_dense", RATES[3], 3), ("relu_levelset", RATES[4], 5)])
def test_inner_loop_and_meta_gradients_are_metasdfs(name, rates, num_steps, order):
    decoder = {"dims": [16] * 3, "kind": name.split("_")[0], "loss": "composite"}
    inner = {"steps": num_steps, "rates": rates, "first_order": order == "first"}
    spec = metasdf.Spec(encoder={"kind": "none"}, decoder=decoder, inner=inner)
    theirs = names.meta_names(4, name == "pe_dense", rates, num_steps)
    check_meta_gradients(
        spec, MetaSDF(spec.encoder, spec.decoder, spec.inner), theirs, arrays("plain", f"{name}/"), order
    )


def test_metasdfs_pickled_model_opens_without_its_code():
    case, (spec, model) = arrays("plain", "pe_dense/"), opened(GOLDEN / "plain_checkpoint.pth")
    context, queries = (model.inputs([], case[f"{key}_x"].float()) for key in ("context", "query"))
    outputs = model.decoder(queries, metasdf.adapt(spec, model, context, case["context_y"].float(), spec.inner.steps))
    torch.testing.assert_close(outputs, case["raw"].float(), rtol=0, atol=1e-5)


def test_metasdfs_checkpoint_trains_on_and_comes_back_from_export(prepared):
    settings = {"data": prepared, "points": 16, "batch_size": 2, "test_share": 0, "val_share": 0, **QUICK}
    call(metasdf, "--resume", GOLDEN / "plain_checkpoint.pth", "--run", "run", steps=2000, max_minutes=1e-9, **settings)
    call(metasdf, "export", "--run", "run", "--output", "out.pth")
    assert_identical(opened(Path("out.pth"), "inner.steps=3")[1].state_dict(), weights("run"))


def test_scores_are_the_originals():
    x = np.load(GOLDEN / "metrics.npz")
    gaps = Gaps.between(
        *(
            Surface(x[f"{key}_points"], x[f"{key}_normals"] / np.linalg.norm(x[f"{key}_normals"], axis=1)[:, None])
            for key in ("pred", "true")
        )
    )
    assert gaps.chamfer(1) == pytest.approx(x["accuracy"] + x["completeness"])
    assert (gaps.chamfer(2) / 2, gaps.normal_consistency) == pytest.approx(
        (float(x["chamfer_l2"]), float(x["normal_consistency"]))
    )


def test_export_gives_back_the_originals_tensors(full):
    assert "Give encoder.voxels and points" in refusal(metasdf, "export", "--resume", full, "--output", "out")
    call(metasdf, "export", "--resume", full, "--output", "out", encoder__voxels=32, points=300)
    ours, theirs = (torch.load(path)["model_state_dict"] for path in ("out/checkpoints/checkpoint_epoch_3.tar", full))
    assert_identical(ours, theirs | {"decoder.sigma": torch.ones(2), "decoder.sigma_outer": torch.ones(2)})


@pytest.mark.many_cases
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("rates", RATES)
def test_an_exported_run_continues_as_if_it_had_not_left(ifnet_data, rates, frozen):
    small = {"encoder__width": 0.125, "decoder__dims": "8,8", "inner__rates": rates, "eval_every": "null", **QUICK}
    np.savez(ifnet_data / "split.npz", train=["balls/0", "balls/1"], val=[], test=[])
    settings = small | {"pretrain": 1, "freeze_encoder": frozen}
    call(metasdf, *FLAGS, "-epochs", 4, "--run", "whole", **settings)
    call(metasdf, *FLAGS, "-epochs", 2, "--run", "half", **settings)
    call(metasdf, "export", "--run", "half", "--output", "out")
    call(metasdf, "--spec", "whole/spec.json", "--resume", "out", "--run", "back")
    torch.testing.assert_close(weights("back"), weights("whole"), rtol=0, atol=1e-7)


@pytest.mark.slow
def test_fs_sdfs_training_command_takes_a_first_stage_and_freezes_it(ifnet_data):
    first = {f"encoder.{key[8:]}": x for key, x in seeded_weights("full_32").items() if key.startswith("encoder.")}
    for name, shape in (("fc_0", (256, 2583)), ("fc_1", (256, 256)), ("fc_2", (256, 256)), ("fc_out", (1, 256))):
        first |= {f"decoder.{name}.weight": torch.randn(*shape, 1) / 50, f"decoder.{name}.bias": torch.zeros(shape[0])}
    save(f"{STAGE_1}/checkpoints/checkpoint_epoch_7.tar", first)
    before = contents("if-net")
    assert "It has: 7" in refusal(metasdf, *FLAGS, "-p_enc")
    call(metasdf, *FLAGS, "-epochs", 1, "-add_epochs", 1, "-p_dec", "-freeze", "-checkpoint", 7, "-lr", 1e-7, **QUICK)
    run = Path("runs/metasdf", Path(STAGE_1).name + "_batched_maml_1")
    assert [(row["step"], "val/loss" in row) for row in rows(run)] == [(1, 0), (2, 0), (2, 1), (3, 0), (4, 0), (4, 1)]
    for ours, theirs in names.encoder_names("five_level").items():
        assert_identical(weights(run)[ours], first[f"encoder.{theirs}"])
    torch.testing.assert_close(
        weights(run)["decoder.layers.1.weight"], first["decoder.fc_1.weight"][..., 0], rtol=0, atol=1e-6
    )
    assert list(results(run)["items"]) == ["balls/6"]
    call(metasdf, "evaluate", *FLAGS, "-epochs", 1, "-checkpoint", 1)
    assert results(run)["step"] == 2
    assert contents("if-net") == before


def test_fs_sdfs_demo_command_predicts_its_list(full):
    Path("exp/checkpoints").mkdir(parents=True)
    Path("exp/checkpoints", full.name).symlink_to(full)
    for name in "ab":
        Path("data", name).mkdir(parents=True)
        np.savez(f"data/{name}/pointcloud.npz", points=trimesh.creation.icosphere(2, 0.4).vertices)
    Path("data/demo.lst").write_text("a.ply\r\nb.ply\r\n\r\n")
    flags = "-exp", "exp", "-checkpoint", 3, "-data_path", "data/", "-split_file", "demo.lst", "-save_path", "out"
    attempt(metasdf, "predict", *flags, "-res", 32, "-pc_samples", 300, "-inner_steps", 2, resolution=12)
    assert sorted(path.name for path in Path("out").glob("*.ply")) == ["a-pointcloud.ply", "b-pointcloud.ply"]


@pytest.mark.parametrize("noise", [0.0, 0.01])
def test_fs_sdfs_data_is_used_as_it_is(ifnet_data, noise):
    spec = metasdf.Spec(points=50, queries=100, true_frame=True, noise=noise)
    shapes = shapes_of(ifnet_data, read_parts(ifnet_data, "small")[0], cloud_file(16, 50, noise))
    context, queries = Tasks(spec, shapes, torch.device("cpu")).draw(torch.tensor([0]), torch.tensor([0]))
    stored = np.load(shapes[0].file(cloud_file(16, 50, noise)))["point_cloud"]
    np.testing.assert_allclose(np.sort(context[0, :, :3], axis=0), np.sort(stored, axis=0), atol=1e-7)
    torch.testing.assert_close(queries[..., 3], queries[..., :3].norm(dim=2) - 0.2)
    assert queries[0, 0::2, 3].std() > 4 * queries[0, 1::2, 3].std()


def test_files_that_would_run_code_are_refused(ifnet_data):
    torch.save({"epoch": 1, "model": RunsCode()}, "evil.pth")
    assert "could run code" in refusal(metasdf, "predict", "--resume", "evil.pth")
    assert "could run code" in refusal(metasdf, *FLAGS, "-c", "evil")
    assert "only small, evil" in refusal(metasdf, *FLAGS, "-c", "chairs")
    assert not Path("ran").exists()


def test_a_checkpoint_that_does_not_fit_is_refused_by_key(full):
    assert "encoder.width=1" in refusal(metasdf, "predict", "--spec", "fast", "--resume", full)
    state = seeded_weights("full_32")
    del state["decoder.lr.3.2"]
    assert "missing or unknown: lr." in refusal(
        metasdf, "predict", "--resume", save("cut.tar", state), "-res", 32, "-pc_samples", 300
    )
