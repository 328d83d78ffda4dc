"""The commands. This is the only package that prints, exits or sets process-wide state."""
