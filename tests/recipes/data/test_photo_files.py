"""Photos in every format and orientation, and their masks."""

import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image

from common.errors import UserError
from recipes.data.photos.transforms import write_transforms
from recipes.io.photo_folders import photos_in
from tests.helpers import REFERENCE
from tests.recipes.data.test_captures import RGB, capture_of, everything, pixels_of, write_capture

HEIC = Path(__file__).parent / "heic"
BLOCKS = np.kron(np.array([[20, 60, 100], [140, 180, 220]], np.uint8), np.ones((32, 32), np.uint8))
UPRIGHT = {  # From where EXIF says that the stored first row and first column belong.
    1: lambda x: x,
    2: lambda x: x[:, ::-1],
    3: lambda x: x[::-1, ::-1],
    4: lambda x: x[::-1],
    5: lambda x: x.swapaxes(0, 1),
    6: lambda x: x.swapaxes(0, 1)[:, ::-1],
    7: lambda x: x.swapaxes(0, 1)[::-1, ::-1],
    8: lambda x: x.swapaxes(0, 1)[::-1],
}
FORMATS = {
    "png": ("PNG", "RGB", {}),
    "jpeg": ("JPEG", "RGB", {"quality": 95}),
    "webp": ("WEBP", "RGB", {"lossless": True}),
    "avif": ("AVIF", "RGB", {"quality": 95, "speed": 10}),
    "tiff": ("TIFF", "RGB", {}),
    "grey tiff": ("TIFF", "L", {}),
    "packed tiff": ("TIFF", "RGBA", {"compression": "tiff_lzw"}),
    "heic": None,
}
LENS = {"fl_x": 90, "fl_y": 80, "cx": 40, "cy": 30, "k1": 0.05, "p1": 0.01, "p2": -0.02}
HIDDEN = np.kron([[1, 0, 0], [0, 0, 1]], np.ones((4, 4), np.uint8)).astype(np.uint8)


def encoded(kind, tag):
    if kind == "heic":
        pytest.importorskip("pi_heif")
        return (HEIC / f"{tag}.heic").read_bytes()
    name, mode, options = FORMATS[kind]
    if name == "AVIF" and ".avif" not in Image.registered_extensions():
        pytest.skip("this Pillow has no AVIF")
    (exif := Image.Exif())[ExifTags.Base.Orientation] = tag
    Image.fromarray(BLOCKS).convert(mode).save(content := io.BytesIO(), name, exif=exif, **options)
    return content.getvalue()


def save(name, pixels):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(name)


def mask_of(data, **settings):
    return pixels_of(data, **settings).image(0)[1].numpy()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_photo_is_upright_in_all_orientations_with_each_colour_on_its_ray(kind):
    def seen(content, width, height):
        write_capture(top=LENS | {"w": width, "h": height})
        Path("data/images/00.png").write_bytes(content)
        rgba, _ = (pixels := pixels_of("data")).image(0)
        return 255 * rgba[..., 0].numpy(), everything(pixels)[1].view(*rgba.shape[:2], 3).numpy()

    plain = {size: seen(encoded("png", tag), *size)[1] for tag, size in ((1, (96, 64)), (6, (64, 96)))}
    assert plain[64, 96][0, 0].tolist() == pytest.approx([-0.42, 0.36, -1], abs=0.03)
    for tag, upright in UPRIGHT.items():
        grey, directions = seen(encoded(kind, tag), 96, 64)
        np.testing.assert_allclose(grey, upright(BLOCKS), atol=6, err_msg=f"orientation {tag}")
        # No program sees a HEIC as it is stored, so intrinsics that fit the upright photo are for that.
        expected = plain[96, 64] if kind == "heic" and tag < 5 else upright(plain[96, 64])
        np.testing.assert_allclose(directions, expected, atol=1e-5, err_msg=f"orientation {tag}")
        if tag >= 5:
            grey, directions = seen(encoded(kind, tag), 64, 96)
            np.testing.assert_allclose(grey, upright(BLOCKS), atol=6)
            np.testing.assert_array_equal(directions, plain[64, 96])


def test_heic_without_its_library_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    write_capture([{"file_path": "a.HEIC"}])
    shutil.copy(HEIC / "1.heic", "data/a.HEIC")
    with pytest.raises(UserError, match=r"a\.HEIC is a HEIC photo.*neural-3d-recipes\[heic\]"):
        pixels_of("data")


