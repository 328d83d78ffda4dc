"""The classic import names. docs/migrating.md describes them."""

from darktorch.model.darknet import Darknet
from darktorch.weights.darknet_file import load_darknet_weights, save_weights

__all__ = ["Darknet", "load_darknet_weights", "save_weights"]
