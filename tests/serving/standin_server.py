"""A stand-in for `vllm serve`, whose speed and faults depend on its flags.

scripts/rehearse-daily runs the same commands against a real server.
"""

import json
from pathlib import Path

from rocmbuild import files
from tests.serving.kit import program

_SOURCE = """
import http.server, time
words, faults = " ".join(sys.argv), json.load(open("faults.json"))
fault = next((fault for sign, fault in faults.items() if sign in words), None)
model = sys.argv[2]
with open("starts", "a") as file:
    listed = sorted(os.listdir(model)) if os.path.isdir(model) else []
    config = json.load(open(f"{model}/config.json")) if listed else None
    print(json.dumps({"words": words, "files": listed, "config": config}), file=file)
if fault == "crashes":
    sys.exit("RuntimeError: HIP error: invalid device function")
if fault == "stops tune":
    os.kill(os.getppid(), 2)
if fault in ("hangs", "stops tune"):
    time.sleep(600)

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if body and fault == "dies":
            print("RuntimeError: HIP error: invalid device function", flush=True)
            os._exit(0)
        tokens = {"a": -9, "b": -0.1} if fault == "is wrong" else {"a": -0.1, "b": -9}
        logprobs = {"tokens": [max(tokens, key=tokens.get)], "top_logprobs": [tokens]}
        choice = {"text": "", "message": {}, "logprobs": logprobs, "finish_reason": "length"}
        # The count of tokens sets the speed. Its steps are far larger than a machine's noise.
        usage = {"completion_tokens": 10 ** (fault if isinstance(fault, int) else 4)}
        text = json.dumps({"data": [{"id": "m"}], "choices": [choice], "usage": usage})
        self.send_response(200)
        self.end_headers()
        text = f"data: {text}\\n\\ndata: [DONE]" if body.get("stream") else text
        self.wfile.write(text.encode())

    do_POST = do_GET

port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.HTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


def install(faults: dict, vllm: str = "0.36.0") -> str:
    """`faults` maps a word of the command line to a fault, or to the speed as a power of ten."""
    Path("faults.json").write_text(json.dumps(faults))
    Path("starts").write_text("")
    program(Path("v/bin/vllm"), _SOURCE)
    program(Path("v/bin/python"), "print(json.dumps({'answer': ['Model']}))")
    files.fresh(Path("v/lib/python3.12/site-packages")).joinpath(f"vllm-{vllm}.dist-info").mkdir()
    return "--venv=v"


def starts() -> list[dict]:
    return [json.loads(line) for line in Path("starts").read_text().splitlines()]
