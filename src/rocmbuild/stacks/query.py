"""Which stacks can build a vLLM source for some targets, and which is the default."""

from msgspec import Struct

from rocmbuild.errors import UsageError
from rocmbuild.stacks.catalogue import Catalogue, Stack
from rocmbuild.stacks.releases import Facts, is_among


class StackQuery(Struct, frozen=True):
    archs: tuple[str, ...]
    vllm: Facts | None
    catalogue: Catalogue

    @property
    def version(self) -> str | None:
        """The vLLM version that is compared with the catalogue's version ranges."""
        return self.catalogue.likeness(self.vllm)[0] if self.vllm else None

    @property
    def torch(self) -> str:
        return self.vllm.torch if self.vllm else ""

    def lack(self, stack: Stack) -> str | None:
        """Return why a build with `stack` is impossible, as in "has no torch for gfx906"."""
        if not stack.covers(self.archs):
            return f"has no torch for {' with '.join(self.archs)}"
        if self.vllm and not stack.has_torch(self.vllm.torch):
            return f"has no torch {self.vllm.torch}, which vLLM {self.vllm.version} needs"
        return None

    def objection(self, stack: Stack) -> str | None:
        """Return why `stack` is impossible, or is known to fail."""
        lack = self.lack(stack)
        return f"it {lack}" if lack else stack.failure(self.archs, self.version)

    def workable(self) -> list[Stack]:
        return [stack for stack in self.catalogue.stacks.values() if not self.objection(stack)]

    def alternatives(self) -> str:
        """Return the fix for an impossible request."""
        if names := [stack.rocm for stack in self.workable()]:
            return f"Use --rocm {' or '.join(names)}."
        if not any(stack.covers(self.archs) for stack in self.catalogue.stacks.values()):
            return "Build each target alone."
        return (
            "Upgrade rocmbuild, or name a ROCm with --rocm and an index that has that torch with"
            " --torch-index."
        )

    def default(self) -> Stack:
        """Return the pip SDK to take: the source's own, a preferred one, or else the oldest."""

        def rank(stack: Stack) -> tuple[bool, bool]:
            if not (vllm := self.vllm):
                return False, False
            preferred = stack.preferred_for and is_among(self.version or "0", stack.preferred_for)
            return stack.rocm != vllm.rocm, not preferred

        workable = self.workable()
        if defaults := [stack for stack in workable if stack.default]:
            return min(defaults, key=rank)
        wanted = f"torch {self.vllm.torch}" if self.vllm else "torch"
        wanted += f" for {' with '.join(self.archs)}"
        for stack in () if workable else reversed(self.catalogue.stacks.values()):
            if not self.lack(stack):
                raise UsageError(
                    f"Only ROCm {stack.rocm} has a {wanted}, and {self.objection(stack)}.",
                    f"To build with it anyway, pass --rocm {stack.rocm}.",
                )
        if not workable:
            raise UsageError(f"No stack has a {wanted}.", self.alternatives())
        raise UsageError(
            f"AMD's pip SDK has no {wanted}.",
            f"Install ROCm {workable[-1].rocm}, and pass --rocm {workable[-1].rocm}.",
        )
