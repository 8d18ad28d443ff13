"""How each ATen operator lowers. Importing a module registers its rules."""

from fxpasses.fusion.rules import gathers, movement, pointwise, pooling, reductions, views

__all__ = ["gathers", "movement", "pointwise", "pooling", "reductions", "views"]
