"""The manual's recipe, through verl's own config and reward manager. No trainer or Ray runs."""

import asyncio
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.episodes import FIXED, PROBLEM

verl = pytest.importorskip("verl", reason="needs verl; see CONTRIBUTING.md")

import hydra  # noqa: E402
import torch  # noqa: E402
from verl.trainer.ppo.reward import load_reward_manager  # noqa: E402

MANUAL = (Path(__file__).parents[2] / "docs/integrations.md").read_text()
RECIPE = MANUAL.partition("### verl")[2]


def test_the_recipe_scores_samples_and_outlives_one_without_a_reward(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = re.search(r"```python\n(.*?)```", RECIPE, re.DOTALL)[1]
    Path("kettle_reward.py").write_text(code.replace('"cuda"', '"cpu", timing=False'))
    keys = re.findall(r"\breward\.[\w.]+=\S+", re.search(r"```sh\n(.*?)```", RECIPE, re.DOTALL)[1])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # as Ray may, and the recipe then changes it
    folder = Path(verl.__file__).parent / "trainer/config"
    with hydra.initialize_config_dir(str(folder), version_base=None):
        config = hydra.compose("ppo_trainer", [key.replace("$PWD", str(tmp_path)) for key in keys])
    assert config.reward.num_workers == 1

    replies = [f"```python\n{FIXED}```", "No idea."]
    tokenizer = SimpleNamespace(decode=lambda ids, **_: replies[ids[0]])

    def sample(reply, problem):
        return verl.DataProto.from_dict(
            {"responses": torch.tensor([[reply]]), "attention_mask": torch.ones(1, 2, dtype=int)},
            {"data_source": ["kettle"], "reward_model": [{"ground_truth": problem}]},
        )

    async def score(*samples):
        manager = load_reward_manager(config, tokenizer)
        return await asyncio.gather(*map(manager.run_single, samples))

    samples = sample(0, "raise ValueError\n"), sample(0, PROBLEM.source), sample(1, PROBLEM.source)
    with pytest.warns(UserWarning, match="could not be graded"):
        scored = asyncio.run(score(*samples))
    assert [each["reward_score"] for each in scored] == [0, 1, 0]
    assert [each["reward_extra_info"]["graded"] for each in scored] == [0, 1, 1]
