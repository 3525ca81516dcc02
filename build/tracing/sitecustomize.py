"""Note each file that Python reads and each program that it starts, as CMake's JSON trace would.

call_backend.py traces the backend with this module, and puts this folder on PYTHONPATH, so that
Python also runs the module before each of the project's own scripts, such as a code generator.
"""

import json
import os
import sys

VARIABLE = "_ROCMBUILD_TRACE"


def record(path, script):
    def write(command, args):
        print(json.dumps({"cmd": command, "args": args, "file": script}), file=trace, flush=True)

    def hook(event, args):
        if event == "subprocess.Popen":
            words = [args[1]] if isinstance(args[1], str) else args[1]
            write("execute_process", [os.fsdecode(word) for word in words])
        elif event == "os.system":
            write("execute_process", [os.fsdecode(args[0])])
        elif event == "open" and not isinstance(args[0], int) and not args[2] & os.O_WRONLY:
            if os.path.isdir(args[0]):
                return
            caller = sys._getframe().f_back
            while caller and caller.f_globals.get("__name__") == "shutil":
                caller = caller.f_back
            # setuptools only copies these files into the wheel, so they affect no other output.
            if not (caller and caller.f_globals.get("__name__", "").endswith(".file_util")):
                write("open", [os.path.abspath(os.fsdecode(args[0]))])

    trace = open(path, "a")  # noqa: SIM115
    write("traced", [script])
    sys.addaudithook(hook)


if VARIABLE in os.environ:
    source, trace_file = json.loads(os.environ[VARIABLE])
    program = os.path.abspath(sys.argv[0])
    # hipify reads all of csrc, and runs again for every edit there.
    is_own = program.startswith(f"{source}/") and not program.endswith("/hipify.py")
    if is_own and program.endswith(".py"):
        record(trace_file, program)
