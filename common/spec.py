"""Specs: typed settings with help text, read from YAML or JSON and changed by `--set`."""

import difflib
import json
import re
import reprlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self, TypeVar, get_args

import yaml
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)
from pydantic.fields import FieldInfo

from common.errors import OverLimit, UserError, reading

if TYPE_CHECKING:
    from common.checkpoints import Checkpoint

MAX_SPEC_BYTES = 1 << 20
MAX_SPEC_DEPTH = 32
MAX_NUMBER = 2**63 - 1
"""PyTorch's integers end here, and the square of this is still a float32."""


def _interval(value: Any) -> int | str:
    if match := re.fullmatch(r"([1-9]\d*)(?:\.0)?\s*(?:steps?|(epochs?))?", str(value).strip().lower()):
        return f"{match[1]} epochs" if match[2] else int(match[1])
    raise ValueError("give a number of steps such as 500, or of epochs such as '10 epochs', or null for never")


Interval = Annotated[Any, PlainValidator(_interval)]
"""A number of steps, or text such as '10 epochs'."""


def hub_address(location: str | Path) -> str | None:
    """`hf://owner/name`, if that is what a path was made of."""
    first, *rest = Path(location).parts or ("",)
    return f"hf://{'/'.join(rest)}" if first == "hf:" else None


Location = Annotated[
    Path,
    AfterValidator(lambda path: path if hub_address(path) else path.expanduser().resolve()),
    PlainSerializer(lambda path: hub_address(path) or str(path), when_used="json"),
]
"""A path, made absolute so that a run can be continued from any working directory; or a model on the Hub."""


class Settings(BaseModel):
    """A group of keys. A key's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, coerce_numbers_to_str=True
    )


class RunSpec(Settings):
    """The keys that every recipe has."""

    model_keys: ClassVar[tuple[str, ...]] = ()
    """Keys, or groups of them, that give the weights their meaning: a checkpoint made with other values is refused."""
    input_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that shape what the model is given: other values than a checkpoint's must be given by `--set`."""
    inference_keys: ClassVar[tuple[str, ...] | None] = None
    """Keys, or groups of them, that training does not read. Only these may change when no step is left to take.
    With None, that is asked only of the keys that every recipe has."""
    start_keys: ClassVar[tuple[str, ...]] = ("init_from",)
    """Keys that act only when a run begins: another value is refused later."""
    lasting_keys: ClassVar[tuple[str, ...]] = ()
    """Keys that, if they are null, take the value that the checkpoint has."""
    private_keys: ClassVar[tuple[str, ...]] = ()
    """Keys besides paths that may name or locate the data. A shared model has their defaults."""
    data_suffixes: ClassVar[tuple[str, ...]] = ("",)
    """How the names of the files in `data` end that are data, and so must never be replaced. By default, all."""
    scores_others: ClassVar[bool] = False
    """Whether `evaluate` takes `--input`, another method's results."""

    description: str = ""
    """Free text, shown in the report."""
    data: Location | None = None
    """The data folder. Nothing is written into it."""
    seed: int = Field(default=0, ge=0, lt=2**64)
    """Decides every random draw."""
    batch_size: PositiveInt = 64
    """Items in the whole batch, however many processes share it."""
    steps: PositiveInt | None = None
    """Length of the run in steps. Setting it clears `epochs`."""
    epochs: PositiveInt | None = None
    """Length of the run in epochs. Setting it clears `steps`."""
    gradient_accumulation_steps: PositiveInt = 1
    """Each process splits its share of a batch into at least this many micro-batches. Changes no result."""
    checkpoint_every: Interval | None = 500
    """Steps between checkpoints, or text such as '10 epochs'."""
    keep_checkpoints: PositiveInt = 3
    """How many of the newest checkpoints to keep, besides the best one and snapshots."""
    snapshot_every: Interval | None = None
    """Steps (or epochs) between checkpoints that are kept for good."""
    snapshots: tuple[Interval, ...] = ()
    """Further steps (or epochs) whose checkpoints are kept for good."""
    eval_every: Interval | None = None
    """Steps (or epochs) between evaluations. Those on validation data also choose the best checkpoint."""
    max_minutes: PositiveFloat | None = None
    """Stop with a checkpoint after this long; the same command continues."""
    init_from: Location | None = None
    """A run, checkpoint, shared model or hf://owner/name whose weights a new run starts from, as far as they fit."""
    reset_optimizer: bool = False
    """Forget the optimiser's moments when resuming. Acts once, not again when the same command continues."""
    profile_steps: PositiveInt | None = None
    """Only time this many steps, after a warm-up, and save nothing."""
    threads: PositiveInt | None = None
    """CPU threads per process. By default the cores are shared among the local processes."""
    device: Literal["auto", "cpu", "cuda", "mps", "xpu"] = "auto"
    """auto takes a GPU if there is one, but on a Mac the CPU."""
    log_with: Annotated[tuple[str, ...], BeforeValidator(lambda x: (x,) if isinstance(x, str) else x or ())] = ()
    """Accelerate's trackers that get the curves as well, such as wandb or mlflow. Each launch is a new run there."""
    step_timeout_minutes: float = Field(default=10.0, gt=0, le=100_000)
    """In training, a process that has waited this long for another takes it to be dead, and ends the job."""
    format: Literal["original", "hub"] = Field(default="original", exclude=True)
    """export: a checkpoint as the original would have saved it, or a small folder with a model card, to share."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if self.steps and self.epochs:
            raise ValueError("steps and epochs are both set; keep one of them")
        return self

    @classmethod
    def upgraded(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """Settings that any release has stored, as those that mean the same today."""
        return stored

    def prepare_to_share(self, checkpoint: "Checkpoint") -> None:
        """Take out of the recipe's own notes what names or locates the data, and add what `predict` needs of it."""

    def paths(self) -> list[Path]:
        """The files and folders that the run reads, and so must not replace."""
        return [value for value in flatten(self.model_dump()).values() if isinstance(value, Path)]


