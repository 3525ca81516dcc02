"""Call one probe, and print its answer or its exception as one line of JSON.

A probe's name is that of a function in installation.py, or of a module with a function `probe`.
"""

import gc
import importlib
import json
import os
import sys
import traceback

import installation


def main(name: str, arguments: str) -> None:
    # torch, vLLM and their libraries print as they like, so stdout is kept for the answer alone.
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    # Their imports make millions of objects that stay, and each collection walks through those.
    gc.set_threshold(200_000)
    # vLLM starts `python -m vllm...`, which would import a checkout in the current folder.
    os.environ["PYTHONSAFEPATH"] = "1"
    try:
        probe = getattr(installation, name, None) or importlib.import_module(name).probe
        body = {"answer": probe(**json.loads(arguments))}
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        body = {"error": f"{type(error).__name__}: {first_line}"}
    print("\n" + json.dumps(body), file=reply, flush=True)
    sys.stdout.flush()
    os._exit(0)  # A GPU run time can hang or crash on its way out, which proves nothing.


if __name__ == "__main__":
    main(*sys.argv[1:])
