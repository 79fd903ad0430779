"""An archive of flows for Argoverse 2's scene flow leaderboard."""

import io
from pathlib import Path
from zipfile import ZipFile, ZipInfo

import numpy as np

from common.errors import UserError, some
from common.files import atomic
from common.ownership import require_writable
from recipes.data.sweeps.argoverse import masked_names, name_of, read_mask
from recipes.data.sweeps.pairs import FLOW_COLUMNS
from recipes.outputs.flows import FlowFiles


class Submission:
    def __init__(self, path: Path, masks: Path | None, flows: FlowFiles) -> None:
        """It is refused now if it could not be complete."""
        if masks is None:
            raise UserError(f"--output {path} is for Argoverse 2's leaderboard. Name its masks with --set masks=FILE.")
        self.path = path
        self.masks = masks
        self.flows = flows
        self._indices = {name_of(sweep): index for index, sweep in enumerate(flows.sweeps)}
        if missing := [name for name in masked_names(masks) if name not in self._indices]:
            raise UserError(f"{masks} asks for the flow of {some(missing, 3)}, and --input has no such pair.")
        require_writable(path)

    def write(self) -> None:
        import pyarrow as pa
        from pyarrow import feather

        with atomic(self.path) as file, ZipFile(file, "w") as archive:
            for name in masked_names(self.masks):
                flow = np.load(self.flows.path(index := self._indices[name]))
                mask = read_mask(self.masks, self.flows.sweeps[index], len(flow))
                columns = dict(zip(FLOW_COLUMNS, flow[mask].astype(np.float16).T.copy(), strict=True))
                with np.load(self.flows.scene_path(index)) as scene:
                    feather.write_feather(
                        pa.table(columns | {"is_dynamic": scene["moving"][mask]}), rows := io.BytesIO()
                    )
                archive.writestr(ZipInfo(name), rows.getvalue())
