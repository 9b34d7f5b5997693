"""A solve leaves torch's settings as it found them. Each test needs a process of its own."""

from tests.oracles import run_python

START = """
import torch
from torch_lot import *
from torch_lot.measures.precision import full_precision
matmul, cpu = torch.backends.mkldnn.matmul, torch.device("cpu")
"""


def test_an_inherited_precision_is_still_inherited():
    program = """
torch.backends.fp32_precision = "tf32"
LOTEmbedding(references.gaussian(5))(torch.rand(2, 9, 2))
assert matmul.fp32_precision == "tf32"
torch.backends.fp32_precision = "ieee"
assert matmul.fp32_precision == "ieee"
"""
    run_python("-c", START + program)


def test_overlapping_calls_are_both_guarded_and_the_last_restores():
    program = """
matmul.fp32_precision = "bf16"
first, second = full_precision(cpu), full_precision(cpu)
first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
assert matmul.fp32_precision == "ieee"
second.__exit__(None, None, None)
assert matmul.fp32_precision == "bf16"
"""
    run_python("-c", START + program)
