"""The `view` command: a scene in the browser, whose cameras are taken back to the data's frame."""

import os
import shlex
import sys
import time
import webbrowser
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np

from common.console import log
from common.errors import needing
from common.files import names_a_file
from common.ownership import require_writable
from recipes.data.photos.placement import most_central, up_direction
from recipes.io.video import FRAMES_PER_SECOND
from recipes.models.cameras import OPENCV_AXES, Camera
from recipes.models.radiance.rendering import Scene
from recipes.outputs.browser import DEPTH, HOST, add_splats, aim, local_server
from recipes.outputs.camera_paths import path_through, write_path
from recipes.outputs.capture_map import HELD_OUT, OUTLINE, TRAINING, pyramid
from recipes.outputs.images import Render
from recipes.outputs.refining import Refiner

MAX_SIDE = 1280
"""Of a picture that is rendered here."""
SECONDS_BETWEEN_POLLS = 1.0
SECONDS_AT_REST = 0.2
"""A camera that has stood still for so long gets larger pictures."""
HELP = "Drag to orbit, right-drag to pan, scroll to zoom. **W A S D** fly, **Q E** sink and rise."


@dataclass
class Shown:
    """A model at one step. All is in the cameras' frame."""

    step: int
    scene: Scene
    cameras: list[Camera]
    """Those of its photos."""
    depths: np.ndarray
    """[V] the typical depth in each."""
    render: Callable[[Camera], Render]
    splats: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None = None
    """For the browser to draw: [N, 3] centres, [N, 3, 3] covariances, [N, 3] colours and [N, 1] opacities in [0, 1]."""
    background: float = 1.0
    """The grey behind those."""
    names: Sequence[str] = ()
    """Of the photos, each its own. Without any, they are numbered."""


def serve(poll: Callable[[], Shown | None], title: str, output: Path, port: int, predict: Sequence[str]) -> None:
    """Show what `poll` gives, until the process is stopped. It gives None if there is nothing new.

    Args:
        output: the JSON file for a camera path, or a folder for several.
        port: if it is taken, or 0, any free one is used.
        predict: the words of the command that films a path, up to its --input.
    """
    with needing("view", "view"):
        import viser  # noqa: F401
    require_writable(output if names_a_file(output, [".json"]) else output / "path-0.json")
    while (shown := poll()) is None:
        time.sleep(SECONDS_BETWEEN_POLLS)
    with closing(Viewer(shown, title, output, port, predict)) as viewer:
        log.info(f"Viewer: {viewer.address}  Ctrl-C ends it.")
        # Without a desktop, a text browser would take over the terminal.
        if sys.stdout.isatty() and (sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}):
            webbrowser.open(viewer.address)
        while True:
            viewer.work(SECONDS_BETWEEN_POLLS)
            if shown := poll():
                viewer.show(shown)


@dataclass
class _Window:
    """What a browser's tab is being sent."""

    pose: tuple[float, ...]
    pictures: Iterator[np.ndarray | None] | None
    rests_at: float = 0.0


