"""What `%config GpuMem` can change."""

from traitlets import Bool, Float, Int
from traitlets.config import Configurable


class GpuMem(Configurable):
    """The settings of jupyter-gpumem."""

    footers = Bool(True, help="Show a line under each cell that changed GPU memory.").tag(
        config=True
    )
    warnings = Bool(True, help="Show warnings, and the diagnosis of GPU errors.").tag(config=True)
    history_length = Int(2000, min=1, help="How many cells to keep a record of.").tag(config=True)
    park_after_minutes = Float(
        0.0, min=0.0, help="Park the kernel when it has been idle for this long. 0 is never."
    ).tag(config=True)