@pytest.mark.parametrize("kept", [20, 300, -40])
def test_a_heic_that_is_cut_short_is_refused_by_name(kept):
    write_capture([{"file_path": "a.heic"}])
    Path("data/a.heic").write_bytes(encoded("heic", 1)[:kept])
    with pytest.raises(UserError, match=r"a\.heic: cannot be read"):
        pixels_of("data")


def test_masks_and_the_originals_of_converted_photos_are_not_listed():
    photos = ["a.jpg", "b.HEIC", "c.webp", "mask_of_gold.jpg", "walk/d.png"]
    others = ["a.HEIC", "dynamic_mask_a.png", "a_mask.png", "mask-b.png", "a.jpg.png", "c.webp.mask.png", "a.alpha.png"]
    for name in [*photos, *others, "masks/a.png", "Masks_2/a.png", "walk/mask/d.png", "sky_masks/a.png"]:
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).touch()
    assert [path.as_posix() for path in photos_in(Path())] == photos


@pytest.mark.parametrize(
    "mask",
    [255 * HIDDEN, HIDDEN, HIDDEN.astype(np.uint16), np.dstack([0 * HIDDEN, 0 * HIDDEN, 9 * HIDDEN]), HIDDEN[::2, ::2]],
    ids=["white", "ones", "16 bits", "dark blue", "smaller"],
)
def test_anything_but_black_in_a_dynamic_mask_is_ignored(mask):
    write_capture([{}, {}])
    save("data/images/dynamic_mask_00.png", mask)
    np.testing.assert_array_equal(mask_of("data"), HIDDEN == 0)
    assert pixels_of("data").image(1)[1].all()


def test_a_dynamic_mask_adds_to_a_listed_one_and_serves_reduced_and_prepared_copies():
    write_capture([{"mask_path": "listed.png"}])
    save("data/listed.png", np.array([[255, 0, 255], [255, 255, 255]], np.uint8))
    save("data/images/dynamic_mask_00.png", HIDDEN)
    save("data/images_4/00.png", RGB[:2, :3])
    write_transforms(Path("out/transforms.json"), capture_of("data", downscale=4), Path("out").resolve())
    for data in ("data", "out"):
        assert mask_of(data, downscale=4).tolist() == [[False, False, True], [True, True, False]]


def test_dynamic_masks_are_not_counted_among_llffs_photos():
    shutil.copytree(REFERENCE / "nerf" / "llff" / "data", "data")
    before = everything(pixels_of("data"))
    width, height = Image.open("data/images/000.png").size
    save("data/images/dynamic_mask_000.png", np.full((height, width), 255, np.uint8))
    *after, mask = everything(pixels_of("data"))
    torch.testing.assert_close(after, list(before[:3]))
    assert mask.sum() == 9 * width * height and not mask[: width * height].any()


@pytest.mark.parametrize(
    ("name", "used"),
    [
        ("masks/00.png.png", True),
        ("images/00.png.mask.png", True),
        ("masks/00.png", False),
        ("images/00_mask.png", False),
    ],
)
def test_a_mask_is_used_if_its_name_tells_what_black_means_and_else_needs_the_key(name, used):
    write_capture()
    save(f"data/{name}", 255 * HIDDEN)
    if used:
        return np.testing.assert_array_equal(mask_of("data"), HIDDEN > 0)
    with pytest.raises(UserError, match=f"{name}.*masks_hide"):
        mask_of("data")
    for hidden, mask in (("black", HIDDEN > 0), ("white", HIDDEN == 0), ("nothing", True)):
        np.testing.assert_array_equal(mask_of("data", masks_hide=hidden), mask)


@pytest.mark.parametrize("lies", ["as stored", "upright", "with the same tag"])
def test_a_mask_follows_its_turned_photo(lies):
    write_capture()
    Path("data/images/00.png").write_bytes(encoded("tiff", 6))
    (exif := Image.Exif())[ExifTags.Base.Orientation] = 6 if lies == "with the same tag" else 1
    hidden = (BLOCKS == 20).astype(np.uint8)
    Image.fromarray(UPRIGHT[6 if lies == "upright" else 1](hidden)).save("data/images/dynamic_mask_00.png", exif=exif)
    np.testing.assert_array_equal(mask_of("data"), UPRIGHT[6](hidden) == 0)
