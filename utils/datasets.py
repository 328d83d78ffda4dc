from darktorch.classic import LoadImagesAndLabels

__all__ = ["LoadImagesAndLabels"]
