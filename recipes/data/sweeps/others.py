"""Another method's flows, named and laid out as `predict` writes its own."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from common.errors import UserError, some
from recipes.data.sweeps.collection import Pairs
from recipes.data.sweeps.pairs import MAX_POINTS
from recipes.io.clouds import read_rows
from recipes.io.inputs import list_inputs
from recipes.io.naming import short_names
from recipes.models.flow.pair import Pair


class GivenFlows(Pairs):
    """The same pairs with those flows in place of the labels, so that a draw gives the same points of both."""

    def __init__(self, pairs: Pairs, inputs: list[Path]) -> None:
        super().__init__(pairs.entries, pairs.spec, posed=pairs.posed)
        if dataset := next((x.dataset for x in self.entries if x.dataset), None):
            raise UserError(f"--input: {dataset} is cropped as it is read, so no file's rows fit it. Use plain pairs.")
        found = list_inputs(inputs, (".npy",))
        by_stem = {path.stem.casefold(): path for path in found}
        stems = short_names([str(x.files[0].absolute().with_suffix("")) for x in self.entries])
        if missing := [f"{stem}.npy" for stem in stems if stem.casefold() not in by_stem]:
            raise UserError(f"--input has no flow for {len(missing)} of the {len(stems)} pairs: {some(missing)}.")
        if len(by_stem) < len(set(found)):
            raise UserError("--input has several flows of one name. Give the folder of one method.")
        self.files = [by_stem[stem.casefold()] for stem in stems]
        self.check(labelled=True)

    def read(self, index: int, labelled: bool = False) -> Pair:
        entry = self.entries[index]
        file = self.files[index]
        pair = self._as_given(entry)
        flow = read_rows(file, MAX_POINTS)
        if len(flow) != len(pair.source):
            raise UserError(f"{file} has {len(flow)} rows, and {entry.files[0]} has {len(pair.source)}. Give one each.")
        finite = pair.finite
        if not np.isfinite(flow[finite[0]]).all():  # Scoring the others alone would reward a method for its failures.
            raise UserError(f"{file} has no finite flow for some of the points of {entry.files[0]}.")
        given = self._in_model_axes(replace(pair, flow=flow), entry)
        return given if all(flags.all() for flags in finite) else given.rows(*finite)
