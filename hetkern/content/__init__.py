"""Content items for HetGNN, from a graph's edges and whatever features it has."""

from hetkern.content.averages import neighbour_mean, spread
from hetkern.content.deepwalk import deepwalk
from hetkern.content.features import FeatureMap
from hetkern.content.recipe import ContentRecipe

__all__ = ["ContentRecipe", "FeatureMap", "deepwalk", "neighbour_mean", "spread"]
