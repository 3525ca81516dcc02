"""Run the stages that have to run, each with its log, and record what they made."""

import contextlib
import errno
import re
import time
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from rocmbuild import files
from rocmbuild.engine import records
from rocmbuild.engine.stage import In, Job, Outcomes, R, RunContext, Stage, key_of
from rocmbuild.engine.up_to_date import decide, steps_for
from rocmbuild.engine.workspace import Workspace
from rocmbuild.errors import CompileError, HostError, RocmbuildError
from rocmbuild.events import Event, Finished, Listener, Note, Planned, Started
from rocmbuild.file_stamps import Snapshot, clock
from rocmbuild.packages.download import require_disk
from rocmbuild.process import Background, Stopped, Task


class Runner:
    """Runs stages. The caller must hold the work folder's lock."""

    def __init__(self, workspace: Workspace, emit: Listener) -> None:
        self._workspace, self._listener, self._emitting = workspace, emit, Lock()
        self._background = Background()
        self._planned_keys: dict[str, object] = {}

    def run(
        self,
        stages: Sequence[Stage[Any, Any]],
        outcomes: Outcomes,
        context: RunContext,
        force: Collection[str] = (),
    ) -> None:
        steps = steps_for(stages, outcomes, self._workspace, force, self._planned_keys)
        due = [stage for stage, step in zip(stages, steps, strict=True) if step.action == "run"]
        require_disk(self._workspace.root, sum(stage.disk() for stage in due), "this build")
        for stage in due:
            if type(stage).precheck is not Stage.precheck:
                with self.logged(stage.name, keep_last=True) as task:
                    stage.precheck(task)
        self._emit(Planned(tuple(stage.name for stage in stages)))
        beside: list[Thread] = []
        with self._background:
            for stage in stages:
                if not stage.runs_beside:
                    self._background.wait(beside)
                if stage.waits_for_downloads:
                    self._await_downloads()
                bring = partial(self._bring, stage, outcomes, context, due, stage.name in force)
                if stage.runs_beside and due and context.jobs() > 1:
                    beside.append(self._background.start(bring))
                else:
                    bring()
            self._background.wait(beside)
            self._await_downloads()

    def _emit(self, event: Event) -> None:
        with self._emitting:  # Some stages run in parallel.
            self._listener(event)

    def _bring(
        self,
        stage: Stage[Any, Any],
        outcomes: Outcomes,
        context: RunContext,
        due: Sequence[Stage[Any, Any]],
        forced: bool,
    ) -> None:
        """Add the stage's outcome to `outcomes`, from its record or by running the stage."""
        if reason := stage.off():
            self._emit(Finished(stage.name, "skipped", 0, reason))
            return
        # If no stage has to run, the plan has already found every key and loaded every outcome.
        inputs = stage.inputs() if due else None
        key = key_of(inputs) if due else self._planned_keys[stage.name]
        file = records.file_for(self._workspace.records(stage.name), key)
        verdict = decide(stage, key, self._workspace, forced) if due else outcomes[stage.outcome]
        if not isinstance(verdict, str) and any(stage.name in one.needs for one in due):
            verdict = stage.damage(verdict) or verdict
        if isinstance(verdict, str):
            outcomes.add(self._do(stage, inputs, file, context, verdict, forced))
        else:
            outcomes.add(verdict)
            self._workspace.ledger.claim(file.with_name("latest"))
            records.mark_latest(file)
            self._emit(Finished(stage.name, "skipped", 0, verdict.summary))
        for text in stage.warnings(outcomes[stage.outcome]):
            self._emit(Note(text, warning=True))
        self._start_downloads(stage, outcomes[stage.outcome])

    def _start_downloads(self, stage: Stage[Any, R], outcome: R) -> None:
        def download() -> None:
            name, workspace = stage.name, self._workspace
            with self.logged(name, keep_last=True) as task, workspace.scratch(name) as scratch:
                stage.download(outcome, task, scratch)

        if stage.has_downloads(outcome):
            self._background.start(download)

    def _await_downloads(self) -> None:
        if self._background.busy:
            self._emit(Note("Waiting for the last downloads of run-time packages."))
        self._background.wait()

    def _do(
        self,
        stage: Stage[In, R],
        inputs: In,
        file: Path,
        context: RunContext,
        reason: str,
        force: bool,
    ) -> R:
        """Run one stage, and write its record to `file` with a copy of its log beside it."""
        self._emit(Started(stage.name, reason))
        workspace, started = self._workspace, time.monotonic()
        read: list[str] = []
        try:
            for path in (file, file.with_suffix(".log"), file.with_name("latest")):
                workspace.ledger.claim(path)
            with self.logged(stage.name) as task, workspace.scratch(stage.name) as scratch:
                task.log(f"# {stage.name} runs because {reason}")
                out = workspace.ledger.claim(workspace.out(stage.name, file.stem))
                since = clock(scratch)
                job = Job(task, context, file.stem, out, scratch, force, read.extend)
                outcome = stage.run(inputs, job)
                files.copy(workspace.log(stage.name), file.with_suffix(".log"))
                watched = Snapshot.of_inputs(read, workspace.root, since)
                if not out.exists():
                    workspace.ledger.forget(out)
                records.save(file, key_of(inputs), outcome, time.monotonic() - started, watched)
        except BaseException as error:
            if isinstance(error, Stopped) and stage.runs_beside:  # Another task failed.
                self._emit(Finished(stage.name, "skipped", 0, "it was stopped"))
            else:
                self._emit(Finished(stage.name, "failed", time.monotonic() - started, ""))
            raise
        self._emit(Finished(stage.name, "done", time.monotonic() - started, outcome.summary))
        return outcome

    @contextlib.contextmanager
    def logged(self, name: str, *, keep_last: bool = False) -> Iterator[Task]:
        """Yield a task that writes to the log `name`.

        An error raised in the body gets its diagnosed cause and the log's path attached.
        """
        path = self._workspace.log(name)
        try:
            self._workspace.ledger.claim(path).parent.mkdir(exist_ok=True)
            with path.open("a" if keep_last else "w", encoding="utf-8", errors="replace") as log:
                yield Task(log, self._emit, self._background.stop)
        except RocmbuildError as error:
            self._explain(error, name, path)
            raise
        except OSError as cause:
            if cause.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            full = HostError(
                f"The disk filled up during {name}.",
                "Free some space (rocmbuild clean) and run again; finished work is kept.",
            )
            full.stage, full.log, full.kind = name, path, "disk-full"
            raise full from None

    def _explain(self, error: RocmbuildError, name: str, log: Path) -> None:
        error.stage, error.log = name, log
        if not error.output:
            return
        from rocmbuild import diagnose  # Imported late: a run with nothing to do doesn't need it.

        # Only the process that failed counts: an earlier one may have failed harmlessly.
        # A compile's first error may lie far above its last lines, so search the log for it.
        compiled = isinstance(error, CompileError)
        diagnose.explain(error, _last_command(log) if compiled else error.output, weak=compiled)
        if compiled:
            error.excerpt = _with_original_names(error.excerpt, self._workspace.trees)
        if error.kind == "disk-full":
            error.exit_code = HostError.exit_code


def _last_command(log: Path) -> bytes:
    """Return the last command in a log, with its output. Only the end of a huge log is read."""
    return b"$ " + files.read_end(log).rpartition(b"\n$ ")[2]


def _with_original_names(excerpt: str, trees: Path) -> str:
    """Return `excerpt` with the names of the source files that the user can edit.

    vLLM compiles copies that hipify has renamed.
    """

    def original(found: re.Match[str]) -> str:
        name = found[1] + (".cu" if found[2] == ".hip" else found[2].removeprefix("_hip"))
        return name if any(trees.glob(f"vllm-*/source/{name}")) else found[0]

    return re.sub(r"[\w./+~-]*?(csrc/[\w/-]+?)(\.hip|_hip\.\w+)(?=:)", original, excerpt)
