"""`python -m common.compare`, on runs that are written by hand and on real ones."""

import csv
import io
import itertools
import json
import re
import runpy
import shutil
from html.parser import HTMLParser
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from PIL import Image
from scipy import stats

from common import markup
from common.compare import __main__ as compare
from common.compare.statistics import difference
from recipes import starter
from tests.helpers import ROOT, call, refusal, results

HOSTILE = """=1+1|<img src=x onerror="a">\n# [x](http://y) \\input{z} $a_b$ 5% & *b* _c_ ~d~ `e` {{ 7 * 7 }}"""
SHORT = ("--spec", "demo", "--set", "steps=3", "--set", "batch_size=8", "--set", "eval_every=null")


def write_run(folder, values, names="abcdefgh", more=None, **spec):
    items = {name: {"error": x} for name, x in zip(names, values, strict=False)}
    Path(folder).mkdir(parents=True)
    Path(folder, "spec.json").write_text(json.dumps({"seed": 0, "provenance": {"recipe": "r", "changes": []}} | spec))
    content = {"step": 9, "metrics": {"error": float(np.mean(values))}, "items": items} | (more or {})
    Path(folder, "results.json").write_text(json.dumps(content))
    return folder


def table(*args):
    """The CSV's rows, and all that was printed."""
    printed = call(compare, *args, "--output", "table.csv")
    return list(csv.DictReader(io.StringIO(Path("table.csv").read_text()))), printed


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)

    def all(self, name):
        return [attributes for tag, attributes in self.tags if tag == name]


def test_with_one_item_or_one_seed_the_interval_is_students():
    first, second, third = np.random.default_rng(0).normal(size=(3, 5))
    paired = stats.ttest_rel(first, second).confidence_interval()
    assert difference(first[:, None], second[:, None], True).interval == pytest.approx(paired)
    assert difference(first[None], second[None], False).interval == pytest.approx(paired)
    welch = stats.ttest_ind(first, third[:3], equal_var=False).confidence_interval()
    assert difference(first[:, None], third[:3, None], False).interval == pytest.approx(welch)
    assert difference(first[:1, None], second[:1, None], True).interval is None


def test_the_interval_has_the_spread_of_every_resample_of_the_seeds_and_of_the_items():
    scores, baseline = np.random.default_rng(1).normal(size=(2, 3, 4))
    gaps = scores - baseline
    of_seeds = np.var([gaps[list(rows)].mean() for rows in itertools.product(range(3), repeat=3)]) * 3 / 2
    of_items = np.var([gaps[:, list(columns)].mean() for columns in itertools.product(range(4), repeat=4)]) * 4 / 3
    freedom = (of_seeds + of_items) ** 2 / (of_seeds**2 / 2 + of_items**2 / 3)
    expected = stats.t.interval(0.95, freedom, gaps.mean(), np.sqrt(of_seeds + of_items))
    assert difference(scores, baseline, True).interval == pytest.approx(expected)


@pytest.mark.parametrize("same_seeds", [True, False])
@pytest.mark.parametrize(("of_seeds", "of_items"), [(1, 0.1), (0.05, 1), (0.3, 1)])
def test_with_three_seeds_the_interval_holds_the_truth_about_95_times_in_100(of_seeds, of_items, same_seeds):
    random, hits = np.random.default_rng(2), []
    for _ in range(1000):
        effects = of_seeds * random.normal(size=(2, 3, 1)) + of_items * random.normal(size=(2, 1, 20))
        scores, baseline = 9 * random.normal(size=20) + effects + 0.1 * random.normal(size=(2, 3, 20))
        low, high = difference(scores + 2, baseline, same_seeds).interval
        hits.append(low < 2 < high)
    assert 0.91 < np.mean(hits) < 0.985


def test_groups_have_their_mean_and_deviation_and_are_paired_by_seed_and_by_name():
    for seed, level in enumerate([1, 2, 6]):
        write_run(f"base/{seed}", [level, level + 10], seed=seed, lr=1, threads=seed, description=str(seed))
        write_run(f"new/{2 - seed}", [level + 10.5, level + 0.5], "ba", seed=seed, lr=2)
    (base, new), printed = table("base", "new")
    assert (base["group"], base["seeds"], base["mean"], base["difference"]) == ("lr=1", "3", "8.0", "")
    assert float(base["deviation"]) == pytest.approx(7**0.5)
    assert [float(new[key]) for key in ("lr", "difference", "low", "high", "paired_items")] == [2, 0.5, 0.5, 0.5, 2]
    assert "8.0 ± 2.6" in printed and "+0.5 [+0.5, +0.5]" in printed and "warning" not in printed
    assert table("new", "base", "new/0")[0][1]["difference"] == "-0.5"


