"""Long work survives, and failure is never status 0."""

import json
import os
import resource
import stat
from functools import partial
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
import torch
import trimesh
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.processes import Job
from common import tracking
from common.memory import Chunks
from common.serialization import pack, unpack
from common.stopping import Interrupted
from recipes import deepsdf, metasdf, nerf, sceneflow, splats, starter
from recipes.commands import codes
from recipes.data.shapes.observations import observe
from recipes.io.video import write_video
from recipes.models.deepsdf import Decoder
from recipes.models.radiance.grid import GridField
from tests.helpers import arguments, attempt, call, contents, give_every_field_a_surface, refusal, results, rows, steps
from tests.promises import faults

BALL = trimesh.creation.icosphere(2)
WORK = {
    nerf: (nerf, "render_field"),
    splats: (splats, "render"),
    sceneflow: (sceneflow, "estimate"),
    deepsdf: (codes, "reconstruct"),
    metasdf: (metasdf, "reconstruct"),
}
"""What `predict` calls once for each input."""


def counted(monkeypatch, function, fails_at):
    calls, work = [], getattr(*function)

    def count(*args, **keywords):
        calls.append(None)
        if len(calls) == fails_at:
            raise Interrupted(0)
        return work(*args, **keywords)

    monkeypatch.setattr(*function, count)
    return calls


@pytest.mark.many_cases
@pytest.mark.parametrize("recipe", WORK)
def test_a_stopped_predict_keeps_its_results_and_continues(recipe, tiny_spec, monkeypatch):
    call(recipe, *tiny_spec(recipe), "--run", "run", steps=1)
    for size in (1, 2, 3):
        np.savetxt(f"{size}.xyz", size * BALL.vertices)
        np.savez(f"{size}.npz", pc1=size * BALL.vertices, pc2=size * BALL.vertices + 0.1)
    monkeypatch.setattr("recipes.commands.flows.NUM_PICTURES", 1)
    clouds = ["--input", "1.xyz", "2.xyz", "3.xyz"]
    give_every_field_a_surface(monkeypatch)
    inputs = {
        nerf: ["--set=video_frames=3", "--set=resolution=0"],
        splats: ["--set=video_frames=3", "--set=resolution=0"],
        sceneflow: ["--input", "1.npz", "2.npz", "3.npz"],
    }
    command = "predict", "--run", "run", *inputs.get(recipe, clouds), "--output"
    attempt(recipe, *command, "unbroken")
    calls = counted(monkeypatch, WORK[recipe], fails_at=3)
    attempt(recipe, *command, "out")
    assert len(contents("out")) == (4 if recipe is sceneflow else 2) or recipe in (nerf, splats)
    assert "2 of 3 were done" in attempt(recipe, *command, "out")
    assert len(calls) == 4 and contents("out") == contents("unbroken")
    attempt(recipe, *command, "out")  # A finished command is done anew, since code outside the recipe may have changed.
    assert len(calls) == 7 and not any(Path("run/.written/unfinished").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("change", ["input", "output", "key", "weights"])
def test_what_was_done_is_not_taken_over_after_a_change(change, tiny, monkeypatch):
    call(deepsdf, *tiny, "--run", "run", steps=1)
    give_every_field_a_surface(monkeypatch)
    for size in (1, 2):
        np.savetxt(f"{size}.xyz", size * BALL.vertices)
    calls, command = (
        counted(monkeypatch, WORK[deepsdf], fails_at=2),
        ("predict", "--run", "run", "--input", "1.xyz", "2.xyz"),
    )
    attempt(deepsdf, *command, steps=9)
    {
        "input": partial(np.savetxt, "1.xyz", 5 * BALL.vertices),
        "output": Path("run/predictions/1.ply").unlink,
        "weights": partial(call, deepsdf, "--run", "run", steps=2),
    }.get(change, list)()
    attempt(deepsdf, *command, steps=9, resolution=9 if change == "key" else 16)
    assert len(calls) == 4


def test_a_stopped_film_takes_over_no_frame_of_a_camera_that_was_turned_since(tiny_spec, monkeypatch):
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=1)
    calls, command = counted(monkeypatch, WORK[nerf], fails_at=2), ("predict", "--run", "run", "--input", "path.json")
    for axes in ([1, 1, 1, 1], [-1, -1, 1, 1]):
        frames = [{"file_path": name, "transform_matrix": np.diag(axes).tolist()} for name in "ab"]
        Path("path.json").write_text(json.dumps({"camera_angle_x": 1, "w": 8, "h": 8, "frames": frames}))
        call(nerf, *command, "--output", "tour.mp4")
    assert len(calls) == 4


