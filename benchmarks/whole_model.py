"""A Llama of 1.2 billion weights on a GPU: eager, Liger, torch.compile and kettle, side by side.

    python benchmarks/whole_model.py --out fast_llama

It runs `accelerate`, unless `--out` is finished already, and then times a training step, a prefill
and decoding. All ways share one set of weights, and take turns. Needs transformers, and
liger-kernel for its row. `compile` is of each layer and the loss; `both` is that after `apply`.
"""

import argparse
import contextlib
import copy
import importlib.util
import json
import statistics
import sys
import time
from pathlib import Path

# ruff: noqa: E402
# transformers would take kernels.py in this folder for Hugging Face's package of that name.
sys.path[:] = [each for each in sys.path if Path(each).resolve() != Path(__file__).resolve().parent]

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama

import kettle

BATCH, TOKENS, PROMPT, NEW_TOKENS = 4, 2048, 128, 12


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
    """Each way's median in ms, and its peak memory in GiB."""
    times, peaks = {name: [] for name in ways}, {}
    for turn in range(-2, rounds):  # the first two warm up
        for name in sorted(ways, reverse=turn % 2 == 1):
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
    return {name: (statistics.median(times[name]), peaks[name]) for name in ways}


def show(work, found):
    for name, (time_ms, peak) in found.items():
        speedup = found["eager"][0] / time_ms
        row = f"{work.__name__:14} {name:8} {time_ms:7.1f} ms {speedup:6.3f}× {peak:6.2f} GiB"
        print(row, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=10, help="0 stops after accelerate")
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--no-timing", action="store_true", help="of accelerate")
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
        start, timing = time.perf_counter(), not options.no_timing
        print(kettle.accelerate(model, use, out=options.out, timing=timing, progress=progress))
        progress("accelerate is done")
    if not options.rounds:
        return
    ours, both, plain = twin(model), twin(model), contextlib.nullcontext
    replaced = kettle.apply(ours, options.out)
    kettle.apply(both, options.out)
    ways = {"eager": (model, plain), "kettle": (ours, plain)}
    if importlib.util.find_spec("liger_kernel"):
        ways["Liger"] = with_liger(twin(model))
    for work in (training_step, prefill, decoding):
        show(work, measure(work, ways, ids, options.rounds))
    print(json.dumps({name: vars(counts) for name, counts in replaced.counts.items()}), flush=True)
    ways = {"eager": (model, plain)}
    ways |= {"compile": (compiled(twin(model)), plain), "both": (compiled(both), plain)}
    for work in (training_step, prefill):
        show(work, measure(work, ways, ids, options.rounds))


if __name__ == "__main__":
    main()
