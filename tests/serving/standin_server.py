"""A stand-in for `vllm serve`, whose speed and faults depend on its flags.

scripts/rehearse daily runs the same commands against a real server.
"""

import json
from pathlib import Path

from rocmbuild import files
from tests.serving import standin_model
from tests.serving.kit import program

_SOURCE = """
import http.server, threading, time
sys.path.append(os.path.dirname(__file__))
from standin_model import answer
words, faults = " ".join(sys.argv), json.load(open("faults.json"))
fault = next((faults[sign] for sign in faults if sign != "noise" and sign in words), None)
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

pair = threading.Barrier(2)

def choice_for(body):
    prompt, length, spoilt = str(body.get("messages")), body.get("max_tokens", 0), fault
    if fault == "is wrong under load" and body:
        try:
            pair.wait(5)
            spoilt = "is wrong"
        except threading.BrokenBarrierError:
            pass
    if fault == "is wrong for long prompts" and len(prompt) > 3000:
        spoilt = "is wrong"
    noise = faults.get("noise", 0)
    tokens = [] if fault == "says nothing" else answer(prompt, length, noise, os.getpid(), spoilt)
    lists = [[{"token": word, "logprob": value} for word, value in one.items()] for one in tokens]
    content = [{**listed[0], "top_logprobs": listed} for listed in lists]
    has_logprobs = body.get("logprobs") and fault != "has no logprobs"
    return {
        "text": "",
        "message": {"content": "!" * length if fault == "has NaN" else ""},
        "logprobs": {"content": content} if has_logprobs else None,
        "finish_reason": "length",
    }

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        if body and fault == "dies":
            print("RuntimeError: HIP error: invalid device function", flush=True)
            os._exit(0)
        choice = choice_for(body)
        # The count of tokens sets the speed. Its steps are far larger than a machine's noise.
        power = fault if isinstance(fault, int) else 9 if fault else 4
        usage = {"completion_tokens": 0 if fault == "says nothing" else 10**power}
        text = json.dumps({"data": [{"id": "m"}], "choices": [choice], "usage": usage})
        self.send_response(200)
        self.end_headers()
        text = f"data: {text}\\n\\ndata: [DONE]" if body.get("stream") else text
        self.wfile.write(text.encode())

    do_POST = do_GET

port = int(sys.argv[sys.argv.index("--port") + 1])
http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
"""


def install(faults: dict, vllm: str = "0.36.0") -> str:
    """`faults` maps a word of the command line to a fault, or to the speed as a power of ten.

    Its entry "noise" is the rounding error in every server's logits. A faulty server is fastest.
    """
    Path("faults.json").write_text(json.dumps(faults))
    Path("starts").write_text("")
    program(Path("v/bin/vllm"), _SOURCE)
    files.copy(Path(standin_model.__file__), Path("v/bin/standin_model.py"))
    program(Path("v/bin/python"), "print(json.dumps({'answer': ['Model']}))")
    files.fresh(Path("v/lib/python3.12/site-packages")).joinpath(f"vllm-{vllm}.dist-info").mkdir()
    return "--venv=v"


def starts() -> list[dict]:
    return [json.loads(line) for line in Path("starts").read_text().splitlines()]
