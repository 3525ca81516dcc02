"""Each patch fixes a fault that stock vLLM has, and what is left out can't be reached."""

import json
import os
import random
import shutil
import subprocess
from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.kernels import omissions
from rocmbuild.models import recipes
from rocmbuild.settings import Settings

SWEEP = """
import importlib.util, json, random, sys
from PIL import Image
from transformers import MiniCPMV4_6ImageProcessor
from vllm.model_executor.models import minicpmv4_6 as ours
from vllm.multimodal.parse import ImageSize

spec = importlib.util.spec_from_file_location(ours.__name__ + "_stock", sys.argv[1])
spec.loader.exec_module(stock := importlib.util.module_from_spec(spec))
processor, pick, wrong = MiniCPMV4_6ImageProcessor(), random.Random(0), {"ours": 0, "stock": 0}
for _ in range(300):
    size = ImageSize(pick.randint(32, 1500), pick.randint(32, 1500))
    made = processor([Image.new("RGB", size)], return_tensors="pt")
    embeddings = sum(int(rows) * int(columns) // 16 for rows, columns in made["target_sizes"])
    for name, module in (("ours", ours), ("stock", stock)):
        info = object.__new__(module.MiniCPMV4_6ProcessingInfo)
        info.get_image_processor = lambda **_: processor
        columns, rows = info._compute_visual_tokens(size)[0]
        seen = (info.get_num_image_tokens(size), [rows, columns])
        wrong[name] += seen != (embeddings, made["grids"][0])
print(json.dumps(wrong))
"""
# For each size of video: the tokens that the vision tower makes of a frame, the places that our and
# stock vLLM leave for them, and the length of our prompt for the 32 frames that vLLM takes.
VIDEOS = """
import importlib.util, json, re, sys
import numpy
from transformers import MiniCPMV4_6ImageProcessor
from vllm.model_executor.models import minicpmv4_6 as model
from vllm.multimodal import parse as ours

spec = importlib.util.spec_from_file_location(ours.__name__ + "_stock", sys.argv[1])
spec.loader.exec_module(stock := importlib.util.module_from_spec(spec))
processor, counts = MiniCPMV4_6ImageProcessor(), []
prompter = object.__new__(model.MiniCPMV4_6MultiModalProcessor)
prompter.info = info = object.__new__(model.MiniCPMV4_6ProcessingInfo)
info.get_image_processor, info.get_tokenizer = lambda **_: processor, lambda: None
info.get_video_max_slice_num = lambda: processor.max_slice_nums

def prompt(parse, video, frames):
    size = parse.VideoProcessorItems([video]).get_frame_size(0)
    return re.findall(r"(?s)<.*?>|.", prompter.get_video_prompt_texts(size, frames))

for width, height in json.loads(sys.argv[2]):
    video = numpy.zeros((1, height, width, 3), numpy.uint8)
    made = sum(int(a) * int(b) // 16 for a, b in processor([video[0]])["target_sizes"])
    places = [prompt(parse, video, 1).count("<|video_pad|>") for parse in (ours, stock)]
    counts.append([made, *places, len(prompt(ours, video, 32))])
print(json.dumps(counts))
"""
# A Strix Halo, as far as amdsmi and torch tell vLLM of it.
A_GPU = """
import amdsmi, torch, types
amdsmi.amdsmi_init = amdsmi.amdsmi_shut_down = lambda *args: None
amdsmi.amdsmi_get_processor_handles = lambda: ["gpu"]
torch.cuda.get_device_properties = lambda device: types.SimpleNamespace(gcnArchName="gfx1151")
def asic_info(handle):
    if BROKEN: raise OSError("the driver says no")
    return {"device_id": "0x1586", "target_graphics_version": "gfx1151"}
amdsmi.amdsmi_get_gpu_asic_info = asic_info
from vllm.platforms import current_platform
assert current_platform.is_rocm()
"""
MOE = """
from vllm.model_executor.layers.fused_moe.fused_moe import get_moe_configs
print("table:", bool(get_moe_configs(128, 768, "int4_w4a16")))
"""
LEFT_OUT = """
import torch, vllm._C
op = torch.ops._C.paged_attention_v1.default
samples = {"Tensor": torch.zeros(1), "int": 1, "float": 1.0, "str": "auto"}
arguments = [samples.get(str(argument.type)) for argument in op._schema.arguments]
op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CUDA), *arguments)
"""


def said_by(*command):
    return subprocess.run(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ).stdout


def python(venv, code, *arguments):
    return said_by(venv / "bin/python", "-I", "-c", code, *arguments)


def test_minicpm_agrees_with_the_real_processor_on_300_sizes(real, stock_source):
    said = python(real.venv, SWEEP, stock_source / "vllm/model_executor/models/minicpmv4_6.py")
    wrong = json.loads(said.splitlines()[-1])
    print(wrong)
    assert wrong["ours"] == 0 < wrong["stock"]


