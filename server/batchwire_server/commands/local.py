"""`batchwire-server local`, which `local:` URLs and `start` run; see batchwire._core.local."""

import argparse
import asyncio
import contextlib
import json
import logging
import multiprocessing
import os
import shutil
import signal
from pathlib import Path

import uvloop

from batchwire._core.local import LOG, USERS, now
from batchwire_server.commands.app import Options, Server
from batchwire_server.commands.serve import private_options, take_process
from batchwire_server.core.resources import default_serving_processes, default_workers
from batchwire_server.errors import SetupError
from batchwire_server.state import locks

_FIRST_USER_SECONDS = 10
_LINGER_SECONDS = 5  # a script that is run again, or a cell, finds it ready


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=_run)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--path", action="append", default=[])
    parser.add_argument("--option", action="append", default=[], help="one of `serve`")
    parser.add_argument("--own", action="store_true", help="end with the user; remove the folder")


def listen_option(folder: Path) -> str:
    """Only a port can be shared by serving processes."""
    has_several = default_serving_processes(default_workers()) > 1
    return "--listen=127.0.0.1:0" if has_several else f"--listen=unix:{folder}/grpc"


class _Users(logging.Handler):
    """Progress goes to those who wait, and warnings go to all."""

    def __init__(self, linger: float) -> None:
        super().__init__()
        self._linger, self._loop = linger, asyncio.get_running_loop()
        self._writers: dict[asyncio.StreamWriter, bool] = {}  # with whether it waits
        self.all_left = asyncio.Event()
        self._ending = self._loop.call_later(_FIRST_USER_SECONDS, self.all_left.set)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            self._loop.call_soon_threadsafe(self._tell_all, "warning", record.getMessage())
        elif record.name.endswith(".progress"):
            self._loop.call_soon_threadsafe(self._tell_all, "progress", record.getMessage())

    def join(self, writer: asyncio.StreamWriter) -> None:
        self._ending.cancel()
        self._writers[writer] = True

    def answer(self, writer: asyncio.StreamWriter, kind: str, text: str) -> None:
        if writer in self._writers:
            self._writers[writer] = False
            _tell(writer, kind, text)

    def leave(self, writer: asyncio.StreamWriter) -> None:
        del self._writers[writer]
        writer.close()
        if not self._writers:
            self._ending = self._loop.call_later(self._linger, self.all_left.set)

    def _tell_all(self, kind: str, text: str) -> None:
        for writer, waits in self._writers.items():
            if waits or kind == "warning":
                _tell(writer, kind, text)


def _tell(writer: asyncio.StreamWriter, kind: str, text: str) -> None:
    if not writer.is_closing() and writer.transport.get_write_buffer_size() < 1 << 20:
        writer.write(json.dumps({kind: text}).encode() + b"\n")


class _Local:
    def __init__(self, options: Options, linger: float) -> None:
        self._server, self.users = Server(options), _Users(linger)
        self._listed_at, self._listing = now(), asyncio.Lock()
        self.started = asyncio.create_task(self._server.run_until_ready())

    @property
    def has_failed(self) -> bool:
        return (
            self.started.done() and not self.started.cancelled() and bool(self.started.exception())
        )

    async def serve_user(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.users.join(writer)
        with contextlib.suppress(ValueError, ConnectionError):
            answering = asyncio.create_task(self._answer(writer, float(await reader.readline())))
            try:
                await reader.read()
            finally:
                answering.cancel()
        self.users.leave(writer)

    async def _answer(self, writer: asyncio.StreamWriter, since: float) -> None:
        try:
            _, address = await asyncio.shield(self.started)
            async with self._listing:
                if self._listed_at < since:  # so that a new Loader sees files added since
                    began = now()
                    await self._server.load()
                    self._listed_at = began
            self.users.answer(writer, "address", str(address))
        except Exception as error:
            cause = str(error) if isinstance(error, SetupError) else repr(error)
            if self._listed_at < since and self.has_failed:
                writer.close()  # it may have been mended since, so the user starts another
            else:
                self.users.answer(writer, "error", cause)

    async def stop(self) -> None:
        self.started.cancel()
        with contextlib.suppress(asyncio.CancelledError, Exception):
            running, _ = await self.started
            running.cancel()
            await running


async def _serve(options: Options, folder: Path, linger: float) -> None:
    local = _Local(options, linger)
    logging.getLogger("batchwire_server").addHandler(local.users)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, local.users.all_left.set)
    (folder / USERS).unlink(missing_ok=True)
    listener = await asyncio.start_unix_server(local.serve_user, folder / USERS)

    def stop_listening_if_failed(started: object) -> None:
        """Those who wait get the error, and the next user a new server."""
        if local.has_failed:
            asyncio.get_running_loop().call_later(0.5, local.users.all_left.set)

    local.started.add_done_callback(stop_listening_if_failed)
    try:
        await local.users.all_left.wait()
    finally:
        listener.close()
        logging.getLogger("batchwire_server").removeHandler(local.users)
        await local.stop()
        for helper in multiprocessing.active_children():  # still indexing
            helper.kill()


def _run(arguments: argparse.Namespace) -> None:
    folder = arguments.folder
    if not locks.try_lock(locks.open_or_create(folder / "lock")):
        return  # another is starting, or ending
    os.truncate(folder / LOG, 0)
    options = private_options(arguments.path, listen_option(folder), *arguments.option)
    take_process(options)
    uvloop.run(_serve(options, folder, 0 if arguments.own else _LINGER_SECONDS))
    if arguments.own:
        shutil.rmtree(folder, ignore_errors=True)