Spec = TypeVar("Spec", bound=RunSpec)


class _Loader(yaml.SafeLoader):
    """Safe YAML in which `1e-4` is a number, no key is given twice, and aliases stay within the limits."""

    def construct_document(self, node: yaml.Node) -> Any:
        _require_small(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        unique_keys([(key.value, None) for key, _ in node.value])
        return super().construct_mapping(node, deep)


def _integer(loader: _Loader, node: yaml.ScalarNode) -> int | str:
    """YAML 1.1 takes ShapeNet's 03001627 for octal. As text it suits both a name and a decimal number."""
    return node.value if re.match(r"[-+]?0\d|.*:", node.value) else loader.construct_yaml_int(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), list("-+.0123456789"))
_Loader.add_constructor("tag:yaml.org,2002:int", _integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)  # A folder named by its date.


def _require_small(root: Any) -> None:
    """Walk YAML nodes or parsed JSON. An alias counts each time it is used, as it will when the spec is checked."""
    pending = [(root, 0)]
    size = 0
    while pending:
        item, depth = pending.pop()
        value = item.value if isinstance(item, yaml.Node) else item
        if isinstance(item, yaml.MappingNode):
            value = [node for pair in value for node in pair]
        if isinstance(value, list | dict | str):
            size += len(value)
        if isinstance(value, list | dict):
            if depth == MAX_SPEC_DEPTH:
                raise OverLimit(f"it is nested too deeply, over the limit of {MAX_SPEC_DEPTH} levels")
            pending += [(member, depth + 1) for member in (value.values() if isinstance(value, dict) else value)]
        if size > MAX_SPEC_BYTES:
            raise OverLimit("with its aliases written out, it is over the limit of 1 MiB")


def unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A dictionary of the pairs, where parsers would let the last of two equal keys win in silence."""
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"the key {key!r} appears twice")
        mapping[key] = value
    return mapping


def read_settings(path: Path) -> dict[str, Any]:
    """The keys of a YAML or JSON file, unchecked."""
    with reading(path, "a spec in YAML or JSON", MAX_SPEC_BYTES):
        if path.suffix.lower() == ".json":
            settings = json.loads(path.read_bytes(), object_pairs_hook=unique_keys)
            _require_small(settings)
        else:
            settings = yaml.load(path.read_bytes(), _Loader)
        if not isinstance(settings, dict):
            raise ValueError("it has no `key: value` entries")
    settings.pop("provenance", None)  # Lets a run's spec.json serve as a spec.
    settings.pop("versions", None)
    return settings


def fields(group: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every key of a group by its dotted name, subgroups and their members included."""
    for name, field in group.model_fields.items():
        yield prefix + name, field
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from fields(field.annotation, f"{prefix}{name}.")


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names."""
    flat = {}
    for key, value in settings.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value})
    return flat


def make_spec(spec_type: type[Spec], settings: dict[str, Any], overrides: list[str], source: object) -> Spec:
    """Apply `KEY=VALUE` overrides to settings and check the result. `source` names them in errors."""
    _require_listed_keys(spec_type)
    settings = dict(settings)
    for override in overrides:
        key, value = _parse_override(spec_type, override)
        if value is not None and key in ("steps", "epochs"):
            settings.update(steps=None, epochs=None)
        _assign(spec_type, settings, key.split("."), value)
    try:
        spec = spec_type.model_validate(settings)
    except ValidationError as error:
        problem = error.errors()[0]
        key = ".".join(str(part) for part in problem["loc"])
        was_set = any(key.startswith(override.partition("=")[0].strip()) for override in overrides)
        where = "--set" if was_set else source
        if problem["type"] == "extra_forbidden":
            raise UserError(f"{where}: {_unknown_key(spec_type, key)}") from None
        advice = problem["msg"].removeprefix("Value error, ")
        found = "" if isinstance(problem["input"], dict) else f" is {reprlib.repr(problem['input'])}"
        raise UserError(f"{where}: {key}{found}: {advice}." if key else f"{where}: {advice}.") from None
    for key, value in flatten(spec.model_dump(exclude={"seed", "split_seed"})).items():
        if _is_huge(value):
            raise UserError(f"{key} is {reprlib.repr(value)}, and no number may be over {MAX_NUMBER:.1e}. Lower it.")
    return spec


def _require_listed_keys(spec_type: type[RunSpec]) -> None:
    """A misspelt name in these lists would leave its key unguarded."""
    known = dict(fields(spec_type))
    for name in ("model_keys", "input_keys", "start_keys"):
        for key in getattr(spec_type, name):
            if key not in known:
                raise UserError(f"The recipe's {name}: {_unknown_key(spec_type, key)}")


def _is_huge(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(map(_is_huge, value))
    return isinstance(value, int | float) and abs(value) > MAX_NUMBER


def is_among(key: str, keys: Iterable[str]) -> bool:
    """Whether a dotted key is one of `keys`, or in a group that is."""
    return any(key == other or key.startswith(f"{other}.") for other in keys)


def _parse_override(spec_type: type[Settings], override: str) -> tuple[str, Any]:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals:
        raise UserError(f"--set {override}: expected KEY=VALUE.")
    field = dict(fields(spec_type)).get(key)
    if field is None:
        raise UserError(f"--set: {_unknown_key(spec_type, key)}")
    if text.lower() in ("", "null", "none") and NoneType in get_args(field.annotation):
        return key, None
    of_names = field.annotation == tuple[str, ...]
    if of_names and not re.search(r"^\[|,", text):
        return key, [] if text.lower() in ("", "null") else [text]
    if not of_names and {str, Location} & {field.annotation, *get_args(field.annotation)}:
        return key, text  # A folder may well be called 010, or have a # in its name.
    try:
        listed = f"[{text}]" if "," in text and text[0] not in "[{" else text
        return key, yaml.load(listed, yaml.BaseLoader if of_names else _Loader)  # The first leaves all values text.
    except (yaml.YAMLError, ValueError, TypeError, RecursionError):
        raise UserError(f"--set {key}: cannot read {reprlib.repr(text)}. Write a list as [1, 2, 3].") from None


def _assign(group: Any, settings: dict[str, Any], path: list[str], value: Any) -> None:
    name, *rest = path
    if rest:
        field = group.model_fields[name]
        current = settings.get(name, field.default)
        if not isinstance(current, dict):  # A default, or shorthand such as a bare learning rate.
            try:
                current = field.annotation.model_validate(current).model_dump()
            except ValidationError:
                return  # Reported with the rest of the spec.
        settings[name] = dict(current)
        _assign(field.annotation, settings[name], rest, value)
    else:
        settings[name] = value


def _unknown_key(spec_type: type[Settings], key: str) -> str:
    known = [name for name, _ in fields(spec_type)]
    nested = [name for name in known if name.endswith(f".{key}")]
    nearest = nested or difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.5)
    return f"unknown key {key!r}. " + (f"Did you mean {nearest[0]!r}?" if nearest else "--help lists the keys.")


def describe(spec_type: type[RunSpec]) -> str:
    """Every key with its default and meaning, for `--help`."""
    defaults = {"format": "original"} | flatten(spec_type().model_dump(mode="json"))
    lines = []
    for key, field in fields(spec_type):
        lines.append(f"  {key} = {json.dumps(defaults[key])}" if key in defaults else f"  {key}")
        lines += [f"      {line}" for line in (field.description or "").splitlines()]
    return "\n".join(lines)
