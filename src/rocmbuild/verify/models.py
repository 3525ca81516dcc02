"""The `registry` and `model` checks: vLLM lists each model, and its code works."""

import difflib

from rocmbuild.checks import Check
from rocmbuild.verify.checked_environment import Findings, Subject
from rocmbuild.verify.prober import ProbeFailed

# Common sizes, for which even a swap of width and height goes unnoticed, and some that show it.
IMAGE_SIZES = ((448, 448), (640, 480), (1920, 1080), (1084, 820), (820, 1084), (300, 1400))


def climb_registry(subject: Subject) -> Check:
    findings = Findings("registry")
    listed = subject.prober.ask("model_registry", list[str])
    for model in subject.models:
        if model not in listed:
            close = difflib.get_close_matches(model, listed, n=1, cutoff=0.9)
            fix = f"Did you mean {close[0]}? Otherwise it" if close else "It"
            findings.add("fail", f"ModelRegistry has no {model}", f"{fix} needs a newer --vllm.")
    return findings.check(f"ModelRegistry lists {', '.join(subject.models)}")


def climb_model(subject: Subject) -> Check:
    findings, compared = Findings("model", subject.tolerated), 0
    for model in subject.models:
        try:
            counts = subject.prober.ask(
                "model_class",
                list[tuple[int, int, int, int]],
                architecture=model,
                sizes=IMAGE_SIZES,
                arch=next(iter(subject.archs), "gfx1151"),
            )
        except ProbeFailed as failure:
            version = subject.installed.versions.get("transformers", "none")
            findings.add(
                "fail",
                f"{model} doesn't load with transformers {version}: {failure}",
                "MiniCPM-V 4.6 needs transformers 5.7. One that is much newer than vLLM can break"
                " it too: build with --exclude-newer and a date soon after that vLLM's.",
            )
            continue
        compared += len(counts)
        for width, height, placeholders, embeddings in counts:
            if placeholders != embeddings:
                findings.add_problem(
                    model,
                    f"a {width}x{height} image gets {placeholders} placeholders for"
                    f" {embeddings} embeddings",
                    "Build with --exclude-newer and a date soon after this vLLM's.",
                )
    sizes = f"; token counts agree for {compared} image sizes" if compared else ""
    return findings.check(f"{', '.join(subject.models)} imports{sizes}")
