"""Start Python programs in milliseconds, as forks of a server that has loaded torch, Gymnasium and rightnet.

`Popen` and `run` take what subprocess's do. The fixture `forked_children` has the code under test use them too.
A fork is a real child of this process, with the streams, folder, variables and session that were asked for.

Use subprocess itself where a fresh interpreter is the point: for what is imported and in which order, for variables
that are read at an import, and for another checkout or install. Other commands, and all off Linux, start as usual.
"""

import atexit
import ctypes
import os
import pickle
import socket
import subprocess
import sys
from functools import cache
from multiprocessing.util import spawnv_passfds
from pathlib import Path
from subprocess import Popen as FreshPopen
from unittest.mock import patch

SERVER = Path(__file__).with_name("fork_server.py")
VARIABLES = dict(os.environ)  # before a test has changed any
PR_SET_CHILD_SUBREAPER = 36


@cache
def server():
    """The line to it. It ends when that closes."""
    line, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with far_end:
        process = FreshPopen([sys.executable, SERVER], stdin=far_end, stdout=subprocess.DEVNULL, env=VARIABLES)
    atexit.register(process.wait)
    atexit.register(line.close)
    return line


def can_fork(command):
    if sys.platform != "linux" or not isinstance(command, (list, tuple)) or os.fsdecode(command[0]) != sys.executable:
        return False
    words = [word for word in map(os.fsdecode, command[1:]) if word not in ("-B", "-P")]
    return bool(words) and (words[0] == "-c" or not words[0].startswith("-"))


def fork(command, descriptors, cwd=None, env=None, new_session=False, process_group=-1):
    """Returns the child's id. `descriptors` maps the number of each of its files to ours."""
    request = {
        "words": [os.fsdecode(word) for word in command[1:]],
        "numbers": list(descriptors),
        "cwd": os.path.abspath(cwd or "."),
        "env": dict(os.environ if env is None else env),
        "new_session": new_session,
        "process_group": process_group,
    }
    line = server()
    prctl = ctypes.CDLL(None).prctl
    prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # the server orphans the fork, and so this process adopts it
    try:
        socket.send_fds(line, [pickle.dumps(request)], list(descriptors.values()))
        return int(line.recv(32))
    finally:
        prctl(PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


class Popen(FreshPopen):
    def _execute_child(self, command, *settings):
        _, preexec_fn, _, pass_fds, cwd, env, _, _, shell, *pipes = settings[:15]
        if shell or preexec_fn or not can_fork(command):
            return super()._execute_child(command, *settings)
        streams = (pipes[0], pipes[3], pipes[5])  # the child's ends, each -1 if it is to have ours
        descriptors = {number: number if end == -1 else end for number, end in enumerate(streams)}
        descriptors |= {number: number for number in pass_fds}
        self.pid = fork(command, descriptors, cwd, env, *settings[-2:])
        self._child_created = True
        return self._close_pipe_fds(*pipes)


def run(command, **options):
    with patch("subprocess.Popen", Popen):
        return subprocess.run(command, **options)


def spawn_for_multiprocessing(path, command, pass_fds):
    """In place of multiprocessing.util.spawnv_passfds."""
    if "--multiprocessing-fork" not in command:  # its resource tracker
        return spawnv_passfds(path, command, pass_fds)
    return fork(command, {number: number for number in (0, 1, 2, *pass_fds)})
