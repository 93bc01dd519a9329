"""Captured problems show the maths, whoever wrote it and however it is decorated."""

import re
import sys
import types

import pytest
import torch
import transformers
from transformers.models.llama import modeling_llama

from kettle import KettleError
from kettle.authoring.new import write_captured

SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 50}
DECODER = SMALL | {"intermediate_size": 32, "num_key_value_heads": 1, "head_dim": 8}
CONFIGS = {
    "llama": DECODER,
    "qwen3": DECODER,
    "gemma": DECODER,
    "gpt2": SMALL | {"bos_token_id": 0, "eos_token_id": 0},
    "bert": SMALL | {"intermediate_size": 32},
}
X, HEADS = torch.randn(2, 6, 16), torch.randn(2, 6, 2, 8).transpose(1, 2)
TABLES = (*torch.randn(2, 1, 6, 8),)


def layer(family, path):
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family])
    return transformers.AutoModel.from_config(config).eval().get_submodule(path)


def captured(folder, subject, *args):
    """The problem's text, once it has given the subject's own bits."""
    write_captured(path := folder / "problem.py", subject, [(args, {})], (), ())
    problem = types.ModuleType("captured")
    problem.__file__ = str(path)
    exec(path.read_text(), vars(problem))
    run = getattr(problem, "run", None) or problem.Model(*problem.get_init_inputs())
    torch.testing.assert_close(run(*args), subject(*args), rtol=0, atol=0)
    return path.read_text()


@pytest.mark.parametrize(
    ("family", "path", "args", "maths"),
    [
        ("llama", "norm", [X], "torch.rsqrt(variance + self.variance_epsilon)"),
        ("qwen3", "layers.0.mlp", [X], "silu(input)"),
        ("gemma", "norm", [X], "1.0 + self.weight.float()"),
        ("gemma", "layers.0.mlp", [X], "approximate='tanh'"),
        ("gpt2", "h.0.mlp", [X], "torch.addmm("),
        ("bert", "encoder.layer.0.attention.output", [X, X * 2], "hidden_states + input_tensor"),
    ],
)
def test_a_small_layer_needs_no_transformers(tmp_path, monkeypatch, family, path, args, maths):
    text = captured(tmp_path, layer(family, path), *args)
    assert maths in text
    for name in [name for name in sys.modules if name.startswith("transformers")]:
        monkeypatch.setitem(sys.modules, name, None)
    exec(f"{text}\nModel()", {"__file__": str(tmp_path / "problem.py")})


def test_a_decorated_function_comes_with_its_helpers_and_defaults(tmp_path):
    text = captured(tmp_path, modeling_llama.apply_rotary_pos_emb, HEADS, HEADS * 2, *TABLES)
    assert re.findall(r"(?m)^(?:def \w+|@.*|.*transformers.*)", text) == [
        *("def apply_rotary_pos_emb", "def rotate_half", "def run", "def get_inputs")
    ]
    assert "unsqueeze_dim=1" in text


def test_an_imported_layer_shows_its_maths_and_not_its_decorators(tmp_path):
    text = captured(tmp_path, layer("llama", "layers.0.self_attn"), X, TABLES, None)
    assert "import LlamaAttention" in text
    assert set(re.findall(r"(?m)^# def (\w+)", text)) == {
        *("apply_rotary_pos_emb", "rotate_half", "eager_attention_forward", "repeat_kv")
    }


def test_a_patched_library_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(modeling_llama.LlamaRMSNorm, "forward", lambda self, x: x)
    with pytest.raises(KettleError, match=r"LlamaRMSNorm\.forward has been replaced"):
        captured(tmp_path, layer("llama", "norm"), X)


def doubled(function):
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@doubled
def shifted(x, by=1):
    return x + by


@pytest.mark.parametrize("subject", [shifted, lambda x: shifted(x, 3)])
def test_a_wrapper_that_hides_its_function_is_applied_once(tmp_path, subject):
    assert "@doubled\ndef shifted(x, by=1)" in captured(tmp_path, subject, X)