@pytest.mark.slow
def test_a_stopped_evaluation_continues_to_the_same_scores(tiny, monkeypatch):
    call(deepsdf, *tiny, "--run", "run", steps=1, test_share=0.17)
    expected, calls = results("run"), counted(monkeypatch, (deepsdf, "fit"), fails_at=2)
    for _ in range(2):
        call(deepsdf, "evaluate", "--run", "run")
    assert len(calls) == 3 and results("run") == expected


def test_a_video_that_does_not_fit_is_an_error_that_names_it():
    frames = np.random.default_rng(0).integers(256, size=(30, 64, 64, 3), dtype=np.uint8)
    write_video(Path("whole.mp4"), frames, 64, 64)
    assert imageio_ffmpeg.count_frames_and_secs("whole.mp4")[0] == 30
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"cut\.mp4"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
            write_video(Path("cut.mp4"), frames, 64, 64)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not Path("cut.mp4").exists()


@pytest.mark.slow
def test_an_export_that_does_not_fit_gives_one_message(tiny):
    call(deepsdf, *tiny, "--run", "run", steps=1)
    command = arguments(["export", "--run", "run", "--output", "out"], {})
    with Job(deepsdf.__file__, command, before=partial(faults.cap_files_at_once, 4000)) as job:
        assert job.wait() == [2] and "File too large" in job.printed and "Traceback" not in job.printed
    assert not Path("out/specs.json").exists()


@pytest.mark.parametrize("ending", [float("inf"), 1e9])
def test_the_checkpoint_named_after_divergence_is_from_before_the_loss_blew_up(ending, monkeypatch):
    loss, factors = starter.F.l1_loss, iter([1] * 7 + [1e2, 1e4, 1e6, 1e8, 1e8, 1e8, ending])
    monkeypatch.setattr(starter.F, "l1_loss", lambda *args: loss(*args) * next(factors, 1))
    settings = {"steps": 14, "checkpoint_every": 2, "keep_checkpoints": 2, "eval_every": "null"}
    message = refusal(starter, "--spec", "demo", "--run", "run", **settings)
    assert "step-6 is the last good checkpoint" in message and "--resume 6" in message
    call(starter, "--run", "run", "--resume", 6, lr=1e-4)
    assert max(row["loss"] for row in rows("run")) < 1


@pytest.mark.parametrize(
    "setting",
    [f"seed={2**64}", "lr=1e39", "lr=1e999", f"steps={10**30}", "lr={kind: exponential, unit: step, factor: 1e18}"],
)
def test_a_huge_number_gets_a_message(setting, tiny_spec):
    message = refusal(sceneflow, *tiny_spec(sceneflow), "--set", setting)
    assert setting.split("=")[0] in message or "earning rate" in message


