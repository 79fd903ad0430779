"""`make gpu-check`, with the CPU standing in for an accelerator."""

import math

import pytest
import torch

from benchmarks import gpu_check


def results(capsys):
    """The last cell of each model's row."""
    table = [[cell.strip() for cell in line.split("|")] for line in capsys.readouterr().out.splitlines() if "|" in line]
    return {row[1]: row[-2] for row in table[2:]}


def with_changes(monkeypatch, changes):
    """The device's commands get one more setting, by model and run. With no run named, all of the model's do."""
    run = gpu_check.Worker.run

    def changed(worker, model, name, *arguments):
        setting = worker.folder.name == "device" and (changes.get((model, name)) or changes.get(model))
        return run(worker, model, name, *arguments, *[f"--set={setting}"] * bool(setting))

    monkeypatch.setattr(gpu_check.Worker, "run", changed)


@pytest.mark.slow
def test_every_model_passes_though_its_sums_are_rounded_differently(monkeypatch, capsys):
    with_changes(monkeypatch, dict.fromkeys(gpu_check.MODELS, "gradient_accumulation_steps=3"))
    status = gpu_check.main(["--device", "cpu"])
    assert results(capsys) == dict.fromkeys(gpu_check.MODELS, "ok") and status == 0


@pytest.mark.slow
def test_each_kind_of_difference_is_named_and_fails_the_check(monkeypatch, capsys):
    changes = {
        "deepsdf": "max_grad_norm=1e-4",
        ("deepsdf-siren", "scored"): "clamp_distance=0.01",
        ("metasdf-plain", "resumed"): "reset_optimizer=true",
        "nerf-spheres": "seed=1",
    }
    with_changes(monkeypatch, changes)
    assert gpu_check.main(["--device", "cpu", "deepsdf", "deepsdf-siren", "metasdf-plain", "nerf-spheres"]) == 1
    found = results(capsys)
    assert "Gradients" in found["deepsdf"] and "Loss" in found["nerf-spheres"] and "Resume" in found["metasdf-plain"]
    assert found["deepsdf-siren"] == "MISMATCH: Score"


@pytest.mark.slow
def test_a_command_that_fails_is_shown_and_fails_the_check(monkeypatch, capsys):
    with_changes(monkeypatch, {"nerf-spheres": "sead=1"})
    assert gpu_check.main(["--device", "cpu", "nerf-spheres"]) == 1
    printed = capsys.readouterr()
    assert "FAILED" in printed.out and "sead" in printed.err


@pytest.mark.parametrize("found", [{"a": [1.0], "b": [math.nan]}, {"a": [1.0]}, {"a": [1.0], "b": [0.1, 0.1]}])
def test_a_gradient_that_is_missing_or_not_a_number_never_passes(found):
    expected = {"a": torch.tensor([1.0]), "b": torch.tensor([0.1])}
    gap = gpu_check.difference({name: torch.tensor(x) for name, x in found.items()}, expected)
    assert gpu_check.Comparison(dict.fromkeys(gpu_check.LIMITS, 0) | {"Gradients": gap}, 1, 1).mismatches


def test_without_an_accelerator_it_says_so(monkeypatch, capsys):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    with pytest.raises(SystemExit) as stop:
        gpu_check.main([])
    assert stop.value.code == 2 and "finds no GPU" in capsys.readouterr().err
