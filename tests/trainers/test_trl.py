"""Real training steps with TRL, on the CPU. Nothing is downloaded."""

import json
from pathlib import Path

import pytest
from support.episodes import FIXED, PROBLEM, UNFINISHED, play
from support.model_server import KEY
from support.model_wire import Chat, call, edit

import kettle
from kettle.executor.opening import lending
from kettle.rl.actions import read_action
from kettle.rl.trajectories.export import export_trajectories
from kettle.tools.table import TOOLS

trl = pytest.importorskip("trl", reason="needs TRL; see CONTRIBUTING.md")

import datasets  # noqa: E402
import jinja2  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402

TEMPLATES = Path(trl.__file__).parent / "chat_templates"
QUIET = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "logging_steps": 1}
CODE = 'print("a <tool_call> in code")\n'
EDITS = [{"search": "print", "replace": "repr"}]


def tokenizer_of(words):
    vocabulary = {word: number for number, word in enumerate(["<end>", *words])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", pad_token="<end>", bos_token="<end>"
    )


def tiny_model(tokenizer):
    transformers.set_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=1,
        max_position_embeddings=8192,
    )
    return transformers.LlamaForCausalLM(config)


def test_grpo_teaches_a_model_to_prefer_the_correct_kernel(executor, tmp_path):
    # Each whole completion is one token, so that a random model sometimes writes a kernel.
    good, bad = (f"```python\n{source}```" for source in (FIXED, UNFINISHED))
    tokenizer = tokenizer_of(["Write.", good, bad])
    model = tiny_model(tokenizer)

    def chance():
        logits = model(torch.tensor([tokenizer.encode("Write.")])).logits[0, -1]
        return logits.softmax(0)[tokenizer.convert_tokens_to_ids(good)].item()

    before, problems = chance(), [PROBLEM.source, "raise ValueError\n"]
    trainer = trl.GRPOTrainer(
        model,
        reward_funcs=kettle.RewardFunction(device="cpu", timing=False),
        processing_class=tokenizer,
        train_dataset=datasets.Dataset.from_dict({"prompt": ["Write."] * 2, "problem": problems}),
        args=trl.GRPOConfig(
            tmp_path,
            max_steps=3,
            learning_rate=0.05,
            num_generations=8,
            per_device_train_batch_size=16,
            max_completion_length=1,
            **QUIET,
        ),
    )
    with lending(executor):
        trainer.train()

    means = [step["rewards/kettle/mean"] for step in trainer.state.log_history[:3]]
    print(f"mean rewards {means}; chance of the kernel {before:.2f}, then {chance():.2f}")
    assert all(0 < mean <= 1 for mean in means)
    assert chance() > 2 * before


@pytest.fixture(scope="module")
def run(executor, tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    script = [
        call("get_gpu_specs", reasoning="What is there?"),
        call("static_check", CODE),
        edit("submit_kernel", "k1", **EDITS[0]),
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", KEY)
        play(executor, folder, Chat, script)
    return folder


def loaded(run, out, as_text=False):
    export_trajectories([run], out, arguments_as_text=as_text)
    path = str(out / "chat.jsonl")
    return datasets.load_dataset("json", data_files=path, split="train", cache_dir=str(out))


def rendered(row, template):
    return tokenizer_of([]).apply_chat_template(
        row["messages"], tools=row["tools"], chat_template=template.read_text(), tokenize=False
    )


def test_loading_adds_no_null_for_another_calls_argument(run, tmp_path):
    (row,) = loaded(run, tmp_path)

    line = json.loads((tmp_path / "chat.jsonl").read_text())
    assert (row["messages"], row["tools"]) == (line["messages"], line["tools"])


def test_templates_write_each_call_once_encoded(run, tmp_path):
    (row,), (text_row,) = loaded(run, tmp_path / "new"), loaded(run, tmp_path / "old", as_text=True)
    found = {"object": [], "text": [], "dropped": [], "no tool role": []}
    for template in sorted(TEMPLATES.glob("*.jinja")):
        if "tool_calls" in template.read_text():
            try:
                form, text = "object", rendered(row, template)
            except TypeError:
                form, text = "text", rendered(text_row, template)
            except jinja2.TemplateError as error:
                assert "Unexpected role 'tool'" in str(error), template.name
                found["no tool role"].append(template.stem)
                continue
            assert '\\"kernel_code\\"' not in text, template.name
            found[form if "a <tool_call> in code" in text else "dropped"].append(template.stem)

    print({form: len(names) for form, names in found.items()}, found["dropped"])
    assert len(found["object"]) > 100 and found["no tool role"] == ["mistral_v2"]
    assert found["text"] and all(name.startswith("deepseekv3") for name in found["text"])
    # The manual names these. They write a call only where `content` is null.
    assert all(name.startswith(("deepseek_r1", "deepseekv3")) for name in found["dropped"])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "qwen3_6", "nemotron_3_nano"])
def test_the_environment_reads_the_calls_that_a_template_teaches(run, tmp_path, name):
    (row,) = loaded(run, tmp_path)
    turns = rendered(row, TEMPLATES / f"{name}.jinja").split("<|im_start|>assistant\n")[1:]

    specs = [tool.spec() for tool in TOOLS.values()]
    replies = [read_action(turn.partition("<|im_end|>")[0], 1, specs) for turn in turns]
    assert [(c.name, json.loads(c.arguments)) for reply in replies for c in reply.calls] == [
        ("get_gpu_specs", {}),
        ("static_check", {"kernel_code": CODE}),
        ("submit_kernel", {"kernel_id": "k1", "edits": EDITS}),
    ]


def test_sft_trains_on_the_export(run, tmp_path):
    characters = [chr(number) for number in range(128)]
    tokenizer = tokenizer_of(characters)
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split("", "isolated")
    tokenizer.chat_template = (TEMPLATES / "qwen3_6.jinja").read_text()
    trainer = trl.SFTTrainer(
        tiny_model(tokenizer),
        processing_class=tokenizer,
        train_dataset=loaded(run, tmp_path),
        args=trl.SFTConfig(tmp_path, max_steps=2, learning_rate=0.01, max_length=None, **QUIET),
    )
    seen = "".join(tokenizer.convert_ids_to_tokens(trainer.train_dataset[0]["input_ids"]))
    assert f"<function=static_check>\n<parameter=kernel_code>\n{CODE}\n</parameter>\n</f" in seen

    trainer.train()
    first, second = (step["loss"] for step in trainer.state.log_history[:2])
    assert second < first
