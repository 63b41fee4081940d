"""Runs OpenAI's batches in the background. Each keeps its results in a job ledger, and goes on after a restart."""

import asyncio
import logging
import sqlite3
import time
import uuid
from collections.abc import Iterator
from contextlib import closing, suppress
from contextvars import copy_context
from itertools import chain, count
from typing import Any

from vlm.core.errors import InputError, VlmError, shorten, summary
from vlm.inputs.tables import Record, read_table
from vlm.runners.generate.batch_calls import PROTOCOLS, read_body
from vlm.runners.generate.batch_lines import batch_row, read_call
from vlm.runners.generate.ledger import Ledger
from vlm.runners.protocols.context import envelope
from vlm.runners.protocols.schemas import Json
from vlm.runners.serve.gate import HttpExchange
from vlm.runners.serve.owners import current_owner
from vlm.runners.serve.responses import ApiError, to_bytes
from vlm.runners.serve.service import Call, Hub, Service

logger = logging.getLogger(__name__)

_UNFINISHED = ("validating", "in_progress", "cancelling")
_STAGES = ("in_progress", "finalizing", "completed", "failed", "expires", "expired", "cancelling", "cancelled")
_MOST_ERRORS = 100
_BUSY_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 10


class Batches:
    """Runs one batch at a time, on half of the engine's places, so that live requests still get theirs."""

    def __init__(self, hub: Hub) -> None:
        self._hub, self._files, self._turn = hub, hub.files, asyncio.Lock()
        self._running: dict[str, tuple[Json, asyncio.Task[None]]] = {}
        self._lines: dict[str, set[asyncio.Task[None]]] = {}

    def resume(self) -> None:
        for owner, batch in reversed(self._files.with_owners("batch")):
            if batch["status"] in _UNFINISHED:
                (context := copy_context()).run(current_owner.set, owner)
                context.run(self._start, batch)

    def create(self, fields: Json) -> Json:
        self._files.path(fields["input_file_id"], "input_file_id")
        self._files.make_room()
        batch = {"id": self._files.new_id("batch"), "object": "batch", "created_at": int(time.time())} | fields
        batch |= dict.fromkeys(("errors", "output_file_id", "error_file_id", *(f"{stage}_at" for stage in _STAGES)))
        batch |= {"status": "validating", "request_counts": {"total": 0, "completed": 0, "failed": 0}}
        self._files.save(batch)
        self._start(batch)
        return batch

    def get(self, batch_id: str) -> Json:
        return self.as_now(self._files.record("batch", batch_id))

    def as_now(self, stored: Json) -> Json:
        """Returns the batch with its latest counts, which are not stored for each line."""
        return self._running[stored["id"]][0] if stored["id"] in self._running else stored

    def reads(self, file_id: str) -> bool:
        return any(batch["input_file_id"] == file_id for batch, _ in self._running.values())

    def cancel(self, batch_id: str) -> Json:
        batch = self.get(batch_id)
        if batch["status"] not in (*_UNFINISHED, "cancelled"):
            raise ApiError(409, f"The batch is {batch['status']} already.")
        if batch_id in self._running and batch["status"] != "cancelling":
            with suppress(OSError):  # it is saved again as it ends
                self._enter(batch, "cancelling")
            for line in self._lines.get(batch_id, ()):
                line.cancel()
        return batch

    def _start(self, batch: Json) -> None:
        self._running[batch["id"]] = batch, asyncio.create_task(self._run(batch))

    def _enter(self, batch: Json, status: str) -> None:
        batch |= {"status": status, f"{status}_at": int(time.time())}
        self._files.save(batch)

    async def _run(self, batch: Json) -> None:
        path = self._files.folder / f"{batch['id']}.vlm"
        try:
            ledger = Ledger(path)
        except InputError:
            logger.warning("Another server is running %s. Give each server its own --batch-dir.", batch["id"])
            del self._running[batch["id"]]
            return
        try:
            with closing(ledger):
                await self._finish(batch, ledger)
            path.unlink()
        except Exception as error:
            logger.error("%s has stopped, and will go on after a restart: %s.", batch["id"], summary(error))
            batch["errors"] = _errors(
                [(None, f"It goes on after the server's restart: {summary(error)}.")], "server_error"
            )
            with suppress(OSError):
                self._files.save(batch)
        finally:
            del self._running[batch["id"]]

    async def _finish(self, batch: Json, ledger: Ledger) -> None:
        """Goes on for as long as writes fail, since a disk that is full gets cleared. `errors` says so meanwhile."""
        status = batch["status"]
        for tries in count():
            try:
                return await self._attempt(batch, ledger)
            except (OSError, sqlite3.Error) as error:
                if not tries:
                    logger.error("%s cannot be written, and is being tried again: %s.", batch["id"], summary(error))
                batch["errors"] = _errors(
                    [(None, f"A write has failed, and is being tried again: {summary(error)}.")], "server_error"
                )
                if batch["status"] not in _UNFINISHED:  # its end could not be saved
                    batch["status"] = "cancelling" if batch["status"] == "cancelled" else status
                await asyncio.sleep(min(1 + tries, _LONGEST_PAUSE_SECONDS))
        return None

    async def _attempt(self, batch: Json, ledger: Ledger) -> None:
        if not (problems := await self._hub.off_loop(self._check, batch)):
            digests = None
            while digests != (digests := self._digests()):  # a model that was loaded anew may be another
                await self._answer_all(batch, ledger)
            await self._hub.off_loop(self._write_results, batch, ledger)
        batch["errors"] = _errors(problems, "invalid_request") if problems else None
        self._enter(batch, "failed" if problems else "cancelled" if batch["status"] == "cancelling" else "completed")

    def _read(self, batch: Json) -> Iterator[Record]:
        with self._files.path(batch["input_file_id"]).open("rb") as file:
            yield from read_table(file, "The file", ".jsonl")

    def _check(self, batch: Json) -> list[tuple[int | None, str]]:
        """Returns what is wrong with the file's lines. As at OpenAI, one that cannot be read fails the whole batch."""
        errors: list[tuple[int | None, str]] = []
        ids: set[str] = set()
        try:
            for line, fields in self._read(batch):
                if (problem := _problem(fields, batch["endpoint"], ids)) and len(errors) < _MOST_ERRORS:
                    errors.append((line, problem))
        except InputError as error:
            errors.append((None, str(error)))
        batch["request_counts"]["total"] = len(ids)
        return errors if ids or errors else [(None, "The file has no lines.")]

    async def _answer_all(self, batch: Json, ledger: Ledger) -> None:
        while self._turn.locked() and batch["status"] != "cancelling":
            await asyncio.sleep(0.1)
        if batch["status"] == "cancelling":
            return
        async with self._turn:
            batch["request_counts"] |= {"completed": 0, "failed": 0}
            batch["errors"] = None
            self._enter(batch, "in_progress")
            running, lines = self._lines.setdefault(batch["id"], set()), self._read(batch)
            host = self._hub.services[0].host  # which may still be loading
            try:
                while batch["status"] != "cancelling" and (record := await self._hub.off_loop(next, lines, None)):
                    running.add(asyncio.create_task(self._answer(batch, record[1], ledger)))
                    await _until_fewer(running, max(1, sum(engine.sequences for engine in host.engines) // 2))
                await _until_fewer(running, 1)
            finally:
                for line in self._lines.pop(batch["id"]):
                    line.cancel()

    async def _answer(self, batch: Json, fields: Any, ledger: Ledger) -> None:
        custom_id, service = str(fields["custom_id"]), self._service(fields)
        if not service.digest():
            with suppress(VlmError):  # the line's own call then fails with the cause
                await service.host.load()
        if (row := self._result(fields, ledger)) is None:
            try:
                row = batch_row(custom_id, await self._call(fields), None)
            except ApiError as error:
                if error.status_code >= 500:  # the engine has gone, and another line would fare no better
                    raise
                row = batch_row(custom_id, None, InputError(error.detail))
            except VlmError as error:
                if self._hub.has_failed():
                    raise
                row = batch_row(custom_id, None, error)
            ledger.store(row | {"id": ascii(custom_id)}, self._digest(fields))
        batch["request_counts"]["failed" if row["error"] else "completed"] += 1

    def _service(self, fields: Json) -> Service:
        return self._hub.names.get(_model_of(fields), self._hub.services[0])

    def _digest(self, fields: Json) -> str:
        return self._service(fields).digest(_model_of(fields))

    def _digests(self) -> list[str]:
        return [service.digest(name) for name, service in self._hub.listed()]

    def _result(self, fields: Json, ledger: Ledger) -> Json | None:
        """Returns a line's result from the model that the server has now. Version 1 did not note the model."""
        row_id, digest = ascii(str(fields["custom_id"])), self._digest(fields)
        ledger.adopt(row_id, digest)
        return ledger.result(row_id, digest)

    async def _call(self, fields: Json) -> Json:
        """Answers a line as its route would, under the same limits and media rules."""
        line, call = read_call(fields), Call(self._hub, exchange := HttpExchange(uuid.uuid4().hex))
        body = read_body(line, call.service.settings)
        model = call.model_name(body)
        translation = PROTOCOLS[line.url][1](body, call.service.context)
        try:
            while True:
                try:
                    results = await call.run(await call.service.read(body, translation.requests))
                    return envelope(translation, call.id, model) | await self._hub.off_loop(
                        translation.response, results
                    )
                except ApiError as error:
                    if error.status_code != 429:
                        raise
                    await asyncio.sleep(_BUSY_SECONDS)
        finally:
            for group in exchange.groups:
                group.abort()

    def _write_results(self, batch: Json, ledger: Ledger) -> None:
        """Answers from before the model changed are kept in a file of their own, so that the output is of one."""
        for kind in ("output", "error", "earlier_output"):
            records = (fields for _, fields in self._read(batch) if isinstance(fields, dict))
            lines = (to_bytes(row["batch"]) + b"\n" for fields in records for row in self._rows(fields, kind, ledger))
            if first := next(lines, None):
                # The same id each time, so that a crash here leaves no second copy.
                file_id = f"file-{uuid.uuid5(uuid.NAMESPACE_OID, batch['id'] + kind).hex}"
                self._files.add(f"{batch['id']}_{kind}.jsonl", "batch_output", chain([first], lines), file_id)
                batch[f"{kind}_file_id"] = file_id

    def _rows(self, fields: Json, kind: str, ledger: Ledger) -> list[Json]:
        row = self._result(fields, ledger)
        if kind == "earlier_output":
            return [earlier for earlier in ledger.answers(ascii(str(fields["custom_id"]))) if earlier != row]
        return [row] if row and bool(row["error"]) == (kind == "error") else []


def _errors(problems: list[tuple[int | None, str]], code: str) -> Json:
    return {
        "object": "list",
        "data": [{"code": code, "line": line, "message": text, "param": None} for line, text in problems],
    }


def _problem(fields: dict[str, Any] | InputError, endpoint: str, ids: set[str]) -> str | None:
    if isinstance(fields, InputError):
        return str(fields)
    if "custom_id" not in fields or "body" not in fields:
        return "A line needs a custom_id and a body."
    if (custom_id := str(fields["custom_id"])) in ids:
        return f"An earlier line has the custom_id '{shorten(custom_id)}'."
    ids.add(custom_id)
    return None if fields.get("url") == endpoint else f"Its url must be the batch's endpoint, {endpoint}."


def _model_of(fields: Json) -> str:
    return str(fields["body"].get("model") if isinstance(fields["body"], dict) else None)


async def _until_fewer(tasks: set[asyncio.Task[None]], limit: int) -> None:
    while len(tasks) >= limit:
        for task in (await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED))[0]:
            tasks.remove(task)
            if not task.cancelled():
                task.result()
