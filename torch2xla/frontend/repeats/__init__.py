"""Has Dynamo read the Python of a repeated block once.

The first call of a block is recorded: its nodes, its guards and its result. For a block that is
known to do the same, these are copied. Dynamo thus ends with the graph and the guards that it
would have found by itself. Wherever that is in doubt, it reads the block as usual.
"""

from torch2xla.frontend.repeats.watcher import blocks_read_once

__all__ = ["blocks_read_once"]