@pytest.mark.slow
def test_a_long_log_is_resumed_and_drawn_without_parsing_each_row(monkeypatch):
    call(starter, "--spec", "demo", "--run", "run", steps=2, eval_every="null")
    Path("run/checkpoints/step-2").rename(last := Path("run/checkpoints/step-100000"))
    state = json.loads((last / "state.json").read_text())
    state["step"] = state["clock"]["step"] = 100_000
    (last / "state.json").write_text(json.dumps(state))
    lines = (json.dumps({"step": k, "epoch": 1, "loss": 1 / k, "seconds": k / 7}) for k in range(1, 100_050))
    Path("run/metrics.jsonl").write_text("\n".join(lines))
    parse, parsed = tracking.parse_row, []
    monkeypatch.setattr(tracking, "parse_row", lambda line: parsed.append(None) or parse(line))
    call(starter, "--run", "run", steps=100_001)
    assert len(parsed) < 50_000 and [row["step"] for row in rows("run")] == list(range(1, 100_002))


def test_a_checkpoints_folder_is_synced_after_it_is_renamed(monkeypatch):
    fsync, seen = os.fsync, []

    def note(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            seen.append((os.fstat(descriptor).st_ino, steps("run")))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", note)
    call(starter, "--spec", "demo", "--run", "run", steps=1)
    assert (Path("run/checkpoints").stat().st_ino, [1]) in seen


def limit(monkeypatch, kind, size_of, most):
    forward = kind.forward

    def hungry(module, *args):
        if size_of(*args) > most:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return forward(module, *args)

    monkeypatch.setattr(kind, "forward", hungry)


@pytest.mark.slow
def test_fitting_and_meshing_shrink_their_chunks_when_memory_runs_out(tiny, monkeypatch):
    call(deepsdf, *tiny, "--run", "run", steps=60, decoder_lr=2e-3)
    spec, model = deepsdf.load_run("run")
    np.savetxt("cloud.xyz", BALL.vertices)

    def work():
        code, pose, losses = deepsdf.fit(spec, model, observe(Path("cloud.xyz"), False, None, False), 5)
        return code, pose, losses, np.array(deepsdf.mesh_of(spec, model, model.latents[0], 16).vertices)

    expected = work()
    limit(monkeypatch, Decoder, lambda codes, points, *_: points.shape[1], 20)
    assert len(expected[-1])
    torch.testing.assert_close(work(), expected, rtol=1e-4, atol=1e-5)


def test_so_does_adapting_to_a_cloud(tiny_spec, monkeypatch):
    call(metasdf, *tiny_spec(metasdf), "--run", "run", steps=2, pretrain=1)
    spec, model = metasdf.load_run("run")
    inputs, true_sdf = torch.rand(1, 50, model.encoder.num_features), torch.zeros(1, 50)
    expected = metasdf.adapt(spec, model, inputs, true_sdf, 2)
    limit(monkeypatch, type(model.decoder), lambda inputs, *_: inputs.shape[1], 13)
    with torch.no_grad():
        torch.testing.assert_close(metasdf.adapt(spec, model, inputs, true_sdf, 2), expected)


@pytest.mark.slow
def test_so_does_rendering(tiny_spec, monkeypatch):
    call(nerf, *tiny_spec(nerf), "--run", "run", steps=2)
    expected = results("run")["metrics"]
    limit(monkeypatch, GridField, lambda rays, *_: len(rays), 50)
    call(nerf, "evaluate", "--run", "run")
    assert results("run")["metrics"] == pytest.approx(expected, rel=1e-5)


@given(st.integers(0, 40), st.integers(1, 50), st.integers(1, 50))
def test_chunks_cover_each_item_once_whatever_fits(count, size, room):
    def items(part):
        if part.stop - part.start > room:
            raise MemoryError
        return list(range(count))[part]

    assert [item for part in Chunks(size).map(items, count) for item in part] == list(range(count))


PLAIN = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()


@given(st.recursive(PLAIN, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(PLAIN, x), max_leaves=10))
def test_state_comes_back_through_json_as_it_was(value):
    tensors = {}
    found = unpack(json.loads(json.dumps(pack([value, torch.ones(2)], tensors))), tensors)
    assert found[0] == value and found[1].tolist() == [1, 1]
