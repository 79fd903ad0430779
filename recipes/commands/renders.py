"""Scores of another method's renders, by the same rules as a model's own."""

from common.metrics import means
from common.run import Run
from recipes.data.photos.others import match_renders, read_render
from recipes.data.photos.pixels import Pixels
from recipes.data.photos.split import split_views
from recipes.data.photos.views import Capture
from recipes.evaluation.images import image_scores
from recipes.models.radiance.rendering import blend


def evaluate_renders(run: Run, capture: Capture, background: float) -> None:
    """`evaluate --input`, on the held-out views."""
    spec, split = run.spec, split_views(run.spec, capture, run.past(), training=False)
    renders, pixels = match_renders(run.args.input, split.held_out, spec), Pixels(split.held_out, spec, "cpu")
    results = {}
    for index, view in run.share(list(enumerate(pixels.views))):
        image, (rgba, counted) = blend(read_render(renders[view.name]), background), pixels.image(index)
        if counted.any():
            results[view.name] = image_scores(image.numpy(), blend(rgba, background).numpy(), counted.numpy())
    items = dict(sorted(run.gather(results).items(), key=lambda item: item[1]["psnr"]))
    run.finish(0, means(items.values()), items, {})
