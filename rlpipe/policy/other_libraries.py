"""Naming another library's checkpoint by its first bytes and its list of files.

Such files hold pickles, which run code as they are read. So nothing in them is ever loaded.
"""

import zipfile
from contextlib import suppress
from pathlib import Path

_PICKLE = tuple(b"\x80" + bytes([protocol]) for protocol in range(2, 6))
_SB3 = """from stable_baselines3 import SAC  # or the class that you trained
model = SAC.load({path!r}, device="cpu")
def act(observation):
    return model.predict(observation, deterministic=True)[0]"""
_D3RLPY = """import d3rlpy
model = d3rlpy.load_learnable({path!r})
def act(observation):
    return model.predict(observation[None])[0]"""
_TORCH = """import torch
model = torch.load({path!r}, weights_only=False)  # or load its weights into your network
@torch.no_grad()
def act(observation):
    return model(torch.tensor(observation)[None])[0].numpy()"""
_ANY = """import pickle, pathlib
model = pickle.loads(pathlib.Path({path!r}).read_bytes())
def act(observation):
    return model(observation)  # or however it acts"""


def explanation(file: Path) -> str | None:
    """What the file is and how to use it, if it is another library's."""
    start, names = b"", []
    with suppress(zipfile.BadZipFile, OSError, ValueError), file.open("rb") as opened:
        start = opened.read(256)
        names = zipfile.ZipFile(opened).namelist()
    if start.startswith(_PICKLE) and start[8:9] != b"{":  # Else that is a header's length.
        is_d3rlpy = b"torch" in start and b"data.pkl" in start
        what, lines = ("a d3rlpy model", _D3RLPY) if is_d3rlpy else ("a pickle", _ANY)
    elif "policy.pth" in names:
        what, lines = "a Stable-Baselines3 model", _SB3
    elif any(name.endswith("/data.pkl") for name in names):
        what, lines = "a PyTorch file", _TORCH
    else:
        return None
    indented = "    " + lines.format(path=str(file.absolute())).replace("\n", "\n    ")
    return (
        f"{file} is {what}, and not an rlpipe checkpoint. Reading it could run any code, so "
        "rlpipe does not. If you trust it, put these lines in my_policy.py beside the pipeline "
        f"file, and name `my_policy:act` in its place:\n{indented}"
    )
