"""The server of forking.py. Its standard input is a socket, on which it is asked for forks."""

import atexit
import fcntl
import gc
import importlib
import os
import pickle
import socket
import sys
import tempfile
import threading
import time
import traceback
from itertools import takewhile
from pathlib import Path
from types import ModuleType

import numpy as np
import torch
from tqdm import tqdm

from rightnet import ppo, ppo_lstm

WARM_UP = "--num-envs 2 --num-steps 4 --num-minibatches 2 --hidden-dim 8 --total-timesteps 16 --device cpu --threads 1"


def load():
    """Tiny runs import what any run does, and load Numba's kernels. They register no task."""
    tqdm.monitor_interval = 0  # a fork would lose that thread
    tqdm.set_lock(threading.RLock())  # the forks would share its own, and one may be killed while it holds that
    for script in (ppo, ppo_lstm):
        with tempfile.TemporaryDirectory() as folder:
            script.main([*WARM_UP.split(), "--run-dir", folder])


def serve():
    """Returns in each fork, with its request and its files."""
    with socket.socket(fileno=os.dup(0)) as line:
        while True:
            message, descriptors, _, _ = socket.recv_fds(line, 2**20, 64)
            if not message:
                os._exit(0)
            if (middle := os.fork()) == 0:
                request = pickle.loads(message)
                become_orphan()
                join_group(request)
                line.send(str(os.getpid()).encode())
                return request, descriptors
            os.waitpid(middle, 0)
            for descriptor in descriptors:
                os.close(descriptor)


def become_orphan():
    parent = os.getpid()
    if os.fork():
        os._exit(0)
    while os.getppid() == parent:
        time.sleep(0.001)


def join_group(request):
    if request["new_session"]:
        os.setsid()
    elif request["process_group"] >= 0:
        os.setpgid(0, request["process_group"])


def take_files(numbers, descriptors):
    spares = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, max(numbers) + 1) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for number, spare in zip(numbers, spares):
        os.dup2(spare, number)
        os.close(spare)


def open_streams():
    encoding = os.environ.get("PYTHONIOENCODING")
    sys.stdin = open(0, encoding=encoding, closefd=False)  # noqa: SIM115
    sys.stdout = open(1, "w", 1 if os.environ.get("PYTHONUNBUFFERED") else -1, encoding, closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, encoding, "backslashreplace", closefd=False)  # noqa: SIM115


def run_as_main(words, libraries):
    """What `python *words` does."""
    options = list(takewhile(lambda word: word in ("-B", "-P"), words))
    sys.argv = words[len(options) :]
    main = sys.modules["__main__"] = ModuleType("__main__")
    if sys.argv[0] == "-c":
        home = ""
        code = compile(sys.argv.pop(1), "<string>", "exec")
    else:
        main.__file__ = os.path.abspath(sys.argv[0])
        home = os.path.dirname(main.__file__)
        code = compile(Path(main.__file__).read_bytes(), main.__file__, "exec")
    named = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:] = [*([] if "-P" in options else [home]), *dict.fromkeys(map(os.path.abspath, named)), *libraries]
    importlib.invalidate_caches()
    exec(code, vars(main))


def status_of(program, *arguments):
    try:
        program(*arguments)
    except SystemExit as ending:
        if ending.code is None or isinstance(ending.code, int):
            return ending.code or 0
        print(ending.code, file=sys.stderr)
        return 1
    except BaseException as error:
        traceback.print_exc()
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def end(status):
    """As Python does, but for taking the modules apart, which would cost more than a tiny run."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            status = 120
    os._exit(status)


def main():
    named = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    libraries = [folder for folder in sys.path[1:] if folder not in named]
    load()
    gc.freeze()  # or each fork would copy the pages that the collector touches
    sys.stdout.flush()

    request, descriptors = serve()
    take_files(request["numbers"], descriptors)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    open_streams()
    np.random.seed()
    torch.manual_seed(np.random.randint(2**31))
    end(status_of(run_as_main, request["words"], libraries))


if __name__ == "__main__":
    main()
