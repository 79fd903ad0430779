"""Long work on many items, shared among the processes, that continues after a stop."""

import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

import safetensors.torch
import torch
from torch import Tensor, nn

from common import draws
from common.console import log, progress
from common.errors import UserError
from common.files import write_bytes
from common.run import Run
from common.serialization import pack, to_safetensors, unpack

Result = TypeVar("Result")


class Results(Generic[Result]):
    """Each item's result goes to disk as it ends, and is kept until the command succeeds.

        results = Results(run, "Evaluating", names, model)
        for name in results.remaining():
            results[name] = ...  # Tensors, arrays, numbers, text, and collections or `dataclasses` of them.
        by_name = results.gather()

    It is taken over only by the same command, recipe, sources and weights, and if the item's files are as it left them.
    """

    def __init__(
        self,
        run: Run,
        title: str,
        names: Sequence[str],
        model: nn.Module | None,
        sources: Iterable[Path] = (),
        dataclasses: Sequence[type] = (),
        lasting: bool = True,
        share: Sequence[str] | None = None,
    ) -> None:
        """`sources` are the files that the results are made from. Results that are not `lasting` stay in memory.

        `share` names this process's items, where they cannot be dealt out in turn.
        """
        self._share = run.share(list(names)) if share is None else share
        self._held: dict[str, Result] | None = None if lasting else {}
        self.run = run
        self.title = title
        self.names = list(names)
        self.dataclasses = dataclasses
        weights = zlib.crc32(to_safetensors(model.state_dict())) if model and lasting else 0
        stamps = [(x.stat().st_size, x.stat().st_mtime_ns) for x in sources if x.exists()]
        self._folder = (
            run.scratch() if lasting else run.outputs.records
        ) / f"{draws.key(title, weights, repr(stamps), *names):x}"
        self._first_file = 0
        self.to_do = [name for name in self._share if self._read(name, check_files=True) is None]
        """This process's items that have no result yet."""

    def remaining(self) -> Iterator[str]:
        """`to_do`, with a progress bar."""
        count = len(self._share)
        if done := count - len(self.to_do):
            log.info(f"{self.title}: {done} of {count} were done before this command was stopped.")
        with progress(self.title, count, done, self.run.is_main and self._held is None) as advance:
            for name in self.to_do:
                self._first_file = len(self.run.outputs.written)
                yield name
                advance(name)

    def __setitem__(self, name: str, result: Result) -> None:
        if self._held is not None:
            self._held[name] = result
            return
        tensors = dict[str, Tensor]()
        entry = {"result": pack(result, tensors, name), "files": self.run.outputs.written[self._first_file :]}
        tensors["entry"] = torch.frombuffer(bytearray(json.dumps(entry).encode()), dtype=torch.uint8)
        write_bytes(self._folder / f"{draws.key(name):x}", to_safetensors(tensors))

    def __getitem__(self, name: str) -> Result:
        if (found := self._read(name)) is None:
            raise UserError(
                f"The result for {name} is missing from {self._folder}. All processes must see that folder."
            )
        return found[0]

    def in_order(self) -> Iterator[Result]:
        """On all processes: wait for the others. The results are then read one by one."""
        if self._held is not None:
            return map(self.run.gather(self._held).__getitem__, self.names)
        self.run.accelerator.wait_for_everyone()
        return map(self.__getitem__, self.names)

    def gather(self) -> dict[str, Result]:
        return dict(zip(self.names, self.in_order(), strict=True))

    def _read(self, name: str, check_files: bool = False) -> tuple[Any] | None:
        with suppress(OSError, safetensors.SafetensorError):
            tensors = safetensors.torch.load((self._folder / f"{draws.key(name):x}").read_bytes())
            entry = json.loads(tensors["entry"].numpy().tobytes())
            if not check_files or self.run.outputs.are_intact(entry["files"]):
                return (unpack(entry["result"], tensors, self.dataclasses),)
        return None
