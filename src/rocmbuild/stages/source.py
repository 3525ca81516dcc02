"""`source`: vLLM's source with the patches applied, and all that its CMake would fetch."""

import os
import shutil
from pathlib import Path

from rocmbuild import files
from rocmbuild.engine.stage import Inputs, Job
from rocmbuild.errors import PatchError
from rocmbuild.host.resources import GIB
from rocmbuild.process import Task
from rocmbuild.sources import git, patches, trees
from rocmbuild.sources.git import GitRef
from rocmbuild.sources.patches import Patch
from rocmbuild.stacks.catalogue import Release
from rocmbuild.stages import speedups, triton_kernels, vllm_project
from rocmbuild.stages.context import BuildStage
from rocmbuild.stages.outcomes import SourceTree
from rocmbuild.stages.speedups import SpeedUp


def _version_of(folder: Path, task: Task) -> str:
    return vllm_project.version(folder, git.version_of_checkout(task, folder))


class Source(BuildStage[SourceTree]):
    name = "source"
    outcome = SourceTree

    def inputs(self) -> Inputs:
        origin = self.build.origin
        if isinstance(origin, Release):
            identity = {"release": origin.version, "sha256": origin.sdist_sha256}
        elif isinstance(origin, GitRef):
            identity = {"git": str(origin)}
        else:
            identity = {
                "folder": str(origin),
                "contents": self._fingerprint(origin),
                "version": _version_of(origin, Task()),
            }
        return {
            "vllm": identity,
            "patches": {patch.name: patch.sha256[:12] for patch in self._patches()},
            "patch order": [patch.name for patch in self.build.user_patches],
            "speed-ups": {
                one.patch.name: files.digest([one.patch.sha256, one.omission])
                for one in speedups.wanted(self.build)
            },
            "editable": self.settings.editable,
            "TRITON_KERNELS_SRC_DIR": triton_kernels.given(),
        }

    def stale(self, outcome: SourceTree) -> str | None:
        moving = isinstance(self.build.origin, GitRef)
        return "--upgrade was given" if moving and self.settings.upgrade else None

    def disk(self) -> int:
        return GIB // 2

    def run(self, job: Job) -> SourceTree:
        draft = files.fresh(job.scratch / "source")
        tree = self.build.origin if self.settings.editable else draft / "vllm"
        assert isinstance(tree, Path)
        version, identity, commit = self._fetch(job, tree)
        if version == vllm_project.UNKNOWN_VERSION:
            job.task.note(f"This source has no release tag, so it is {version}.", warning=True)
        applied, faster = self._patch(job, tree, version)
        hashes = {patch.name: patch.sha256 for patch in (*applied, *(one.patch for one in faster))}
        recorded = self.build.recipe.patches if self.build.recipe else hashes
        for name, _ in sorted(recorded.items() - hashes.items()):
            job.task.note(f"The lock's build had the patch {name}; this hasn't.", warning=True)
        if added := ", ".join(sorted(hashes.keys() - recorded.keys())):
            job.task.note(f"This build has patches that the lock's lacked: {added}.", warning=True)
        project = vllm_project.read(tree)
        kernels = triton_kernels.fetch(self.build, self.supply(job), tree, draft / "triton_kernels")
        (draft / "complete").touch()
        files.remove(job.out)
        job.out.parent.mkdir(exist_ok=True)
        draft.rename(job.out)
        return SourceTree(
            summary=f"vLLM {version}, patches: {len(applied)}, speed-ups: {len(faster)}",
            files=(job.out / "complete",),
            tree=tree if self.settings.editable else job.out / "vllm",
            version=version,
            identity=identity,
            commit=commit,
            patches=hashes,
            speed_ups=tuple(one.patch.name for one in faster),
            omitted=tuple(one.omission.kernels for one in faster if one.omission),
            triton_kernels=job.out / "triton_kernels" if kernels else None,
            triton_kernels_origin=kernels or "not used",
            requirements=project.requirements,
            build_requirements=project.build_requirements,
        )

    def _fetch(self, job: Job, tree: Path) -> tuple[str, str, str | None]:
        origin, settings = self.build.origin, self.settings
        if isinstance(origin, Release):
            # git apply replaces the files that it changes, so the links can share the others.
            shutil.copytree(self._pristine(job, origin), tree, symlinks=True, copy_function=os.link)
            return origin.version, origin.sdist_sha256, None
        if isinstance(origin, GitRef):
            found = git.export(job.task, origin, settings.cache_dir, tree, offline=settings.offline)
            return vllm_project.version(tree, found.version), found.commit, found.commit
        if settings.editable:
            git.require_trusted(job.task, origin)
        else:
            trees.mirror(origin, tree, self._files(origin))
        return _version_of(origin, job.task), self._fingerprint(origin), None

    def _pristine(self, job: Job, release: Release) -> Path:
        """The sdist unpacked, which is kept so that trying a patch is quick."""
        folder = self.build.workspace.trees / f"sdist-{release.sdist_sha256[:10]}"
        tree, seal = folder / "vllm", folder / "stamps"
        if not (seal.exists() and seal.read_text() == trees.stamps(tree)):
            supply = self.supply(job)
            python = supply.uv.find_python(self.settings.python)
            sdist = supply.published(python, "vllm", release.version, release.sdist_sha256, "sdist")
            trees.unpack(sdist, tree)
            files.write(seal, trees.stamps(tree))
        return tree

    def _patches(self) -> list[Patch]:
        origin = self.build.origin
        ours = [] if self.settings.stock or self.settings.editable else patches.built_in()
        if isinstance(origin, Release):
            ours = [patch for patch in ours if patch.fits(origin.version)]
        return [*ours, *self.build.user_patches]

    def _patch(self, job: Job, tree: Path, version: str) -> tuple[list[Patch], list[SpeedUp]]:
        if not (wanted := speedups.wanted(self.build)):
            return self._apply(job, tree, version), []
        before = trees.stamp_each(tree)
        applied = self._apply(job, tree, version)
        patched = {name for name, _ in before.items() ^ trees.stamp_each(tree).items()}
        return applied, speedups.apply(job, wanted, tree, version, patched)

    def _apply(self, job: Job, tree: Path, version: str) -> list[Patch]:
        applied = []
        for patch in self._patches():
            if version != vllm_project.UNKNOWN_VERSION and not patch.fits(version):
                continue
            try:
                patches.apply(job.task, patch, tree, job.scratch)
                applied.append(patch)
            except PatchError:
                if patch.versions is None or isinstance(self.build.origin, Release):
                    raise
                job.task.note(f"Our patch {patch.name} doesn't fit, and is left out.", warning=True)
        return applied

    def _files(self, folder: Path) -> list[Path]:
        ours = (self.settings.work_dir, self.settings.cache_dir, self.settings.out)
        return trees.sources_in(folder, skip=(*ours, folder / "rocmbuild.toml"))

    def _fingerprint(self, folder: Path) -> str:
        names = self._files(folder)
        if self.settings.editable:  # Python runs those files where they are.
            names = [name for name in names if name.parts[0] not in ("vllm", "tests", "docs")]
        return trees.fingerprint(folder, names)
