"""The camera models of COLMAP, OpenCV and nerfstudio by name, and what each calls the coefficients of its lens."""

import re
from collections.abc import Mapping
from typing import Any

from common.errors import some
from recipes.models.lenses import COEFFICIENTS, Lens

# Each is a lens that has names for coefficients.
OPENCV = Lens(radial=("k1", "k2", "k3", "k4"), tangential=("p1", "p2"), prism=("s1", "s2", "s3", "s4"))
RATIONAL = Lens("perspective", (), ("k1", "k2", "k3"), ("k4", "k5", "k6"), OPENCV.tangential, OPENCV.prism)
FISHEYE = Lens("fisheye", (), OPENCV.radial, (), OPENCV.tangential, OPENCV.prism)
MODELS = {
    **dict.fromkeys(("OPENCV", "SIMPLE_PINHOLE", "PINHOLE", "PERSPECTIVE", "SIMPLE_RADIAL", "RADIAL"), OPENCV),
    "FULL_OPENCV": RATIONAL,
    **dict.fromkeys(("OPENCV_FISHEYE", "SIMPLE_FISHEYE", "FISHEYE"), FISHEYE),
    **dict.fromkeys(("SIMPLE_RADIAL_FISHEYE", "RADIAL_FISHEYE", "THIN_PRISM_FISHEYE"), FISHEYE),
    "RAD_TAN_THIN_PRISM_FISHEYE": Lens(
        "fisheye", ("k0", "k1", "k2", "k3", "k4", "k5"), tangential=("p1", "p0"), prism=("s0", "s1", "s2", "s3")
    ),
    "FISHEYE624": Lens("fisheye", ("k1", "k2", "k3", "k4", "k5", "k6"), tangential=("p2", "p1"), prism=OPENCV.prism),
    "FOV": Lens("fov", ("omega",)),
    **dict.fromkeys(("DIVISION", "SIMPLE_DIVISION"), Lens("division", ("k1",))),
    "EUCM": Lens("eucm", ("alpha", "beta")),
    "EQUIRECTANGULAR": Lens("equirectangular"),
}
SYNONYMS = {"k": "k1", "sx1": "s1", "sy1": "s3"}
LENS_KEY = re.compile(r"[kpsb]\d+|omega|alpha|beta|xi|skew|sk_[xy]|tau_?[xy]|ftheta_\w+|\w*dist(ort|_?coef)\w*|d")
"""The keys by which any tool describes a lens. One that is not zero must be read, or the rays would be wrong."""


def lens_of(model: str, keys: Mapping[str, Any]) -> Lens:
    """The lens of a model in `MODELS`, from `keys` that may hold other things too. Raises ValueError."""
    if model not in MODELS:
        raise ValueError(f"its camera model is {model}, and those known are {some(MODELS, len(MODELS))}")
    keys = {SYNONYMS.get(key.lower(), key.lower()): value for key, value in keys.items()}
    names = RATIONAL if MODELS[model] == OPENCV and keys.keys() & {"k5", "k6"} else MODELS[model]
    parts: dict[str, Any] = {
        part: tuple(float(keys.pop(name, None) or 0) for name in getattr(names, part)) for part in COEFFICIENTS
    }
    if unread := [key for key, value in keys.items() if LENS_KEY.fullmatch(key) and _is_set(value)]:
        known = some((name for part in COEFFICIENTS for name in getattr(names, part)), 20) or "no coefficients"
        raise ValueError(f"its lens has {some(unread)}, and the camera model {model} has {known}")
    if names.projection in ("fov", "division", "eucm") and not parts["shape"][0]:
        return Lens()
    return Lens(names.projection, **{part: values for part, values in parts.items() if any(values)})


def keys_of(lens: Lens) -> dict[str, Any]:
    """The reverse: `camera_model` and the coefficients, as a `transforms.json` has them."""
    model, names = next(
        (model, names)
        for model, names in MODELS.items()
        if names.projection == lens.projection
        and all(len(getattr(names, part)) >= len(getattr(lens, part)) for part in COEFFICIENTS)
    )
    keys = {"camera_model": model}
    for part in COEFFICIENTS:
        keys |= dict(zip(getattr(names, part), getattr(lens, part), strict=False))
    return keys


def _is_set(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_set, value.values() if isinstance(value, dict) else value))
    return bool(value) and not isinstance(value, bool) and bool(re.search("[1-9]", str(value)))
