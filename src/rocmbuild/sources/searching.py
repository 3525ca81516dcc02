"""Run git bisect in a separate repository that has no work tree."""

from dataclasses import dataclass
from pathlib import Path

from rocmbuild import files
from rocmbuild.errors import UsageError
from rocmbuild.process import Completed, Task
from rocmbuild.sources.git import NO_SETTINGS

_GOODS = "--glob=refs/bisect/good-*"


@dataclass
class Search:
    task: Task
    folder: Path
    _is_over: bool = False
    _skipped_bases: tuple[str, ...] = ()

    def start(self, objects_from: Path, good: str, bad: str) -> None:
        """Start anew, with the commits of the repository `objects_from`."""
        files.fresh(self.folder)
        self._git("init", "--quiet", "--bare")
        files.write(self.folder / "objects/info/alternates", f"{objects_from}/objects\n")
        self._git("update-ref", "HEAD", bad)
        if self._git("merge-base", "--is-ancestor", bad, good).ok:
            raise UsageError(
                f"The bad commit {bad[:12]} is not newer than the good one, {good[:12]}.",
                "Give GOOD first and BAD second.",
            )
        self._step("start", "--no-checkout", bad, good, "--")

    def next_commit(self) -> str | None:
        return None if self._is_over else self._git("rev-parse", "BISECT_HEAD").stdout

    def mark(self, commit: str, verdict: str) -> None:
        # vLLM tags its releases on branches, so git first tries where GOOD branched off.
        is_base = self._git("merge-base", "--is-ancestor", commit, self._goods()[0]).ok
        if is_base and verdict == "bad":
            raise UsageError(
                f"GOOD's branch starts at {self.title(commit)}, which is already bad. So that"
                " branch has a fix that BAD lacks, and the fault is older.",
                "Bisect from an earlier release.",
            )
        if is_base and verdict == "skip":
            self._skipped_bases += (commit,)
        self._step(verdict, commit)

    def suspects(self) -> list[str]:
        """Return the commits that may be the first bad one. The one known to be bad comes first."""
        listed = ("rev-list", "--topo-order", "refs/bisect/bad", "--not", _GOODS)
        is_certain = len(self._goods()) > 1
        # Until a commit on BAD's own line is good, the fault may be as old as a skipped base.
        return [*self._git(*listed).stdout.split(), *(() if is_certain else self._skipped_bases)]

    def left(self) -> int:
        return len(self.suspects())

    def title(self, commit: str) -> str:
        return f"{commit[:12]} {self._git('log', '-1', '--format=%s', commit).stdout}"

    def _goods(self) -> list[str]:
        return self._git("rev-parse", _GOODS).stdout.split()

    def _step(self, *words: str) -> None:
        result = self._git("bisect", *words)
        said = f"{result.stdout}\n{result.tail}"
        self._is_over = not any(line.startswith("Bisecting: ") for line in said.splitlines())
        if not result.ok and "only 'skip'ped commits left" not in said:
            raise UsageError(
                f"git can't bisect between these commits: {' '.join(said.split())}",
                "Choose a GOOD commit that is an ancestor of BAD.",
            )

    def _git(self, *words: str) -> Completed:
        env = NO_SETTINGS | {"GIT_DIR": str(self.folder)}
        return self.task.run(["git", *words], env=env, cwd=self.folder, capture=True)
