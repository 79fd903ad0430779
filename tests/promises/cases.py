"""A recipe with a tiny spec, and the ways to run it."""

import time
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

from benchmarks.processes import Job
from tests.helpers import arguments, call, refusal

MODELS = {
    "deepsdf-siren": {
        "decoder__family": "siren",
        "decoder__nonlinearity": "sine",
        "decoder__norm_layers": "[]",
        "decoder_lr": 3e-4,
        "resolution": 8,  # A finer mesh of so rough a field has specks, whose few samples rounding can move.
    },
    "metasdf-plain": {
        "encoder": "{kind: none}",
        "decoder__kind": "pe",
        "decoder__loss": "composite",
        "max_grad_value": 0.5,
    },
    "nerf-classic": {"model": "nerf", "loss": "[Color_L2, CoarseColor_L2, Density_Reg]", "rays_from": "one_view"},
    "nerf-spheres": {"model": "spheres", "near": 5, "far": 9},
    "sceneflow-full": {"network__size": "full", "loss": "label_free", "rigid_first": True, "batch_size": 3},
    "sceneflow-pillars": {"network": "{kind: pillars, pillars: {width: 8, radius: 4}}", "rigid_first": True},
}
"""The other models, as changes to a recipe's tiny spec."""
SCORED = {
    "deepsdf": {"test_share": 0.17, "eval_every": 15, "eval_test_shapes": 1, "val_share": 0.1},
    "metasdf": {"val_share": 0.17, "eval_every": 15},
    "nerf": {"eval_every": 15},
    "splats": {"eval_every": 15},
    "sceneflow": {"val_share": 0.17, "eval_every": 15},
}
"""Changes that hold two items out, and score during training."""
GENERATED = {
    "deepsdf": {"generated_shapes": 3, "prepared_samples": 2000},
    "metasdf": {"generated_shapes": 3, "prepared_samples": 2000},
    "nerf": {"generated_views": 3, "max_image_side": 16},
    "splats": {"generated_views": 3, "max_image_side": 16},
    "sceneflow": {"generated_pairs": 4},
}
"""Changes that make a run prepare data of its own."""
NOT_FOR_SPLATS = {
    "test_a_run_goes_from_one_process_to_two_and_back": "it changes `steps`, by which their stages are planned",
    "test_a_run_with_its_prepared_data_can_be_moved": "it changes `steps`, by which their stages are planned",
    "test_one_process_out_of_memory_only_cuts_its_share_finer": "a micro-batch is one view already",
    "test_compiling_changes_neither_losses_nor_the_names_of_the_weights": "nothing of them is compiled",
    "test_other_shapes_are_refused_by_key_and_init_from_takes_what_fits": "they have no layers",
    "test_best_is_the_checkpoint_with_the_lowest_error_and_outlives_pruning": "resuming replaces its forged error",
    "test_a_stored_run_opens_whole_and_goes_on_as_it_did_then": "release 0.1 had none; see test_stored.py",
}
"""Tests whose premise does not hold for that recipe, with the reason."""


@dataclass
class Case:
    name: str
    recipe: SimpleNamespace
    spec: Path
    changes: dict
    scored: dict

    def arguments(self, *args, run="run", **settings):
        return arguments([*args, "--spec", self.spec, *["--run", run] * bool(run)], self.changes | settings)

    def call(self, *args, **settings):
        """In this process. Returns all that it printed."""
        return call(self.recipe, *self.arguments(*args, **settings))

    def refusal(self, *args, **settings):
        return refusal(self.recipe, *self.arguments(*args, **settings))

    def start(self, *args, processes=1, before=None, **settings):
        return Job(self.recipe.__file__, self.arguments(*args, **settings), processes, before)

    def finish(self, *args, **settings):
        """In processes of its own, which must succeed. Returns all that they printed."""
        with self.start(*args, **settings) as job:
            assert not any(job.wait()), job.printed
            return job.printed


def wait_for_step(step, run="run"):
    log, deadline = Path(run, "metrics.jsonl"), time.monotonic() + 120
    while not (log.exists() and log.read_text().count('"loss"') >= step):
        assert time.monotonic() < deadline
        time.sleep(0.005)
