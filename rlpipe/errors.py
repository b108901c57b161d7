"""The failures that rlpipe can explain. Any other exception is a bug and keeps its traceback."""


class RlpipeError(Exception):
    """A failure whose message names the cause and the way out."""


class InputError(RlpipeError):
    """The pipeline file, a log or an argument is wrong, so trying again cannot help."""


class StoreError(RlpipeError):
    """The store cannot be read or written, or something in it is damaged."""


class EnvError(RlpipeError):
    """The environment raised, hung or died."""


class DivergenceError(RlpipeError):
    """Training met a value that is not finite. The same run would meet it again."""


class StoppedError(RlpipeError):
    """A signal stopped a stage after its checkpoint. Running again resumes it."""
