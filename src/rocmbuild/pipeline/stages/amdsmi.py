"""`amdsmi`: make a wheel that provides `import amdsmi` from the build's unmodified ROCm tree."""

from pathlib import Path

from rocmbuild import files
from rocmbuild.compile import backend
from rocmbuild.engine.stage import Inputs, Job, Keyed
from rocmbuild.errors import CheckError
from rocmbuild.pipeline.outcomes import AmdsmiWheel, BuildVenv, Compilers
from rocmbuild.pipeline.request import BuildStage
from rocmbuild.shipped import shipped
from rocmbuild.wheels import write

_FIX = "Install amd-smi-lib (Debian: amd-smi and libamd-smi-dev) of the same ROCm release."


class _Inputs(Inputs, frozen=True):
    rocm: str
    files: Keyed[dict[str, Path | bytes]]
    venv: Keyed[Path]
    """Not in the cache key: it only supplies packages for testing the wheel."""


class Amdsmi(BuildStage[_Inputs, AmdsmiWheel]):
    name = "amdsmi"
    needs = ("venv", "torch")
    runs_beside = True
    outcome = AmdsmiWheel

    def inputs(self) -> _Inputs:
        members = self._members()
        hashes = {
            name: files.sha256(content)[:12] if isinstance(content, Path) else content.decode()
            for name, content in members.items()
        }
        return _Inputs(
            rocm=self.made[Compilers].rocm.version,
            files=Keyed(members, hashes),
            venv=Keyed(self.made[BuildVenv].venv),
        )

    @staticmethod
    def run(inputs: _Inputs, job: Job) -> AmdsmiWheel:
        members, version = inputs.files.value, f"{inputs.rocm}+b{job.digest}"
        compiled = any(".so" in name for name in members)
        wheel = write.make(
            job.scratch,
            "amdsmi",
            version,
            members,
            summary=f"AMD SMI's Python binding, from ROCm {inputs.rocm}",
            tag="py3-none-linux_x86_64" if compiled else "py3-none-any",
        )
        prober = backend.with_wheel(job, inputs.venv.value, wheel)
        library = prober.require("amdsmi_library", str, "ROCm's amdsmi doesn't work", _FIX)
        pin = backend.keep(job, wheel)
        return AmdsmiWheel(
            summary=f"imports, with {Path(library).name or 'its library'}",
            files=(job.out / wheel.name,),
            wheels=(pin,),
        )

    def _members(self) -> dict[str, Path | bytes]:
        rocm = self.made[Compilers].rocm
        if self.request.sdk_family:
            # A copy would load a second library, and torch would then find no GPU.
            site = rocm.root.parent
            for folder in site.glob("_rocm_sdk_core*/share/amd_smi"):
                return _starter(f"{folder.relative_to(site)}\n")
        elif rocm.amdsmi:
            # The package is all that its packaging files install, and newer releases have none.
            members: dict[str, Path | bytes] = {**write.members_of(rocm.amdsmi, "amdsmi/")}
            wrapper = rocm.amdsmi / "amdsmi_wrapper.py"
            text = wrapper.read_text() if wrapper.exists() else ""
            name = "libamd_smi_python.so" if "libamd_smi_python.so" in text else "libamd_smi.so"
            # The binding looks in its own folder, so it also works with no ROCm on the path.
            for library in sorted(rocm.lib.glob("libamd_smi.so*"))[-1:]:
                members.setdefault(f"amdsmi/{name}", library)
            return members | _starter("")
        raise CheckError(f"ROCm {rocm.version} at {rocm.root} has no share/amd_smi.", _FIX)


def _starter(search_path: str) -> dict[str, Path | bytes]:
    """Return the files by which every Python of the environment loads amdsmi before torch."""
    return {
        "rocmbuild_amdsmi.pth": f"{search_path}import rocmbuild_amdsmi\n".encode(),
        "rocmbuild_amdsmi.py": shipped("build") / "amdsmi_first.py",
    }
