"""What earlier releases of this project stored, as what it means today. Nothing else knows of them.

Settings are upgraded as a run is opened, by `RunSpec.upgraded`. Release 0.1 kept no record of its split, so one is made
when the data is opened.
"""

import json
import zlib
from contextlib import suppress
from typing import Any

from common import draws
from common.checkpoints import Checkpoint
from common.files import natural_order, write_bytes
from common.ownership import RECORDS
from recipes.data.photos.views import Capture
from recipes.data.sweeps.collection import Entry
from recipes.io.paths import any_case

Stored = dict[str, Any]
Names = tuple[list[str], list[str]]
"""Those of the items that were trained on, and of those that were held out."""

FIELD_KEYS = (
    *("model", "grid", "nerf", "spheres", "rays_from", "precrop_steps", "precrop_share", "loss"),
    *("distortion_weight", "fade_in_steps", "roughness_weight"),
)


def deepsdf_settings(stored: Stored) -> Stored:
    fit = stored.get("fit", {})
    return _with_scan_method(stored, (fit.get("start"), fit.get("lr"), fit.get("squared")) == ("zero", 5e-3, False))


def metasdf_settings(stored: Stored) -> Stored:
    return _with_scan_method(stored, bool(stored.get("true_frame")))


def _with_scan_method(stored: Stored, as_original: bool) -> Stored:
    """Releases before 0.3 told the method from other keys, which are `as_original` if it was the original's."""
    scan = stored.get("scan") or {}
    if scan.get("method", "auto") != "auto":
        return stored
    as_original = bool(stored.get("normalized")) or (as_original and not stored.get("align"))
    return stored | {"scan": scan | {"method": "original" if as_original else "robust"}}


def scene_settings(stored: Stored) -> Stored:
    earlier = {"whole_factor": True, "camera_axes": "opengl", "masks_hide": "nothing", "measured_depths": False}
    return without_other_models(earlier | stored)


def without_other_models(stored: Stored) -> Stored:
    """One recipe had both splats and the radiance fields, and its specs have the keys of all."""
    if "model" not in stored:
        return stored
    if stored["model"] != "splats":
        return {key: x for key, x in stored.items() if key != "splats"}
    defaults = {key: x for key, x in (("fit_exposure", True), ("depth_weight", 0.3)) if stored.get(key) is None}
    return {key: x for key, x in stored.items() if key not in FIELD_KEYS} | defaults


def view_names(checkpoint: Checkpoint, capture: Capture) -> Names:
    """The checkpoint has a few training views, and the run's results have those that were scored."""
    landmarks = checkpoint.state["scene"]["landmarks"]
    if not capture.split_is_drawn:
        return [*(view.name for view in capture.train), *landmarks], []
    scored = []
    with suppress(OSError, ValueError, LookupError, TypeError):
        run = checkpoint.path.parents[1]
        if (kept := run / RECORDS / "first-results.json").parent.is_dir() and not kept.exists():
            with suppress(OSError):  # This command may well replace the results.
                write_bytes(kept, (run / "results.json").read_bytes())
        scored = sorted(json.loads((kept if kept.exists() else run / "results.json").read_bytes())["items"])
    if not scored or landmarks.keys() & scored:
        same_split = landmarks.keys() == {view.name for view in capture.train[:: -(-len(capture.train) // 8)]}
        scored = [view.name for view in capture.test if same_split]
    return sorted(view.name for view in capture.train + capture.test if view.name not in scored), scored


def shape_names(state: Stored, part: str) -> Names | None:
    """For the `part` that is held out: test, or val."""
    if part not in (names := state.get("shapes") or {}):
        return None
    return names["train"] + (names.get("val", []) if part == "test" else []), names[part]


def pair_names(state: Stored, data: str | None, entries: list[Entry]) -> Names | None:
    """The checkpoint names only the held-out pairs. None if those are of other data."""
    note = state.get("pairs")
    if not (note and (state["spec"]["data"] == data or note["fingerprint"] == listing_fingerprint(entries))):
        return None
    held_out = set(note["held_out"])
    listed = sorted(entries, key=lambda x: (x.files[0].parent, natural_order(x.files[0])))
    return [x.name for x in listed if x.name not in held_out], note["held_out"]


def listing_fingerprint(entries: list[Entry]) -> int:
    sample = min(entries, key=lambda entry: entry.name).files[0]
    content = (any_case(sample, "pc1.npy") if sample.is_dir() else sample).read_bytes()
    return draws.key(zlib.crc32(content), *sorted(entry.name for entry in entries))
