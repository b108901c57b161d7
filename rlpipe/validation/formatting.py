from rlpipe.text import change, number, percent

__all__ = ["change", "number", "percent"]
