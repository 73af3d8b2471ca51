"""Forks workers from a process that has done their imports. See base/fork_server.h.

The server itself imports nothing. It forks templates, each of which imports more than its parent
and then serves requests in the same way: one for PyTorch, which all targets share, and one for the
current target. A template never calls the kernel, so each worker starts with fresh state.
"""

import ctypes
import fcntl
import importlib
import os
import select
import signal
import socket
import struct
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from attncheck import worker
from attncheck.preloading import imports_torch_first, list_preloaders

REQUEST_DESCRIPTOR = 3
MAX_REQUEST_BYTES = 1 << 18
MAX_DESCRIPTORS = 8
# The interpreter, -u, -c, the script and the package's directory precede the worker's arguments.
FIRST_WORKER_ARGUMENT = 5
PR_SET_PDEATHSIG = 1
PR_SET_CHILD_SUBREAPER = 36
PID = struct.Struct("i")


@dataclass(frozen=True)
class Request:
    message: bytes
    descriptors: list[int]  # the worker's output, and then its descriptors 3, 4 and so on

    def list_arguments(self) -> list[str]:
        return [os.fsdecode(part) for part in self.message.split(b"\0")][FIRST_WORKER_ARGUMENT:]

    def close_descriptors(self) -> None:
        for descriptor in self.descriptors:
            os.close(descriptor)


# Returns the PID of a new worker, or 0 to have the supervisor start a new interpreter.
RequestHandler = Callable[[Request], int]


def set_process_option(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value), 0, 0, 0)


def remove_openmp_registration(pid: int) -> None:
    """LLVM's OpenMP runtime creates this file at a fork, and removes it only at a normal exit."""
    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{pid}_{os.getuid()}").unlink(missing_ok=True)


def fork_orphan(supervisor_pid: int) -> int:
    """Forks a process that is reparented to the supervisor. Returns 0 in it, as os.fork does."""
    read_end, write_end = os.pipe()
    if intermediate_pid := os.fork():
        os.close(write_end)
        os.waitpid(intermediate_pid, 0)
        remove_openmp_registration(intermediate_pid)
        with open(read_end, "rb") as pipe:
            return int(pipe.read(16))
    intermediate_pid = os.getpid()
    if orphan_pid := os.fork():
        os.write(write_end, b"%16d" % orphan_pid)
        os._exit(0)
    os.close(read_end)
    os.close(write_end)
    while os.getppid() == intermediate_pid:
        time.sleep(0.0002)
    os.setpgid(0, 0)
    set_process_option(PR_SET_PDEATHSIG, signal.SIGKILL)
    set_process_option(PR_SET_CHILD_SUBREAPER, 1)
    if os.getppid() != supervisor_pid:
        os._exit(1)
    return 0


def install_descriptors(output: int, descriptors: list[int]) -> None:
    """Makes `output` the standard output and error, and `descriptors` 3, 4 and so on."""
    sources = [output, output, *descriptors]
    copies = [fcntl.fcntl(source, fcntl.F_DUPFD, len(sources) + 1) for source in sources]
    for source in set(sources):
        os.close(source)
    for destination, copy in enumerate(copies, start=1):
        os.dup2(copy, destination)
        os.close(copy)


class Template:
    """A child process that runs `preload` and, if that returns True, serves requests."""

    def __init__(
        self,
        server: "Server",
        request: Request,
        preload: Callable[[], bool],
        handle_request: RequestHandler,
    ) -> None:
        self._connection, child_connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        server.connections.append(self._connection)
        self._pid = os.fork()
        if self._pid == 0:
            try:
                set_process_option(PR_SET_PDEATHSIG, signal.SIGKILL)
                # A copy of a worker's socket would hide that worker's exit from the supervisor.
                request.close_descriptors()
                server.close_connections()
                if preload():
                    child_connection.send(b"ready")
                    server.serve_requests(child_connection, handle_request)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        child_connection.close()
        self.is_ready = self._receive_reply() != b""

    def _receive_reply(self) -> bytes:
        """Returns b"" if the template exits, even if a process that it started has its socket."""
        while not select.select([self._connection], [], [], 0.1)[0]:
            if os.waitid(os.P_PID, self._pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                return b""
        return self._connection.recv(MAX_REQUEST_BYTES)

    def forward_request(self, request: Request) -> int:
        try:
            socket.send_fds(self._connection, [request.message], request.descriptors)
            return int(PID.unpack(self._receive_reply())[0])
        except (OSError, struct.error):
            return 0

    def terminate(self) -> None:
        self._connection.close()
        os.kill(self._pid, signal.SIGKILL)
        os.waitpid(self._pid, 0)
        remove_openmp_registration(self._pid)


class Server:
    """The state of the server process, which each template inherits."""

    def __init__(self) -> None:
        self.connections: list[socket.socket] = []
        self._supervisor_pid = os.getppid()
        self._torch_template: Template | None = None
        self._target_template: Template | None = None
        self._target: worker.WorkerArguments | None = None

    def close_connections(self) -> None:
        while self.connections:
            self.connections.pop().close()
        self._torch_template = self._target_template = self._target = None

    def serve_requests(self, connection: socket.socket, handle_request: RequestHandler) -> NoReturn:
        self.connections.append(connection)
        while True:
            request = Request(*socket.recv_fds(connection, MAX_REQUEST_BYTES, MAX_DESCRIPTORS)[:2])
            if not request.message:
                os._exit(0)
            pid = handle_request(request)
            request.close_descriptors()
            connection.send(PID.pack(pid))

    def route_request(self, request: Request) -> int:
        if not imports_torch_first(worker.WorkerArguments(*request.list_arguments()).target_name):
            return self._forward_to_target_template(request)
        self._torch_template = self._torch_template or Template(
            self,
            request,
            lambda: bool(importlib.import_module("torch")),
            lambda later: self._forward_to_target_template(later) or self._fork_worker(later),
        )
        return self._torch_template.forward_request(request)

    def _forward_to_target_template(self, request: Request) -> int:
        target = replace(worker.WorkerArguments(*request.list_arguments()), mode="")
        if target != self._target:
            if self._target_template:
                self._target_template.terminate()
            self._target_template = self._start_target_template(request, target)
            self._target = target
        return self._target_template.forward_request(request) if self._target_template else 0

    def _start_target_template(
        self, request: Request, target: worker.WorkerArguments
    ) -> Template | None:
        for preload in list_preloaders(target):
            template = Template(self, request, preload, self._fork_worker)
            if template.is_ready:
                return template
            template.terminate()
        return None

    def _fork_worker(self, request: Request) -> int:
        if pid := fork_orphan(self._supervisor_pid):
            return pid
        self.close_connections()
        install_descriptors(request.descriptors[0], request.descriptors[1:])
        worker.main(request.list_arguments())


def serve_forks() -> NoReturn:
    set_process_option(PR_SET_CHILD_SUBREAPER, 0)
    for name, value in worker.THREAD_ENVIRONMENT.items():
        os.environ.setdefault(name, value)
    server = Server()
    server.serve_requests(socket.socket(fileno=REQUEST_DESCRIPTOR), server.route_request)
