"""Hugging Face's models, for none of which kettle has any code. All that imports it is here."""

import copy
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import kettle
from kettle.acceleration.matching import find_match
from kettle.acceleration.problems import Subject
from kettle.acceleration.survey import record_calls
from kettle.acceleration.survey.heads import find_heads
from kettle.acceleration.usage import Usage
from kettle.executor.opening import lending

README = (Path(__file__).parents[2] / "README.md").read_text(encoding="utf-8")
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 211}
DECODER = {"intermediate_size": 96, "num_key_value_heads": 2, "head_dim": 16}
LIKE_LLAMA = {
    "rms_norm",
    "swiglu_gate",
    "rotary_embedding",
    "cross_entropy",
    "linear_cross_entropy",
}
FAMILIES = {
    "llama": (DECODER, LIKE_LLAMA),
    "qwen3": (DECODER, LIKE_LLAMA),
    "gemma2": (DECODER, LIKE_LLAMA),
    "gpt2": ({}, {"layer_norm", "swiglu_gate", "cross_entropy", "linear_cross_entropy"}),
    "bert": ({"intermediate_size": 96}, {"layer_norm", "cross_entropy", "linear_cross_entropy"}),
}
# Those of Llama 3.2 1B, Qwen3 0.6B and Gemma 2 2B, but for the vocabulary; the others' defaults.
REAL_WIDTHS = {
    "llama": {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8},
    "qwen3": {
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "vocab_size": 32000,
    },
    "gemma2": {"vocab_size": 32000},
}
CPU, GPU = pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)


def build(family, device="cpu", *, wide=False):
    """Tiny and in fp32, or in bf16 with two layers of real widths."""
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMaskedLM

    sizes = REAL_WIDTHS.get(family, {}) if wide else SIZES | FAMILIES[family][0]
    config = AutoConfig.for_model(family, **sizes | {"num_hidden_layers": 2})
    torch.manual_seed(0)
    maker = AutoModelForMaskedLM if family == "bert" else AutoModelForCausalLM
    with torch.device(device):
        model = maker.from_config(config).train()
    for parameter in model.parameters():
        if parameter.dim() == 1 or not wide:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.bfloat16() if wide else model


def tokens(device, shape=(2, 24)):
    return torch.randint(211, shape, generator=torch.Generator().manual_seed(1)).to(device)


def step(model, ids=None, **options):
    ids = tokens(model.device) if ids is None else ids
    torch.manual_seed(2)
    loss = model(input_ids=ids, labels=ids, **options).loss
    loss.backward()
    grads = {name: p.grad for name, p in model.named_parameters() if p.requires_grad}
    model.zero_grad()
    return loss.detach(), grads