def test_other_data_splits_and_resolutions_are_told():
    write_run("a", [1, 2, 30], data="/x", resolution=64)
    write_run("b", [2, 3], data="/y", resolution=128)
    (_, second), printed = table("a", "b", "--output", "t.md", "--output", "t.tex", "--output", "t.html")
    assert (second["difference"], second["paired_items"]) == ("1.0", "2")
    for text in (printed, *(Path(name).read_text() for name in ("table.csv", "t.md", "t.tex", "t.html"))):
        assert all(words in text for words in ("different data", "different splits", "different resolutions"))
    write_run("c", [1], "z", data="/x", resolution=64, lr=3)
    assert table("a", "c")[0][1]["difference"] == ""


def test_another_methods_scores_are_never_taken_for_the_models():
    write_run("a", [1, 1], lr=1)
    write_run("b", [2, 2], lr=2)
    shutil.copy("b/results.json", "b/own-results.json")
    shutil.copy(write_run("c", [7, 7], more={"input": ["/theirs"]}, lr=1, seed=1) + "/results.json", "b")
    assert [(x["group"], x["mean"]) for x in table("a", "b")[0]] == [("lr=1", "1.0"), ("lr=2", "2.0")]
    assert [(x["group"], x["mean"]) for x in table("b", "b/results.json")[0]] == [
        ("r", "2.0"),
        ("input=/theirs", "7.0"),
    ]
    rows, printed = table("a", "c")
    assert [(x["group"], x["seeds"]) for x in rows] == [
        ("r", "1"),
        ("input=/theirs", "1"),
    ] and "another method" in printed
    shutil.copy("c/results.json", "a/own-results.json")  # It is stale once the run's own scores are back.
    assert table("a")[0][0]["mean"] == "1.0"


def test_scores_of_trained_items_are_kept_apart():
    write_run("a", [5, 5])
    write_run("b", [1, 1], more={"held_out": False}, seed=1)
    (first, second), printed = table("a", "b")
    assert (first["mean"], second["group"], second["difference"]) == ("5.0", "held_out=false", "")
    assert "Not held out: b" in printed and table("b")[0][0]["group"] == "held_out=false"
    assert "--ignore held_out" in refusal(compare, "a", "b", "--ignore", "held_out")


def test_a_seed_counts_once_and_its_repeats_with_other_scores_are_another_group():
    for folder, seed in itertools.product(("old", "edited"), (0, 1)):
        write_run(f"{folder}/{seed}", [seed + len(folder)], seed=seed)
    shutil.copytree("old/0", "copy")
    rows, printed = table("old", "copy", "edited")
    assert [(x["group"], x["seeds"], x["difference"]) for x in rows] == [
        ("folder=old", "2", ""),
        ("folder=edited", "2", "3.0"),
    ]
    assert "count once" in printed and "grouped by folder" in printed


def test_a_key_can_be_ignored_and_a_long_name_keeps_what_tells_groups_apart():
    many = dict.fromkeys("pqrstu", 0)
    write_run("a", [1], init_from="/0", **many)
    write_run("b", [3], init_from="/1", seed=1, **many)
    write_run("c", [5], init_from="/0", **dict.fromkeys("pqrst", 0), u=1)
    write_run("d", [5], init_from="/0", **dict.fromkeys(many, 2))
    rows, _ = table("a", "b", "c", "d", "--ignore", "init_from")
    assert [x["mean"] for x in rows] == ["2.0", "5.0", "5.0"] and rows[2]["t"] == "2"
    assert len({x["group"] for x in rows}) == 3 and all(x["group"].count("=") == 4 for x in rows)


def test_a_median_gets_no_interval_and_gaps_are_told():
    for seed in (0, 1):
        write_run(f"a/{seed}", [1, 2, 9], more={"metrics": {"error": 4, "error_median": 2 + seed}}, seed=seed)
        scores = {"error": [5, float("nan")][seed], "error_median": 4} | ({"extra": 1} if seed else {})
        write_run(f"b/{seed}", [2, 4, 9], more={"metrics": scores}, seed=seed, lr=1)
    rows, printed = table("a", "b", "--output", "t.tex", "--output", "t.html")
    median = next(x for x in rows if x["lr"] and x["score"] == "error_median")
    assert (median["difference"], median["low"]) == ("1.5", "")
    assert "error: not finite" in printed and "extra: missing in some runs" in printed
    assert "| error_median" not in printed and "| error_median" in call(compare, "a", "b", "--score", "error_median")