def test_minicpm_sees_whole_video_frames_and_its_recipe_has_room_for_them(real, stock_source):
    pick = random.Random(0)
    sizes = [(1280, 720), (224, 224), (1080, 1920), (3840, 2160)]
    sizes += [(pick.randint(64, 2000), pick.randint(64, 2000)) for _ in range(30)]
    said = python(real.venv, VIDEOS, stock_source / "vllm/multimodal/parse.py", json.dumps(sizes))
    made, ours, stock, lengths = zip(*json.loads(said.splitlines()[-1]), strict=True)
    assert ours == made and 32 * made[0] == 14208
    assert stock[0] < made[0] / 2 and stock[1] > made[1]
    assert max(lengths) + 4096 < recipes.load()["minicpm-v-4.6"].flags["max-model-len"]


def test_clang_compiles_spinloop(real, stock_source):
    headers = said_by(
        real.venv / "bin/python", "-c", "import sysconfig as s; print(s.get_path('include'))"
    )
    clang = ["/usr/lib/llvm-22/bin/clang++", "-fsyntax-only", "-mmwaitx", f"-I{headers.strip()}"]
    assert "Never use <mwaitxintrin.h>" in said_by(*clang, stock_source / "csrc/spinloop.cpp")
    assert said_by(*clang, real.source / "csrc/spinloop.cpp") == ""


def test_a_failure_of_amdsmi_is_reported_as_that(real, clone, stock_source):
    code = f"BROKEN = True{A_GPU}print('started')"
    said = python(real.venv, code)
    assert "the driver says no" in said and said.endswith("started\n")
    name = "vllm/platforms/rocm.py"
    files.copy(stock_source / name, next(clone.glob("lib/*/site-packages")) / name)
    assert "cannot import name 'current_platform'" in python(clone, code)


def test_strix_halos_moe_table_is_loaded(real, clone):
    assert "table: True" in python(real.venv, f"BROKEN = False{A_GPU}{MOE}")
    (table,) = clone.glob("lib/*/site-packages/vllm/**/*AMD_Radeon_8060S*.json")
    table.rename(str(table).replace("AMD_Radeon_8060S", "Radeon_8060S_Graphics"))  # As in stock.
    assert "table: False" in python(clone, f"BROKEN = False{A_GPU}{MOE}")


def test_an_op_that_was_left_out_names_the_flag(real, stock_source):
    if "--all-kernels" in real.flags:
        pytest.skip("nothing was left out")
    assert "Build with rocmbuild all --all-kernels" in python(real.venv, LEFT_OUT)


V1, VARIANTS = "paged-attention-v1-v2", "attention-variants"
MIXER = "vllm/model_executor/layers/mamba/mamba_mixer.py"
QUICK = "vllm/distributed/device_communicators/quick_all_reduce.py"


@pytest.mark.parametrize(
    ("file", "old", "new", "doubted"),
    [
        ("vllm/logger.py", "import os", "import os  # paged_attention_v1", []),
        ("vllm/logger.py", "import os", "from vllm._custom_ops import paged_attention_v2", [V1]),
        ("vllm/logger.py", "import os", "op = getattr(ops, f'paged_attention_v{n}')", [V1]),
        ("vllm/platforms/rocm.py", "and head_size == 128", "and head_size >= 64", [VARIANTS]),
        ("vllm/platforms/rocm.py", "_ON_GFX9 = any(", "_ON_GFX9 = not any(", [VARIANTS]),
        (
            "vllm/v1/attention/ops/chunked_prefill_paged_decode.py",
            "if use_custom:",
            "if 1:",
            [VARIANTS],
        ),
        ("csrc/topk.cu", "#include <algorithm>", "auto f = &paged_attention;", [VARIANTS]),
        (MIXER, "gate_p,\n                time", "None,\n                time", ["scan-variants"]),
        (MIXER, "gate_p=gate_p", "gate_p=None", ["scan-variants"]),
        ("vllm/logger.py", "import os", "scan = ops.selective_scan_fwd", ["scan-variants"]),
        ("csrc/cuda_compat.h", "deviceProp.warpSize", "64", ["wave64-topk"]),
        ("csrc/rocm/skinny_gemms.cu", "= on_gfx1x()", "= false", ["wave64-gemms"]),
        ("csrc/rocm/attention.cu", "bool is_navi = is_navi_gpu()", "bool is_navi = 0", [VARIANTS]),
        (QUICK, '"gfx95"]', '"gfx95", "gfx11"]', ["quickreduce"]),
    ],
)
def test_the_guard_notices_each_new_way_to_the_kernels(
    stock_source, tmp_path, file, old, new, doubted
):
    tree = Path(shutil.copytree(stock_source, tmp_path / "tree", copy_function=os.link))
    assert old in (tree / file).read_text()
    files.write(tree / file, (tree / file).read_text().replace(old, new, 1))
    wanted = omissions.wanted("0.22.0", Settings(), ["gfx1151"])
    ours = [one.patch.name for one in wanted if one.is_expected]
    for pristine in (stock_source, None):  # Of a release, a build reads only the patched files.
        guard = omissions.Guard(tree, pristine, {file})
        changed = [
            name.removeprefix("omit-").removesuffix(".patch")
            for name, omission in omissions.omissions().items()
            if name in ours and guard.doubt_of(omission)
        ]
        assert changed == doubted
