from darktorch.classic import build_targets, compute_loss, non_max_suppression

__all__ = ["build_targets", "compute_loss", "non_max_suppression"]
