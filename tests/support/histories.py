"""Drives jobs through a random history, and checks after each step that nothing was lost or mixed.

The commands, ledgers and files are real. The engine is a stand-in whose answer names its model and its question.
"""

import csv
import errno
import io
import json
import os
import re
import sqlite3
from pathlib import Path

import numpy as np
import openpyxl
import PIL.Image

from vlm.core.errors import InputError
from vlm.core.events import Accepted, EngineFacts, Finished, Pooled, Token
from vlm.inputs.decode import decode_image
from vlm.inputs.ink import Guess, Pose
from vlm.runners.generate.ledger import Ledger
from vlm.runners.ocr.reading import Sheet

KINDS = (".jsonl", "ocr", ".csv", "index", ".xlsx")
ANSWER = re.compile(r"m(\d+)q(\d+)")


class Engine:
    """Answers m<model>q<question>, where a picture's question is its colour. Every fourth answer is long."""

    def __init__(self, settings, asked):
        self._settings, self._asked = settings, asked

    def start(self):
        self._model = int(Path(self._settings.model, "model.safetensors").read_text())

    def engines(self):
        return [EngineFacts("", "", "", {}, 99, 4, 1)]

    def failure(self):
        return None

    def close(self):
        pass

    def submit(self, request, listener):
        try:
            red, green, _ = decode_image(request.prompt.media[0], self._settings).getpixel((4, 4))
        except InputError as error:
            return listener(Finished(error))
        question = 256 * red + green
        self._asked.append(question)
        listener(Accepted("", [1], 1))
        if request.pooling:
            listener(Pooled(np.array([self._model, question], np.float32)))
            return listener(Finished())
        pieces = [f"m{self._model}q{question}", *[" and"] * (0 if question % 4 else 5), " end"]
        shown = pieces[: request.params.max_tokens]
        for number, piece in enumerate(shown, start=1):
            ending = None if number < len(shown) else "stop" if shown == pieces else "length"
            listener(Token(0, 1, piece, None, ending))
        return listener(Finished())


class Killed(BaseException):
    pass


