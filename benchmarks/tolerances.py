"""How far honest but rough implementations are from fp64 at each reduced precision.

    python benchmarks/tolerances.py [cpu|cuda]

"Rough" means every intermediate rounded to the half type, or every product's operands cut to
TF32's ten bits as Triton's `tl.dot` does. The judge's tolerances must lie above these.
"""

import math
import sys

import torch

from kettle.judge.correctness.compare import Expected, min_tolerances


def cut_to_tf32(tensor):
    return (tensor.contiguous().view(torch.int32) & -(2**13)).view(torch.float32)


def softmax(x):
    shifted = (x - x.amax(-1, keepdim=True)).exp()
    return shifted / shifted.sum(-1, keepdim=True)


def layer_norm(x):
    centred = x - x.mean(-1, keepdim=True)
    return centred / ((centred * centred).mean(-1, keepdim=True) + 1e-5).sqrt()


def gelu(x):
    return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))


CASES = {
    "softmax": lambda mm, x, w: softmax(x),
    "layer norm": lambda mm, x, w: layer_norm(x),
    "GELU": lambda mm, x, w: gelu(x),
    "matrix product": lambda mm, x, w: mm(x, w[0]),
    "three-layer MLP": lambda mm, x, w: mm(gelu(mm(gelu(mm(x, w[0])), w[1])), w[2]),
    "attention": lambda mm, x, w: mm(softmax(mm(x[:, :64], x[:, 64:128].T) / 8), x[:, 128:192]),
}
TYPES = {"tf32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def main(device):
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = False
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU")
    for precision, dtype in TYPES.items():
        x = torch.randn(2048, 2048, device=device).to(dtype)
        weights = (torch.randn(3, 2048, 2048, device=device) / math.sqrt(2048)).to(dtype)
        tolerances = min_tolerances([str(dtype).removeprefix("torch.")], precision)

        def product(a, b, cut=precision == "tf32"):
            return cut_to_tf32(a) @ cut_to_tf32(b) if cut else a @ b

        print(f"{precision}: tolerances {tolerances.rms:.1e} and {tolerances.worst:.1e}")
        for name, case in CASES.items():
            truth = case(torch.matmul, x.double(), weights.double())
            errors = Expected(truth, None, tolerances).measure(case(product, x, weights))
            print(f"  {name:16} RMS {errors.rms:.1e}  worst {errors.worst:.1e}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda")