def test_names_stay_text_in_every_format():
    more = {"metrics": {HOSTILE: 1.0}, "items": {HOSTILE: {HOSTILE: 1.0}, "caf\udce9": {HOSTILE: 1.0}}}
    write_run("a", [1], more=more, **{HOSTILE: HOSTILE})
    write_run("<b>|x", [1], more=more, **{HOSTILE: "@x"})
    rows, _ = table("a", "<b>|x", "--output", "t.md", "--output", "t.tex", "--output", "t.html")
    assert not any(cell.startswith(("=", "@")) for row in rows for cell in (*row, *row.values()))
    flat = HOSTILE.replace("\n", " ")
    assert rows[0]["score"] == f"'{flat}"
    page = Page(Path("t.html").read_text())
    assert HOSTILE in page.texts and not page.all("img") + page.all("script")
    rendered = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(Path("t.md").read_text()))
    assert {tag for tag, _ in rendered.tags} == {"p", "strong", "table", "thead", "tbody", "tr", "th", "td"}
    assert flat in rendered.texts and "<b>|x" in rendered.texts
    lines = [line for line in Path("t.tex").read_text().splitlines() if line and line[0] != "%"]
    assert "input" not in re.findall(r"\\([a-z]+)", "".join(lines))
    assert [len(re.findall(r"(?<!\\)&", line)) for line in lines if line.endswith(r"\\")] == [2, 2, 2, 1, 1]


@given(st.text(st.sampled_from("\\`*_[]()<>|&~#$@!:/.-+=%^{}\"' a1;"), min_size=1).filter(str.strip))
def test_escaped_text_reads_as_it_was_written(text):
    wanted = " ".join(text.split())
    page = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markup.markdown(text)))
    assert [tag for tag, _ in page.tags] == ["p"] and "".join(page.texts).strip() == wanted
    bare = re.sub(r"\\text[a-z]+\{\}|\\texttt\{\\char34\}|\\[#$%&_{}]|\{[][*]?\}", "", markup.latex(text))
    assert not set(bare) & set('\\#$%&_{}^~<>|[]"`')


def test_bad_input_is_refused_before_anything_is_written():
    write_run("a", [1])
    Path("a/report.html").write_text("the run's")
    Path(write_run("unscored", [1]), "results.json").unlink()
    Path(write_run("broken", [1]), "results.json").write_text('{"step": 1, "metrics": {"error": "high"}}')
    for words, message in [
        (["absent"], "neither a run"),
        (["unscored"], "has no scores"),
        (["broken"], "broken/results.json: cannot be read"),
        (["--score", "eror"], "They have error"),
        (["--ignore", "lr"], "--ignore lr"),
        (["--output", "t.pdf"], ".md, .csv, .tex, .html"),
        (["--output", "a/report.html", "--overwrite"], "would replace the input"),
    ]:
        assert message in refusal(compare, "a", "--output", "t.md", *words)
    assert not Path("t.md").exists() and Path("a/report.html").read_text() == "the run's"


def test_only_its_own_table_is_replaced():
    Path("t.md").write_text("my notes")
    call(compare, write_run("a", [1]), "--output", "t.md")
    call(compare, write_run("b", [2]), "--output", "t.md")
    assert [path.read_text() for path in Path().glob("t.md.*")] == ["my notes"] and "| 2 " in Path("t.md").read_text()


def test_an_edited_loss_is_another_group_and_a_comment_or_a_later_seed_is_not():
    source = Path(starter.__file__).read_text()
    edits = {"a": source, "b": source + "# A remark.\n", "c": source.replace("loss = F.l1_loss", "loss = F.mse_loss")}
    for seed, (name, text) in enumerate(edits.items()):
        Path("method.py").write_text(text)
        call(SimpleNamespace(**runpy.run_path("method.py")), *SHORT, "--run", name, seed=seed)
    (first, second), _ = table("a", "b", "c", "--output", "t.html")
    assert (first["seeds"], second["seeds"]) == ("2", "1") and first["source"] != second["source"]
    assert float(first["mean"]) == pytest.approx(np.mean([results(x)["metrics"]["sdf_error"] for x in "ab"]))
    strokes = [line["stroke"] for line in Page(Path("t.html").read_text()).all("polyline")]
    assert len(strokes) == 3 and strokes[0] == strokes[1] != strokes[2]

    call(starter, *SHORT, "--run", "plain")
    call(starter, "evaluate", "--resume", "plain", "--run", "again", seed=5)  # No new draw of the training.
    assert [x["seeds"] for x in table("plain", "again")[0]] == ["1"]


