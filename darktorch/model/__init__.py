"""The network as torch modules: tensors in, tensors out."""
