"""FX to regions: the operator table, lowering to a small IR, and the partitioner."""

from fxpasses.fusion.decompositions import DECOMPOSITIONS
from fxpasses.fusion.joint import prepare_joint
from fxpasses.fusion.partitioner import partition
from fxpasses.fusion.schedule import Call, Kernel, Schedule
from fxpasses.fusion.support import is_fusible

__all__ = ["DECOMPOSITIONS", "Call", "Kernel", "Schedule", "is_fusible", "partition", "prepare_joint"]
