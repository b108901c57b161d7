"""Telling a user how to get an optional part."""

import shlex


def install_hint(extra: str) -> str:
    """A sentence that names the extra's own libraries, since rlpipe is in no package index."""
    from importlib.metadata import requires

    marker = f'; extra == "{extra}"'
    listed = [line for line in requires("rlpipe") or () if line.endswith(marker)]
    libraries = [line.removesuffix(marker) for line in listed] or [f".[{extra}]"]
    return f"Install the `{extra}` extra with: pip install {shlex.join(libraries)}"
