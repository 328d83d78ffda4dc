from darktorch.classic import parse_data_cfg, parse_model_cfg

__all__ = ["parse_data_cfg", "parse_model_cfg"]
