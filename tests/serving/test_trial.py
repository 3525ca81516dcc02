"""serve --trial, against a stand-in server and a stand-in hub."""

import json
import os
import random
from pathlib import Path

import pytest

from rocmbuild import files
from rocmbuild.serving import trial as cut_down
from tests.models.standin_hub import hub
from tests.serving import standin_server
from tests.serving.kit import alone, ask, checkpoint  # noqa: F401

TEXT = {"num_hidden_layers": 64, "layer_types": (["linear"] * 3 + ["full"]) * 16, "head_dim": 256}
CONFIG = {"architectures": ["Model"], "text_config": TEXT, "quantization_config": {"bits": 4}}


def trial(model, faults=None):
    return ask("serve", model, "--trial", "--arch=gfx1151", standin_server.install(faults or {}))


def test_only_the_small_files_are_fetched_and_any_answer_passes(monkeypatch):
    folder = checkpoint("real", CONFIG)
    for name in ("tokenizer.json", "chat_template.jinja", "model.safetensors.index.json"):
        (folder / name).write_text("{}")
    with hub(folder, monkeypatch) as downloaded:
        answer = trial("a/b")
    (start,) = standin_server.starts()
    assert answer["code"] == 0 and len(answer["trial"]) == 8
    assert sorted(downloaded) == start["files"]
    assert start["files"] == ["chat_template.jinja", "config.json", "tokenizer.json"]
    assert "--load-format dummy" in start["words"] and not list(Path().glob("rocmbuild-trial-*"))
    cut = TEXT | {"num_hidden_layers": 4, "layer_types": TEXT["layer_types"][:4]}
    assert start["config"] == CONFIG | {"text_config": cut}


@pytest.mark.parametrize(("fault", "ready"), [("crashes", False), ("dies", True)])
def test_a_server_that_fails_is_explained(fault, ready):
    answer = trial(checkpoint("m", CONFIG), {"dummy": fault})
    assert (answer["code"], answer["ready"], answer["error"]["kind"]) == (7, ready, "wrong-arch")


def test_a_model_that_the_hub_refuses_is_a_fetch_error(monkeypatch):
    with hub(checkpoint("real", CONFIG), monkeypatch, token="other"):
        answer = trial("a/b")
    assert answer["code"] == 4 and "HF_TOKEN" in answer["error"]["fix"]


def test_every_kind_of_layer_is_kept_and_every_list_fits(tmp_path):
    pick = random.Random(0)
    for _ in range(50):
        layers = pick.randint(3, 40)
        kinds = pick.choices("abc", (8, 2, 1), k=layers)
        config = {"num_hidden_layers": layers, "layer_types": kinds, "widths": [*range(layers)]}
        config["hybrid_override_pattern"] = "".join(pick.choices("M*-", k=layers))
        config["no_rope_layers"] = pick.choices((0, 1), (1, 9), k=layers)
        files.write(tmp_path / "in/config.json", json.dumps(config))
        kept, _ = cut_down.write(tmp_path / "in", files.fresh(tmp_path / "out"))
        cut = json.loads((tmp_path / "out/config.json").read_text())
        assert cut.pop("num_hidden_layers") == kept and {*map(len, cut.values())} == {kept}
        for name in ("layer_types", "hybrid_override_pattern", "no_rope_layers"):
            assert set(cut[name]) == set(config[name])


def test_a_gptq_trial_gets_the_headers_that_say_which_layers_are_quantized(monkeypatch):
    folder = checkpoint("real", CONFIG | {"quantization_config": {"quant_method": "gptq"}})
    entries = {"mlp.qweight": {"dtype": "I32", "shape": [1], "data_offsets": [0, 4]}}
    cut_down.write_headers(entries, folder)
    os.truncate(folder / "model.safetensors", 1 << 20)
    written = []
    monkeypatch.setattr(cut_down, "write_headers", lambda got, _: written.append(json.dumps(got)))
    with hub(folder, monkeypatch) as downloaded:
        for model in ("a/b", folder):
            assert trial(model).get("error") is None
    assert list(map(json.loads, written)) == [entries] * 2 and downloaded == ["config.json"]