def alike(found, wanted):
    assert_close(found, wanted, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_has_its_kernels_proposed(family):
    usage = Usage(build(family), step)
    probes, recorder = record_calls(usage)
    sites = [*probes.sites, *find_heads(usage, recorder.classes)]

    matches = [find_match(Subject(s, variant)) for s in sites for variant in s.variants.values()]

    proposals = [match.proposal for match in matches if match]
    assert {each.problem for each in proposals} == FAMILIES[family][1]
    assert all(match.is_alike_at_any_size() for match in matches if match)
    assert any("offset=1.0" in each.call for each in proposals) == (family == "gemma2")


def test_the_readmes_example(judge, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # `judge` is the CPU's

    exec(re.search(r"```python\n(.*?)```", README, re.DOTALL)[1], names := {})

    done, model, ids = names["done"], names["model"], names["ids"]
    # On a busy machine, the gain of so small a model may not show.
    for name in ("LlamaRMSNorm", "SiLUActivation(x) * y in LlamaMLP"):
        assert name in done.replaced or "was no faster" in done.left[name]
    assert names["replaced"] == done.replaced
    found = step(model, ids)
    assert all(each.kernel and not each.original for each in names["replaced"].counts.values())
    names["replaced"].undo()
    alike(found, step(model, ids))


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


def accelerated(family, device, executor, folders, use=step, *, wide=False):
    original = build(family, device, wide=wide)
    out = folders / f"{family}-{device}-{use.__name__}"
    if not (out / "accelerated.json").exists():
        with lending(executor):
            print(kettle.accelerate(original, use, out=out, timing=False))
    model = copy.deepcopy(original)
    return model, original, kettle.apply(model, out)


def assert_every_norm_ran(model, replaced, steps):
    norms, counts = sum("Norm" in type(each).__name__ for each in model.modules()), replaced.counts
    print(counts)
    assert sum(each.kernel for name, each in counts.items() if "Norm" in name) == steps * norms
    assert all(each.kernel and not each.original for each in counts.values())


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_with_our_kernels(family, executor, folders):
    model, original, replaced = accelerated(family, "cpu", executor, folders)

    for ids in (tokens("cpu"), tokens("cpu", (3, 37))):
        alike(step(model, ids), step(original, ids))

    assert_every_norm_ran(model, replaced, 2)


def long_step(model, **options):
    return step(model, tokens(model.device, (2, 384)), **options)


def alike_in_bf16(*steps):
    found, wanted = (torch.cat([each.flatten() for each in grads.values()]) for _, grads in steps)
    assert_close(steps[0][0], steps[1][0], rtol=1e-2, atol=0)
    assert (found - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_trains_at_its_real_widths(family, gpu_executor, folders):
    model, original, replaced = accelerated(
        family, "cuda", gpu_executor, folders, long_step, wide=True
    )

    for ids in (tokens("cuda", (2, 384)), tokens("cuda", (3, 437))):
        alike_in_bf16(step(model, ids), step(original, ids))

    assert_every_norm_ran(model, replaced, 2)
    assert any("and its loss" in name for name in replaced)
    assert any("rotary" in name for name in replaced) == (family not in ("gpt2", "bert"))


@pytest.mark.parametrize("device", [CPU, GPU])
def test_what_users_do_with_a_llama(device, executor_for_device, folders, tmp_path):
    from peft import LoraConfig, get_peft_model

    model, original, replaced = accelerated("llama", device, executor_for_device, folders)
    both, ids = (model, original), tokens(device)

    alike(*(m.eval().generate(ids, max_new_tokens=6, do_sample=False) for m in both))
    assert not any(each.original for name, each in replaced.counts.items() if "loss" not in name)
    alike(*(m(ids, output_hidden_states=True).hidden_states for m in both))
    alike(*(step(m.train(), num_items_in_batch=torch.tensor(99)) for m in both))
    alike(*(m(ids, labels=ids).logits.argmax(-1) for m in both))
    model.save_pretrained(tmp_path)
    alike(step(type(model).from_pretrained(tmp_path).to(device)), step(original))
    for each in both:
        each.gradient_checkpointing_enable()
        torch.manual_seed(3)
        get_peft_model(each, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    before = replaced.counts["SiLUActivation(x) * y in LlamaMLP"].kernel
    alike(step(model), step(original))
    assert replaced.counts["SiLUActivation(x) * y in LlamaMLP"].kernel == before + 4
    alike(step(torch.compile(model, backend="aot_eager"), ids)[0], step(original)[0])


@pytest.mark.parametrize("device", [CPU, GPU])
def test_inductor_on_a_whole_model_and_on_its_layers(device, executor_for_device, folders):
    is_gpu = device == "cuda"
    model, original, replaced = accelerated(
        "qwen3", device, executor_for_device, folders, long_step, wide=is_gpu
    )
    whole = copy.deepcopy(model)
    whole.compile(fullgraph=True)
    for layer in model.model.layers:
        layer.compile(fullgraph=True)

    for each in (whole, model):
        (alike_in_bf16 if is_gpu else alike)(long_step(each, use_cache=False), long_step(original))

    ran = {name: each.kernel for name, each in replaced.counts.items() if each.kernel}
    assert ran.pop("Qwen3RMSNorm") == 1  # the last, which is in no layer
    assert [*ran] == ["lm_head and its loss in Qwen3ForCausalLM"] * is_gpu


WITHOUT_KETTLE = """
import sys
sys.modules["kettle"] = None
import torch
from transformers import AutoModelForCausalLM
from moved.apply import apply

model, ids = AutoModelForCausalLM.from_pretrained("model").cuda(), torch.load("ids.pt")
replaced = apply(model)
(loss := model(ids, labels=ids).loss).backward()
assert [each.kernel > 0 == each.original for each in replaced.counts.values()] == [True] * 5
torch.save((loss.detach(), {n: p.grad for n, p in model.named_parameters()}), "found.pt")
"""


@pytest.mark.gpu
def test_a_gpus_folder_needs_no_kettle(gpu_executor, folders, tmp_path):
    _, original, _ = accelerated("qwen3", "cuda", gpu_executor, folders, long_step, wide=True)
    shutil.copytree(folders / "qwen3-cuda-long_step", tmp_path / "moved")
    original.save_pretrained(tmp_path / "model")
    torch.save(tokens("cuda", (2, 384)), tmp_path / "ids.pt")

    subprocess.run([sys.executable, "-c", WITHOUT_KETTLE], cwd=tmp_path, check=True, timeout=300)

    loaded = type(original).from_pretrained(tmp_path / "model").cuda()  # its angles are in fp32
    alike_in_bf16(torch.load(tmp_path / "found.pt"), long_step(loaded))


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_llama_under_autocast(device, executor_for_device, folders):
    def mixed(model):
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens(device), labels=tokens(device)).loss
        loss.backward()
        return loss, model.model.norm.weight.grad

    model, original, replaced = accelerated("llama", device, executor_for_device, folders, mixed)

    assert_close(mixed(model), mixed(original), rtol=3e-2, atol=2e-3)
    assert len(replaced) == (5 if device == "cuda" else 3)
    assert all(each.kernel and not each.original for each in replaced.counts.values())


@pytest.mark.slow
def test_smollm_with_its_real_weights(judge, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = AutoTokenizer.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError:
        pytest.skip(f"cannot download {name}")
    question = [{"role": "user", "content": "How does a kettle boil water?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    batches = tokenizer(README, return_tensors="pt").input_ids[0, : 20 * 48].view(20, 2, 24)

    def story(model):
        text = tokenizer.decode(model.generate(**prompt, max_new_tokens=40, do_sample=False)[0])
        optimiser, losses = torch.optim.AdamW(model.train().parameters(), 2e-5, fused=True), []
        for ids in batches:
            (loss := model(ids, labels=ids).loss).backward()
            optimiser.step(), optimiser.zero_grad(), losses.append(loss.item())
        return text, losses

    kettle.accelerate(model, lambda m: step(m, batches[0]), out=tmp_path / "k", timing=False)
    wanted_text, wanted_losses = story(copy.deepcopy(model))
    replaced = kettle.apply(model, tmp_path / "k")
    text, losses = story(model)

    print(
        text, max(abs(a - b) for a, b in zip(losses, wanted_losses, strict=True)), replaced.counts
    )
    assert text == wanted_text and losses == pytest.approx(wanted_losses, abs=1e-3)
    assert len(replaced) == 3
    assert all(each.kernel >= 30 * 21 and not each.original for each in replaced.counts.values())
