"""How each ATen operator lowers. Importing a module registers its rules."""

from fxpasses.fusion.rules import embeddings, gathers, movement, pointwise, pooling, reductions, views

__all__ = ["embeddings", "gathers", "movement", "pointwise", "pooling", "reductions", "views"]
