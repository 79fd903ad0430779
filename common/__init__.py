"""What should never differ between recipes."""

import sys

from common.aliases import OldPaths

sys.meta_path.insert(
    0,
    OldPaths(
        moved={
            "common.clock": "common.compat.clock",
            "common.logbook": "common.compat.logbook",
            "common.meshing": "common.compat.meshing",
            "common.pictures": "common.report.pictures",
            "common.turntable": "common.report.turntable",
        },
        lost_names={
            "common.batches": ("common.compat.batches",),
            "common.checkpoints": ("common.compat.checkpoints",),
            "common.report": ("common.report.page",),
            "common.run": ("common.changes",),
        },
    ),
)
