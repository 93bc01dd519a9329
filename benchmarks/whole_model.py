"""A Llama of 1.2 billion weights on a GPU: eager, Liger, torch.compile and kettle, side by side.

    python benchmarks/whole_model.py --out fast_llama

It runs `accelerate`, unless `--out` is finished already, and then times a training step, a prefill
and decoding. All ways share one set of weights, and take turns in random order. Needs
transformers, and liger-kernel for its row. `compile` is of each layer and the loss, and `both` is
that after `apply`.
"""

import argparse
import contextlib
import copy
import importlib.util
import json
import random
import statistics
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import kettle
from kettle.judge.timing.statistics import median_interval

BATCH, TOKENS, PROMPT, NEW_TOKENS = 4, 2048, 128, 12
RIVALS = {"kettle": "Liger", "both": "compile"}


def make_model(layers):
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=128256,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    with torch.device("cuda"):
        return LlamaForCausalLM(config).bfloat16(), torch.randint(128256, (BATCH, TOKENS))


def training_step(model, ids):
    model.train()(ids, labels=ids, use_cache=False).loss.backward()


@torch.no_grad()
def prefill(model, ids):
    model.eval()(ids, use_cache=False, logits_to_keep=1)


def decoding(model, ids, count=NEW_TOKENS):
    prompt = ids[:1, :PROMPT]
    limits = {"min_new_tokens": count, "max_new_tokens": count, "pad_token_id": 0}
    model.eval().generate(prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **limits)


def twin(model):
    return copy.deepcopy(model, {id(each): each for each in model.parameters()})


def compiled(model):
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)
    return model


def with_liger(model):
    """Liger changes transformers for the whole process, so that is undone between its turns."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    names = vars(modeling_llama)
    before = dict(names)
    apply_liger_kernel_to_llama(model=model)
    after = dict(names)
    names.update(before)

    @contextlib.contextmanager
    def patched():
        names.update(after)
        yield
        names.update(before)

    return model, patched


def measure(work, ways, ids, rounds):
    """Each way's times in ms, and its peak memory in GiB."""
    times, peaks, shuffler = {name: [] for name in ways}, {}, random.Random(0)
    for turn in range(-2, rounds):  # the first two warm up
        # A GPU at its power limit runs at a clock that depends on what ran just before.
        for name in shuffler.sample(list(ways), len(ways)):
            model, context = ways[name]
            model.zero_grad()
            with context():
                torch.cuda.synchronize()
                torch.cuda.reset_peak_memory_stats()
                start = time.perf_counter()
                work(model, ids)
                torch.cuda.synchronize()
                times[name] += [(time.perf_counter() - start) * 1e3] * (turn >= 0)
            peaks[name] = torch.cuda.max_memory_allocated() / 2**30
    return times, peaks


def show(work, times, peaks):
    def against(name, rival):
        ratios = [old / new for old, new in zip(times[rival], times[name], strict=True)]
        low, high = median_interval(ratios)
        return f"{statistics.median(ratios):.3f}× {rival} ({low:.3f} to {high:.3f})"

    for name, own in times.items():
        rivals = [each for each in ("eager", RIVALS.get(name)) if each in times and each != name]
        row = f"{work.__name__:14} {name:8} {statistics.median(own):7.1f} ms {peaks[name]:6.2f} GiB"
        print(row, *(against(name, rival) for rival in rivals), sep="  ", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=20, help="0 stops after accelerate")
    parser.add_argument("--layers", type=int, default=16)
    options = parser.parse_args()
    model, ids = make_model(options.layers)

    def use(model):
        training_step(model, ids)
        prefill(model, ids)
        decoding(model, ids, 2)

    def progress(line):
        print(f"{time.perf_counter() - start:6.1f} s  {line}", flush=True)

    print(torch.cuda.get_device_name(), flush=True)
    if not (options.out / "accelerated.json").exists():
        start = time.perf_counter()
        print(kettle.accelerate(model, use, out=options.out, progress=progress))
        progress("accelerate is done")
    if not options.rounds:
        return
    ours, both, plain = twin(model), twin(model), contextlib.nullcontext
    replaced = kettle.apply(ours, options.out)
    kettle.apply(both, options.out)
    ways = {"eager": (model, plain), "kettle": (ours, plain)}
    if importlib.util.find_spec("liger_kernel"):
        ways["Liger"] = with_liger(twin(model))
    compiling = {"compile": (compiled(twin(model)), plain), "both": (compiled(both), plain)}
    show(prefill, *measure(prefill, ways | compiling, ids, 3 * options.rounds))
    show(training_step, *measure(training_step, ways | compiling, ids, options.rounds))
    show(decoding, *measure(decoding, ways, ids, options.rounds))
    print(json.dumps({name: vars(counts) for name, counts in replaced.counts.items()}), flush=True)


if __name__ == "__main__":
    main()
