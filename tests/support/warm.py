"""A stand-in for the interpreter, whose processes are forks of one that has the slow imports.

torch and Prefect take ten seconds to import, in each of the dozens of processes that tests start.
The stand-in hands its arguments, environment and descriptors to a fork, passes signals on, and ends
as the fork does. When it is killed, so is the fork. Tests of what a process imports, or that look
at a process by its id, need the real interpreter.
"""

import atexit
import ctypes
import fcntl
import gc
import importlib
import marshal
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

PYTHON = sys.executable
"""The real interpreter."""
_RUNNING = pytest.StashKey()
PRELOADED = (
    *("rlpipe.stages.learn", "rlpipe.cli.app", "rlpipe.ingest.convert", "rlpipe.flows.sweep"),
    *("chardet", "h5py", "jinja2", "onnxruntime", "pandas", "s3fs", "scipy.special"),
    *("prefect.runner", "prefect.task_engine", "prefect.workers.process", "pydantic.v1"),
)
_STAND_IN = """\
import _signal, _socket, array, marshal, os, sys
held = [n for n in range(1024) if os.path.exists(f"/dev/fd/{n}")]
line = _socket.socket(_socket.AF_UNIX)
line.connect(os.path.dirname(sys.argv[0]) + "/socket")
line.sendmsg([b"."], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, array.array("i", held))])
stream = open(line.fileno(), "r+b", 0, closefd=False)
marshal.dump((held, sys.argv, dict(os.environ), os.getcwd(), os.getpid()), stream)
fork = marshal.load(stream)
for number in held:
    os.close(number)
for number in (_signal.SIGINT, _signal.SIGTERM, _signal.SIGHUP):
    _signal.signal(number, lambda number, _: os.kill(fork, number))
if (status := marshal.load(stream)) < 0:
    if -status != _signal.SIGKILL:
        _signal.signal(-status, _signal.SIG_DFL)
    os.kill(os.getpid(), -status)
os._exit(status)
"""


@pytest.fixture(scope="module")
def warm(pytestconfig):
    """Import it by name. `sys.executable` is the stand-in for the rest of the module."""
    if _RUNNING not in pytestconfig.stash:
        stack = ExitStack()
        pytestconfig.add_cleanup(stack.close)
        pytestconfig.stash[_RUNNING] = stack.enter_context(_interpreter())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", pytestconfig.stash[_RUNNING])
        yield


@contextmanager
def _interpreter():
    with tempfile.TemporaryDirectory(prefix="warm-") as folder, socket.socket(socket.AF_UNIX) as s:
        python = Path(folder, "python")
        python.write_text(f"#!{os.path.realpath(sys.executable)} -IS\n{_STAND_IN}")
        python.chmod(0o700)
        s.bind(f"{folder}/socket")
        s.listen()
        kept = {k: v for k, v in os.environ.items() if not k.startswith("PREFECT_")}
        with subprocess.Popen(
            [sys.executable, "-P", __file__, str(s.fileno())],
            env=kept | {"PREFECT_HOME": folder},
            stdin=subprocess.PIPE,
            pass_fds=[s.fileno()],
            start_new_session=True,
        ):
            s.close()
            yield str(python)


def stand_ins():
    """The stand-in of each fork that is running, by their process ids."""
    found = {}
    for link in Path(sys.executable).with_name("forks").glob("*"):
        with suppress(FileNotFoundError):
            found[int(link.name)] = int(link.readlink().name)
    return found


def _serve(listener):
    """Returns only in a fork, with that fork's request."""
    gc.disable()
    for name in PRELOADED:
        importlib.import_module(name)
    gc.freeze()
    forks, links = {}, Path(listener.getsockname()).with_name("forks")
    links.mkdir()
    while True:
        ready = select.select([0, listener, *forks.values()], [], [], 0.02 if forks else None)[0]
        for pid, line in list(forks.items()):
            if is_dead := line in ready or 0 in ready:
                os.kill(pid, signal.SIGKILL)
            ended, status = os.waitpid(pid, 0 if is_dead else os.WNOHANG)
            if ended:
                (links / str(pid)).unlink()
                with forks.pop(pid), suppress(OSError):
                    line.send(marshal.dumps(os.waitstatus_to_exitcode(status)))
        if 0 in ready:
            os._exit(0)
        if listener in ready:
            line = listener.accept()[0]
            try:
                descriptors = socket.recv_fds(line, 1, 250)[1]
                with line.makefile("rb") as stream:
                    request = marshal.load(stream)
            except (EOFError, OSError):
                continue
            if (pid := os.fork()) == 0:
                for each in (listener, line, *forks.values()):
                    each.close()
                return descriptors, *request
            forks[pid] = line
            (links / str(pid)).symlink_to(str(request[-1]))
            with suppress(OSError):
                line.send(marshal.dumps(pid))
            for descriptor in descriptors:
                os.close(descriptor)


def _become(descriptors, numbers, arguments, environment, folder, stand_in):
    os.setsid()
    network = Path(f"/proc/{stand_in}/ns/net")
    if network.exists() and not network.samefile("/proc/self/ns/net"):  # under `ip netns exec`
        with network.open() as file:
            assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0
    apart = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for descriptor, number in zip(apart, numbers, strict=True):
        os.dup2(descriptor, number)
        os.close(descriptor)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    gc.enable()
    gc.set_threshold(20_000)

    import prefect.context

    prefect.context.GLOBAL_SETTINGS_CONTEXT = prefect.context.root_settings_context()

    sys.executable, option, *rest = arguments
    if option == "-u":
        option, *rest = rest
    sys.path[:0] = [folder, *filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))]
    sys.argv = [option, *rest[option in ("-m", "-c") :]]
    if option == "-m":
        sys.modules.pop(rest[0], None)
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif option == "-c":
        exec(rest[0], {"__name__": "__main__"})
    else:
        runpy.run_path(option, run_name="__main__")


def _main():
    request, status = _serve(socket.socket(fileno=int(sys.argv[1]))), 0
    try:
        _become(*request)
    except SystemExit as error:
        status = error.code or 0
    except BaseException:
        status = traceback.format_exc()
    if not isinstance(status, int):
        print(status, file=sys.stderr)
    # As the interpreter ends, without the second that it takes to tear down torch.
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    os._exit(status if isinstance(status, int) else 1)


if __name__ == "__main__":
    _main()