def test_runs_of_release_0_1_are_compared():
    shutil.copytree(ROOT / "tests" / "stored" / "nerf" / "run", "old")
    Path("old/results.json").write_text('{"step": 8, "metrics": {"psnr": 9.5}, "items": {"r_0": {"psnr": 9.5}}}')
    assert [x["mean"] for x in table("old", "--output", "t.html")[0]] == ["9.5"]
    assert Page(Path("t.html").read_text()).all("polyline")


def test_the_settings_of_an_evaluation_count_and_shapes_stand_side_by_side():
    clouds = '[Panel.of_cloud(x, (9, 9, 9), torch.eye(3).numpy() * k) for x, k in (("truth", 1), ("result", spec.lr))]'
    source = Path(starter.__file__).read_text().replace("{}, then=", f'{{"torus": {clouds}}}, then=')
    Path("method.py").write_text(f"from recipes.evaluation.panels import Panel\n{source}")
    recipe = SimpleNamespace(**runpy.run_path("method.py"))
    for name, rate in (("a", 2e-3), ("b", 4e-3)):
        call(recipe, *SHORT, "--run", name, lr=rate)
    assert "scored" not in table("a", "b", "--output", "t.html")[1]
    page, theirs = Page(Path("t.html").read_text()), [Page(Path(x, "report.html").read_text()) for x in "ab"]
    (truth, first), (_, second) = (report.all("canvas") for report in theirs)
    assert page.all("canvas") == [truth, first, second] and first != second  # As the reports' script wants them.
    call(recipe, "evaluate", "--run", "b", resolution=12)  # This leaves spec.json as it is.
    assert "different resolutions: resolution is 64 in a, 12 in b" in table("a", "b")[1]


@pytest.mark.slow
def test_data_is_known_by_its_content_and_renders_stand_side_by_side(tiny_spec, photos):
    recipe = import_module("recipes.nerf")
    shutil.copytree(photos, "moved")
    call(recipe, *tiny_spec(recipe), "--run", "a", steps=2)
    call(recipe, *tiny_spec(recipe), "--run", "b", steps=2, seed=1, data="moved")
    rows, printed = table("a", "b", "--ignore", "data")
    assert rows[0]["seeds"] == "2" and "warning" not in printed
    for file in Path("moved/test").glob("*.png"):
        Image.open(file).rotate(180).save(file)
    call(recipe, *tiny_spec(recipe), "--run", "c", steps=2, seed=1, data="moved", lr=1e-2)
    assert "differ in content" in table("b", "c", "--output", "t.html")[1]
    pages = ("t.html", "b/report.html", "c/report.html")
    shown, *own = (Page(Path(page).read_text()).all("img") for page in pages)
    shown = [x["src"] for x in shown]
    first, second = ({x["alt"]: x["src"] for x in pictures[:-2]} for pictures in own)  # The last two show the cameras.
    assert shown == [picture for item in first for picture in (first[item], second[item])] and len(set(shown)) == 4


@pytest.mark.parametrize(
    ("score", "shifts", "verdict"),
    [
        ("error", [-1, -1.1, -0.9], "lr=2 is better than lr=1, by 1. That is more than the noise"),
        ("psnr", [-1, -1.1, -0.9], "lr=1 is better than lr=2, by 1. That is more than the noise"),
        ("psnr", [2, -1, 0.5], "lr=2 is better than lr=1, by 0.5. That is within the noise"),
        ("psnr", [1], "lr=2 is better than lr=1, by 1. That is more than the items' noise, but one seed"),
        ("warmth", [1, 1.1, 0.9], "lr=2 is higher than lr=1, by 1."),
        ("psnr", [0, 0], "lr=2 and lr=1 are equal."),
    ],
)
def test_the_page_says_which_setting_is_better_and_whether_that_is_noise(score, shifts, verdict):
    runs = []
    for lr, (seed, shift) in itertools.product((1, 2), enumerate(shifts)):
        values = np.arange(5.0, 9) + shift * (lr - 1)
        scores = {"metrics": {score: values.mean()}, "items": {str(k): {score: x} for k, x in enumerate(values)}}
        runs.append(write_run(f"{lr}-{seed}", values, more=scores, lr=lr, seed=seed))
    call(compare, *runs, "--output", "page.html")
    assert any(text.startswith(f"{score}: {verdict}") for text in Page(Path("page.html").read_text()).texts)
