"""Run in a project's folder: call one hook of its build backend, with no isolation.

With a fourth argument, each file that the backend reads and each program that it starts is added
to that file, as a line in the form of CMake's JSON trace.
"""

import importlib
import json
import operator
import os
import sys


def record(trace):
    def hook(event, args):
        if event == "subprocess.Popen":
            words = [args[1]] if isinstance(args[1], str) else args[1]
            line = {"cmd": "execute_process", "args": [os.fsdecode(word) for word in words]}
        elif event == "open" and not isinstance(args[0], int) and not args[2] & os.O_WRONLY:
            if os.path.isdir(args[0]):
                return
            caller = sys._getframe(1)
            while caller.f_globals.get("__name__") == "shutil":
                caller = caller.f_back
            # This is setuptools copying the package into the wheel, which reads nothing into it.
            if caller.f_globals.get("__name__", "").endswith(".file_util"):
                return
            line = {"cmd": "open", "args": [os.path.abspath(os.fsdecode(args[0]))]}
        else:
            return
        print(json.dumps({**line, "file": here}), file=trace, flush=True)

    here = os.path.abspath("setup.py")
    sys.addaudithook(hook)


name, hook, out, *trace = sys.argv[1:]
for path in trace:
    record(open(path, "w"))  # noqa: SIM115
module, _, attribute = name.partition(":")
backend = importlib.import_module(module)
if hook == "build_editable":
    # That hook resets the commands, then looks their settings up by their classes' names, which
    # plug-ins change. Without its settings, build_ext would compile in a temporary folder.
    importlib.import_module("setuptools.command.build_ext").build_ext.command_name = "build_ext"
getattr(operator.attrgetter(attribute)(backend) if attribute else backend, hook)(out)