class Viewer:
    """viser's threads only queue what is clicked. Everything is done, and rendered, in the thread that calls `work`."""

    def __init__(
        self, shown: Shown, title: str, output: Path, port: int, predict: Sequence[str] = ("predict",)
    ) -> None:
        self.shown = shown
        self.output = output
        self._predict = predict
        self.server = local_server(port, title)
        self.address = f"http://{HOST}:{self.server.get_port()}"
        self._center = np.array(shown.scene.center)
        self._scale = DEPTH / float(np.median(shown.depths))
        self._up = up_direction(shown.cameras)
        self._clicks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._windows: dict[int, _Window] = {}
        self._refiner = Refiner()
        self._views = list[Camera]()
        self._splats = None
        self._is_exact = False
        self._shows_cameras = False

        central = most_central(shown.cameras)
        self.server.scene.set_up_direction(self._up)
        self._aim(self.server.initial_camera, central)
        self._add_controls(central)
        self.show(shown)

    def close(self) -> None:
        self.server.close()

    def show(self, shown: Shown) -> None:
        self.shown = shown
        self._step.value = f"{shown.step:,}"
        self._exact.visible = shown.splats is not None
        self._redraw()

    def work(self, seconds: float) -> None:
        """Answer clicks and moves for about so long."""
        end = time.monotonic() + seconds
        busy = True
        while time.monotonic() < end:
            with suppress(Empty):
                self._answer(self._clicks.get(timeout=0 if busy else 0.02))
            clients = self.server.get_clients()
            self._windows = {key: window for key, window in self._windows.items() if key in clients}
            busy = sum(map(self._paint, clients.values())) > 0

    def _answer(self, click: Callable[[], None]) -> None:
        try:
            click()
        except Exception as error:  # Whatever was typed, the viewer and its unsaved path must outlast it.
            self._status.value = f"That failed: {error}"
            log.error(f"That failed: {error}")

    def _add_controls(self, photo: int) -> None:
        """Switches are buttons, since viser takes no fly keys while a checkbox or a text field has the focus."""
        gui = self.server.gui
        gui.configure_theme(show_logo=False, show_share_button=False)
        gui.add_markdown(HELP)
        self._step = gui.add_text("Step", "", disabled=True)
        self._exact = gui.add_button("Exact picture", hint="As predict renders it, which is slower")
        self._exact.on_click(self._queued(lambda _: self._switch_pictures()))
        self._outlines = gui.add_button("Show cameras")
        self._outlines.on_click(self._queued(lambda _: self._switch_cameras()))
        self._names = list(self.shown.names) or [f"view {number + 1}" for number in range(len(self.shown.cameras))]
        self._add_photo_list(self._names[photo])
        gui.add_button("Go to camera").on_click(self._queued(self._go_to_photo))
        gui.add_button("Level the horizon").on_click(self._queued(self._level))
        with gui.add_folder("Camera path"):
            gui.add_button("Add this view").on_click(self._queued(self._add_view))
            gui.add_button("Remove the last").on_click(self._queued(lambda _: self._set_views(self._views[:-1])))
            self._seconds = gui.add_number("Seconds apart", 2.0, min=0.1, max=60.0, step=0.1)
            self._side = gui.add_number("Longer side", max(self.shown.scene.image_size), min=2, max=8192, step=1)
            gui.add_button("Save path").on_click(self._queued(lambda _: self._save()))
            # A text field, since Markdown would read a meaning into a file's name.
            self._status = gui.add_text("Path", "0 views", multiline=True, disabled=True)

    def _add_photo_list(self, name: str, order: float | None = None) -> None:
        self._photo = self.server.gui.add_dropdown("Photo", self._names, initial_value=name, order=order)
        self._photo.on_update(self._queued(self._choose_photo))

    def _choose_photo(self, client: Any) -> None:
        """The list is made anew, which is the one way to take the focus from it."""
        old = self._photo
        self._add_photo_list(old.value, old.order)
        old.remove()
        self._go_to_photo(client)

    def _switch_pictures(self) -> None:
        self._is_exact = not self._is_exact
        self._exact.label = "Quick picture" if self._is_exact else "Exact picture"
        self._redraw()

    def _switch_cameras(self) -> None:
        self._shows_cameras = not self._shows_cameras
        self._outlines.label = "Hide cameras" if self._shows_cameras else "Show cameras"
        self._draw_cameras()

    def _go_to_photo(self, client: Any) -> None:
        """Stand where the chosen one was taken, with its roll."""
        index = self._names.index(self._photo.value)
        axes = self.shown.cameras[index].camera_to_world[:, :3]
        with client.atomic():
            # viser refuses a view along the up direction, also on the way. This one is at 45° or more to both views.
            old = client.camera.look_at - client.camera.position
            client.camera.up_direction = min(axes.T[:2], key=lambda axis: abs(axis @ old))
            self._aim(client.camera, index)
            client.camera.up_direction = axes[:, 1]

    def _level(self, client: Any) -> None:
        client.camera.up_direction = self._up

    def _queued(self, action: Callable[[Any], None]) -> Callable[[Any], None]:
        """A callback for viser. `action` gets the client that clicked."""
        return lambda event: self._clicks.put(lambda: action(event.client)) if event.client else None

    def _in_browser(self, points: np.ndarray) -> np.ndarray:
        return (points - self._center) * self._scale

    def _aim(self, target: Any, index: int) -> None:
        """Put one of viser's cameras where a photo was taken."""
        camera = self.shown.cameras[index]
        aim(target, camera, self._in_browser(camera.position), self._scale * self.shown.depths[index])

    def _camera_of(self, client: Any) -> Camera:
        from scipy.spatial.transform import Rotation

        theirs = client.camera
        axes = Rotation.from_quat(np.roll(theirs.wxyz, -1)).as_matrix() @ OPENCV_AXES[:3, :3]
        pose = np.column_stack([axes, theirs.position / self._scale + self._center])
        share = min(1, MAX_SIDE / max(theirs.image_width, theirs.image_height, 1))
        width, height = (max(1, round(share * side)) for side in (theirs.image_width, theirs.image_height))
        focal = height / 2 / float(np.tan(theirs.fov / 2))
        return Camera(pose, width, height, focal, focal, width / 2, height / 2)

    @property
    def _browser_draws(self) -> bool:
        return self.shown.splats is not None and not self._is_exact

    def _redraw(self) -> None:
        self._windows.clear()
        if self.shown.splats is not None and self._browser_draws:
            centers, covariances, colors, opacities = self.shown.splats
            covariances = covariances * self._scale**2
            self._splats = add_splats(self.server, self._in_browser(centers), covariances, colors, opacities)
        elif self._splats:
            self._splats.remove()
            self._splats = None

    def _paint(self, client: Any) -> bool:
        """Do a little of what this client's picture needs. Returns whether there was anything to do."""
        window = self._windows.get(client.client_id)
        if self._browser_draws:
            if window is None:
                client.scene.set_background_image(np.full((2, 2, 3), self.shown.background), "png")
                self._windows[client.client_id] = _Window((), None)
            return False
        camera = self._camera_of(client)
        pose = (*camera.camera_to_world.flat, camera.width, camera.height, camera.fy)
        if window is None or window.pose != pose:
            # A splat's shape on the screen depends on the frame around it, so strips would have seams.
            pictures = self._refiner.pictures(self.shown.render, camera, in_strips=self.shown.splats is None)
            window = self._windows[client.client_id] = _Window(pose, pictures)
        if window.pictures is None or time.monotonic() < window.rests_at:
            return False
        try:
            picture = next(window.pictures)
        except StopIteration:
            window.pictures = None
            return False
        if picture is not None:
            client.scene.set_background_image(picture, "jpeg", jpeg_quality=92)
            client.flush()
        window.rests_at = window.rests_at or time.monotonic() + SECONDS_AT_REST
        return True

    def _add_view(self, client: Any) -> None:
        self._set_views([*self._views, self._camera_of(client)])

    def _set_views(self, views: list[Camera]) -> None:
        self._views = views
        self._status.value = f"{len(views)} view{'s' * (len(views) != 1)}"
        self._draw_cameras()

    def _draw_cameras(self) -> None:
        """Those of the photos, and the path with its views."""
        size = 0.04 * DEPTH / self._scale
        photos = [pyramid(camera, size)[list(OUTLINE)] for camera in self.shown.cameras]
        path = [pyramid(camera, size)[list(OUTLINE)] for camera in self._views]
        if len(self._views) > 1:
            path.append(np.stack([camera.position for camera in path_through(self._views, 16, 2)]))
        for name, lines, color in (("/photos", photos, TRAINING), ("/path", path, HELD_OUT)):
            segments = [np.stack([line[:-1], line[1:]], axis=1) for line in lines] or [np.empty((0, 2, 3))]
            options = {"thickness": 2, "thickness_units": "screen", "visible": self._shows_cameras and bool(lines)}
            self.server.scene.add_line_segments(name, self._in_browser(np.concatenate(segments)), color, **options)

    def _save(self) -> None:
        if not self._views:
            self._status.value = "Add a view first."
            return
        between = max(1, round(FRAMES_PER_SECOND * min(self._seconds.value, self._seconds.max)))
        cameras = path_through(self._views, between, int(np.clip(self._side.value, self._side.min, self._side.max)))
        file = write_path(self.output, cameras)
        command = shlex.join([*self._predict, "--input", str(file), "--output", str(file.with_suffix(".mp4"))])
        self._status.value = f"Saved {len(cameras):,} frames as {file}. To film them:\n{command}"
        log.info(f"Camera path: {file}. To film it: {command}")
