import json

import huggingface_hub
import pytest
from safetensors.torch import load_file

from tests.manual.following import follow


@pytest.mark.slow
def test_a_language_model_is_sized_tuned_and_exported(site):
    try:
        huggingface_hub.hf_hub_download(
            "HuggingFaceTB/SmolLM2-135M-Instruct", "config.json", force_download=True
        )
    except Exception as error:  # the client has many ways to say so
        pytest.skip(f"the page's model cannot be downloaded: {error}")
    assert {each.code for each in follow("docs/walkthrough-language-model.md", site)} == {0}
    (tuned,) = site.results()
    assert (tuned["status"], tuned["steps_done"]) == ("ok", 6)
    assert tuned["eval_loss"] < 7  # random weights would give 10.8
    assert json.loads((site.folder / "tuned/adapter_config.json").read_text())["r"] == 8
    adapter = load_file(site.folder / "tuned/adapter_model.safetensors")
    assert {bool(value.any()) for name, value in adapter.items() if "lora_B" in name} == {
        True
    }  # they began at 0
