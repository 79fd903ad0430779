"""Both originals' options, with their defaults, and what each comes to under our keys."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, PositiveFloat, PositiveInt

Listed = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Layers = Annotated[list[int], Listed]
MLP_KEYS = {
    "depth": "depth",
    "width": "width",
    "skips": "skips",
    "act": "activation",
    "xfreqs": "frequencies",
    "n_samples": "samples",
    "perturb_sampling": "jitter",
    "raw_noise_std": "density_noise",
}
FOVNERF_KEYS = {
    "FovNeRF": MLP_KEYS | {"n_fields": "shells", "with_radius": "with_radius"},
    "NeRF": MLP_KEYS
    | {"n_importance": "fine_samples", "dfreqs": "direction_frequencies", "sample_mode": "sampling"}
    | {name: name for name in ("fine_depth", "fine_width", "fine_skips")},
}
"""For each of FoV-NeRF's models, our key for each of its arguments."""
NERF_PYTORCH_KEYS = {
    "netdepth": "depth",
    "netwidth": "width",
    "netdepth_fine": "fine_depth",
    "netwidth_fine": "fine_width",
    "multires": "frequencies",
    "multires_views": "direction_frequencies",
    "use_viewdirs": "view_directions",
    "N_samples": "samples",
    "N_importance": "fine_samples",
    "raw_noise_std": "density_noise",
}


class Options(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    expname: str | None = None


class NerfPytorch(Options):
    basedir: str = "./logs/"
    datadir: str = "./data/llff/fern"
    dataset_type: Literal["llff", "blender"] = "llff"
    netdepth: int = 8
    netwidth: int = 256
    netdepth_fine: int = 8
    netwidth_fine: int = 256
    multires: int = 10
    multires_views: int = 4
    i_embed: int = 0
    use_viewdirs: bool = False
    N_samples: int = 64
    N_importance: int = 0
    perturb: float = 1.0
    raw_noise_std: float = 0.0
    white_bkgd: bool = False
    lindisp: bool = False
    no_ndc: bool = False
    N_rand: int = 4096
    lrate: float = 5e-4
    lrate_decay: PositiveInt = 250
    no_batching: bool = False
    precrop_iters: int = 0
    precrop_frac: float = 0.5
    no_reload: bool = False
    ft_path: str | None = None
    testskip: int = 8
    half_res: bool = False
    factor: int = 8
    spherify: bool = False
    llffhold: int = 8
    i_weights: int = 10000
    i_testset: int = 50000
    render_only: bool = False
    render_test: bool = False

    def settings(self, beside: Path) -> dict[str, Any]:
        blender = self.dataset_type == "blender"
        ndc = not (blender or self.no_ndc or self.spherify)
        nerf = {ours: getattr(self, theirs) for theirs, ours in NERF_PYTORCH_KEYS.items()}
        nerf |= {"jitter": self.perturb > 0, "ndc": ndc, "sampling": "lindisp" if self.lindisp and not ndc else "xyz"}
        nerf |= {"frequencies": 0, "direction_frequencies": 0} if self.i_embed == -1 else {}
        return {
            "data": locate(self.datadir if blender else f"{self.datadir}/poses_bounds.npy", beside),
            "model": "nerf",
            "nerf": nerf,
            "steps": 200_000,
            "batch_size": self.N_rand,
            "rays_from": "one_view" if self.no_batching else "all",
            "precrop_steps": max(0, self.precrop_iters - 1) * self.no_batching,  # It counts its steps from 1.
            "precrop_share": self.precrop_frac,
            "loss": ["Color_L2", "CoarseColor_L2"] if self.N_importance else ["Color_L2"],
            "lr": _decay(self.lrate, 0.1, 1000 * self.lrate_decay),
            "background": "white" if self.white_bkgd else "black",
            "alpha": "blend" if self.white_bkgd else "drop",
            "pixel_center": 0.0,
            "near": 2.0 if blender else None,
            "far": 6.0 if blender else None,
            "downscale": 1 + self.half_res if blender else self.factor,
            "test_every": max(1, self.testskip),
            "holdout_every": self.llffhold,
            "spherify": self.spherify and not blender,
            "snapshot_every": self.i_weights,
            "eval_every": self.i_testset,
        }


class FovNerf(Options):
    model: Literal["FovNeRF", "FsNeRF", "NeRF"]
    trainer: Literal["Basic", "BasicTrainer"] = "Basic"
    trainset: Annotated[str | None, BeforeValidator(lambda path: path and str(path))] = None
    max_iters: int | None = None
    max_epochs: int = 20
    checkpoint_interval: int | None = None
    batch_size: int = 4096
    loss: Annotated[list[str], Listed] = ["Color_L2", "CoarseColor_L2"]
    lr: float = 5e-4
    lr_decay: PositiveFloat | None = None
    profile_iters: int | None = None
    n_samples: int = 64
    perturb_sampling: bool = False
    depth: int = 8
    width: int = 256
    skips: Layers = [4]
    act: str = "relu"
    xfreqs: int | None = None
    raw_noise_std: float = 0.0
    near: float | None = None
    far: float | None = None
    n_fields: int = 1
    with_radius: bool = False
    sample_mode: str = "xyz"
    color_decoder: Literal["NeRF", "Basic"] = "NeRF"
    n_importance: int = 0
    fine_depth: int = 8
    fine_width: int = 256
    fine_skips: Layers = [4]
    dfreqs: int = 4
    white_bg: bool = False

    @property
    def usable_losses(self) -> list[str]:
        return [name for name in self.loss if name != "CoarseColor_L2" or (self.model == "NeRF" and self.n_importance)]

    def settings(self, beside: Path) -> dict[str, Any]:
        classic = self.model == "NeRF"
        model = {ours: getattr(self, theirs) for theirs, ours in FOVNERF_KEYS["NeRF" if classic else "FovNeRF"].items()}
        model["frequencies"] = (10 if classic else 6) if self.xfreqs is None else self.xfreqs
        model |= {"view_directions": self.color_decoder == "NeRF", "variant": "fovnerf"} if classic else {}
        interval = (
            (self.checkpoint_interval or 10_000) if self.max_iters else f"{self.checkpoint_interval or 10} epochs"
        )
        return {
            "data": self.trainset and locate(self.trainset, beside),
            "model": "nerf" if classic else "spheres",
            "nerf" if classic else "spheres": model,
            "steps": self.max_iters or None,
            "epochs": None if self.max_iters else self.max_epochs,
            "batch_size": self.batch_size,
            "rays_from": "all",
            "precrop_steps": 0,
            "loss": self.usable_losses,
            "lr": _decay(self.lr, self.lr_decay or 1.0, 1),
            "background": "white" if self.white_bg else "black",
            "alpha": "drop",
            "pixel_center": 0.0,
            "near": self.near or (0.1 if classic and self.sample_mode.startswith("xyz") else None),
            "far": self.far,
            "holdout_every": None,
            "snapshot_every": interval,
            "eval_every": None,
            "profile_steps": self.profile_iters or None,
        }


def _decay(initial: float, factor: float, interval: int) -> dict[str, Any]:
    return {"kind": "exponential", "unit": "step", "initial": initial, "factor": factor, "interval": interval}


def locate(listed: str, beside: Path) -> str:
    """The originals' paths start at the working directory. Failing that, we try the config's folder and those above."""
    path = Path(listed.replace("\\", "/")).expanduser()
    places = [folder / path for folder in (Path(), beside, *beside.resolve().parents[:3])]
    return str(next((place for place in places if place.exists() or Path(f"{place}.json").exists()), path))