class Fuse:
    """After so many writes, every further one fails: as on a full disk, or as if the process had been killed."""

    def __init__(self, monkeypatch):
        self.left, self.is_kill, self.burnt = None, False, 0
        run, replace, open_file = Ledger._run, Path.replace, Path.open

        def run_statement(ledger, statement, *values):
            if re.match(r"(INSERT OR \w+ INTO|DELETE FROM) (facts|results)", statement):
                self.burn(sqlite3.OperationalError("database or disk is full"))
            return run(ledger, statement, *values)

        def replace_file(path, target):
            self.burn()
            return replace(path, target)

        class Appending(io.FileIO):
            def write(file, line):
                if self.left == 0:
                    super().write(line[: len(line) // 2])
                self.burn()
                return super().write(line)

        monkeypatch.setattr(Ledger, "_run", run_statement)
        monkeypatch.setattr(Path, "replace", replace_file)
        monkeypatch.setattr(
            Path,
            "open",
            lambda p, mode="r", *a, **k: Appending(p, "a") if mode == "ab" else open_file(p, mode, *a, **k),
        )

    def burn(self, error=None):
        if self.left is not None:
            self.left -= 1
            if self.left < 0:
                self.burnt += 1
                raise Killed if self.is_kill else error or OSError(errno.ENOSPC, "No space left on device")


def read_answers(path):
    """Returns a file's good answers by row, each as its model, its question, and whether it is whole."""
    if not path.exists():
        return {}
    if path.suffix == ".json":
        rows = [{"id": page["page"], "text": page["markdown"]} for page in json.loads(path.read_text())["pages"]]
    elif path.suffix == ".xlsx":
        header, *cells = openpyxl.load_workbook(path).active.values
        rows = [dict(zip(header, row, strict=True)) for row in cells]
    else:
        lines = path.read_text("utf-8-sig").split("\n")[:-1]  # less one that a crash has cut short
        rows = list(csv.DictReader(lines) if path.suffix == ".csv" else map(json.loads, lines))
    assert len({row["id"] for row in rows}) == len(rows), "a row is there twice"
    answers = {}
    for row in rows:
        if vector := row.get("embedding"):
            assert row["made_with"]["model"]["digest"], "the index could not be searched"
            answers[row["id"]] = (*map(int, vector), True)
        elif found := ANSWER.match(row.get("text") or ""):
            answers[row["id"]] = (*map(int, found.groups()), row["text"].endswith("end"))
    return answers


class History:
    """One job, in the current folder. `kind` is its output: ocr, an index, or the ending of a file of rows."""

    def __init__(self, kind, random, cli, fuse, asked, seen):
        self.kind, self.random, self.cli, self.fuse, self.asked, self.seen = kind, random, cli, fuse, asked, seen
        self.has_table = kind in (".csv", ".xlsx")
        self.output = Path("md" if kind == "ocr" else "out.jsonl" if kind == "index" else f"out{kind}")
        self.sources, self.broken, self.edits, self.questions = {}, set(), {}, 0
        self.answered, self.is_finished, self.log = set(), False, []
        self.model, self.pages, self.limit = 1, None, 3
        for folder in ("model", "in", "away"):
            Path(folder).mkdir()
        Path("model/config.json").write_text("{}")
        Path("model/model.safetensors").write_text("1")
        for _ in range(3):
            self.add()

    def step(self):
        steps = {self.run: 9, self.stop: 3, self.fill_disk: 2, self.edit: 1, self.move_edit_away: 2, self.add: 2}
        steps |= {self.remove: 1, self.change: 2, self.hide: 1, self.damage: 1, self.restore: 2, self.overwrite: 1}
        steps |= {self.change_model: 1, self.change_pages: 1, self.change_limit: 1}
        (chosen,) = self.random.choices(list(steps), list(steps.values()))
        self.log.append(chosen.__name__)
        self.seen[chosen.__name__] += 1
        chosen()
        for path, content in self.edits.items():
            assert path.read_bytes() == content, "an edit is gone"

    def add(self):
        pages = 1 if self.has_table else self.random.choice([1, 3])
        self._write(f"{self.questions}.{'tif' if pages > 1 else 'png'}", pages)

    def change(self):
        name = self.random.choice(list(self.sources))
        self._write(name, len(self.sources[name]))

    def remove(self):
        if len(self.sources) > 1:
            del self.sources[name := self.random.choice(list(self.sources))]
            self.broken.discard(name)
            Path("in", name).unlink(missing_ok=True)

    def hide(self):
        for name in self.random.sample(list(self.sources), self.random.randint(1, len(self.sources))):
            self.broken.add(name)
            Path("in", name).unlink(missing_ok=True)

    def damage(self):
        self.broken.add(name := self.random.choice(list(self.sources)))
        Path("in", name).write_bytes(Path("away", name).read_bytes()[:40])

    def restore(self):
        for name in self.broken:
            Path("in", name).write_bytes(Path("away", name).read_bytes())
        self.broken.clear()

    def change_model(self):
        self.model = 3 - self.model
        Path("model/model.safetensors").write_text(str(self.model))

    def change_pages(self):
        self.pages = None if self.has_table else self.random.choice([None, None, 1, 2])

    def change_limit(self):
        self.limit = self.random.choice([3, 5, None])

    def edit(self):
        if paths := [path for path in self._files(".html") if path not in self.edits]:
            content = (path := self.random.choice(paths)).read_bytes()
            at = self.random.choice([len(content), self.random.randrange(len(content) + 1)])
            path.write_bytes(content := content[:at] + b"~mine~" + content[at:])
            self.edits[path] = content

    def move_edit_away(self):
        """As the refusal says to. Without one, a missing output means "start again"."""
        if self.edits:
            self.run()
            for path in self.edits:
                path.unlink()
            is_refused = "not as vlm left it" in self.last.err
            self.answered = self.answered if is_refused or self.output not in self.edits else set()
            self.is_finished &= self.output not in self.edits
            self.edits.clear()

    def stop(self):
        self.run(writes=self.random.randrange(25), is_kill=True)

    def fill_disk(self):
        self.run(writes=self.random.randrange(25))

    def overwrite(self):
        given = {Path(name).stem for name in self.sources}  # vlm ocr leaves any other document alone
        self.edits = {path: text for path, text in self.edits.items() if self.kind == "ocr" and path.stem not in given}
        self.answered.clear()
        self.is_finished = False
        self.restore()
        self.pages = None
        self.run("--overwrite")
        assert self.last.code in (0, 1), self.last.err

    def run(self, *flags, writes=None, is_kill=False):
        before, contents = self._answers() if not flags else {}, {path: path.read_bytes() for path in self._files()}
        self.fuse.left, self.fuse.is_kill, self.fuse.burnt, self.asked[:] = writes, is_kill, 0, []
        try:
            self.last = done = self.cli(*self._command(), *flags)
        except Killed:
            done = None
        has_ended = done and done.code != 2 and not self.fuse.burnt
        self.fuse.left = None
        self.log.append((self._command(), writes, done and (done.code, done.err)))
        self.seen["ended" if has_ended else "refused" if done and done.code == 2 else "stopped"] += 1
        assert not (done and "--debug" in done.err), done.err
        assert not self.answered & {(self.model, question) for question in self.asked}, "an answer was forgotten"
        after = self._answers()
        for answers in after.values():
            assert len({model for model, _, _ in answers.values()}) <= 1, "an output mixes two models"
            self.answered |= {(model, question) for model, question, is_whole in answers.values() if is_whole}
        for path, answers in before.items():
            self._check_kept(path, answers, after.get(path, {}))
        if self.is_finished and not has_ended and any(before.values()) and self.output not in self.edits:
            is_unchanged = self.output.read_bytes() == contents[self.output]
            assert is_unchanged or self._is_whole(after), "a finished output was replaced by a part"
        if has_ended and not self.broken and not self.edits:
            assert "stays as it is" in done.err or self._is_whole(after), "an answer is missing, or out of date"
        self.is_finished = self.kind != "ocr" and bool(has_ended or (self.is_finished and any(before.values())))

    def _check_kept(self, path, before, after):
        for row_id, (_, question, is_whole) in before.items():
            name = path.stem + ".tif" if self.kind == "ocr" else row_id.partition("#")[0]
            if self.kind == "ocr" or (name in self.sources and (self.has_table or Path("in", name).exists())):
                assert row_id in after, "an answer is gone from its output"
                assert after[row_id][2] or not is_whole or after[row_id][1] != question, "an answer was cut short"

    def _is_whole(self, after):
        shown = {question: is_whole for answers in after.values() for _, question, is_whole in answers.values()}
        due = [
            question
            for name, questions in self.sources.items()
            for page, question in enumerate(questions, start=1)
            if name not in self.broken and (len(questions) == 1 or self.pages in (None, page))
        ]
        return all(question in shown and (shown[question] or self.limit) for question in due)

    def _command(self):
        flags = ["-m", "./model", "-o", self.output, *(["--pages", self.pages] if self.pages else [])]
        if self.kind == "index":
            return ["embed", "--input", "in", *flags]
        flags += ["--max-tokens", self.limit] if self.limit else []
        if self.kind == "ocr":
            return ["ocr", "in", "--to", "json", *flags]
        Path("rows.csv").write_text("id,photo\n" + "".join(f"{name},in/{name}\n" for name in self.sources))
        source = ["rows.csv", "--report", "report.html"] if self.has_table else ["in"]
        return ["generate", "--input", *source, "--keep-columns", *flags]

    def _files(self, *more):
        outputs = sorted(self.output.glob("*.json")) if self.kind == "ocr" else [self.output]
        return [path for path in (*outputs, *(Path(f"report{ending}") for ending in more)) if path.exists()]

    def _answers(self):
        return {path: read_answers(path) for path in self._files() if path not in self.edits}

    def _write(self, name, pages):
        self.sources[name] = questions = range(self.questions, self.questions + pages)
        self.questions += pages
        first, *others = (PIL.Image.new("RGB", (8, 8), (*divmod(question, 256), 0)) for question in questions)
        first.save(Path("away", name), **{"save_all": True, "append_images": others} if others else {})
        Path("in", name).write_bytes(Path("away", name).read_bytes())
        self.broken.discard(name)


def new_histories(kinds, random, cli, monkeypatch, folder, seen):
    """Yields a job of each kind, in a folder of its own. `seen` counts their steps and outcomes."""
    fuse, asked = Fuse(monkeypatch), []
    monkeypatch.setattr("vlm.cli.target._open", lambda settings, will_start: Engine(settings, asked))
    monkeypatch.setattr(Sheet, "guess", lambda _: Guess(Pose(), True))  # a page of one colour would count as blank
    monkeypatch.setattr(os, "fsync", lambda _: None)
    for number, kind in enumerate(kinds):
        (folder / str(number)).mkdir()
        monkeypatch.chdir(folder / str(number))
        yield History(kind, random, cli, fuse, asked, seen)
