"""The Triton kernels compile for cards that are not here, with the installed Triton and with PyTorch 2.11's."""

import os
import subprocess
import sys

import pytest
from support import ROOT, thorough
from test_kernels import needs_triton

pytestmark = needs_triton
OLDEST = ROOT / "build/triton-3.6"  # pip install --no-deps --target build/triton-3.6 triton==3.6.0
WITH_PRODUCTS = {"indexer", "lora", "lora_matmul", "selected_keys", "softcap_attention", "sparse_attention"}
WITH_PRODUCTS |= {"scan_decays", "scan_states", "state_space"}
WITH_PRODUCTS |= {"delta_chunks", "delta_gradients", "delta_states"}
LEFT_OUT = {"t4": {"fp8", *WITH_PRODUCTS}, "mi300x": {"fp8"}}


def compile_kernels(triton, card, arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    if triton == "oldest":
        if not OLDEST.is_dir():
            pytest.skip("needs Triton 3.6 in build/triton-3.6")
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, (str(OLDEST), os.environ.get("PYTHONPATH"))))
    command = [sys.executable, ROOT / "tests" / "compile_kernels.py", "--card", card, *arguments.split()]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert triton != "oldest" or done.stdout.startswith("Triton 3.6.")
    return done.stdout


@pytest.mark.parametrize(
    ("triton", "card", "arguments"),
    [
        ("installed", "h100", "bfloat16 --small"),
        thorough("installed", "b200", "bfloat16"),
        thorough("installed", "mi300x", "bfloat16 --small"),
        thorough("oldest", "l4", "float16"),
        thorough("oldest", "t4", "float16"),
    ],
)
def test_every_kernel_that_a_card_is_offered_compiles_and_fits_and_no_length_compiles_it_again(triton, card, arguments):
    sources = (ROOT / "src/anygauge/kernels/triton").glob("*.py")
    offered = (source for source in sources if source.stem not in LEFT_OUT.get(card, ()))
    functions = sum(source.read_text().count("@triton.jit") for source in offered)
    assert f"\n{functions} functions" in compile_kernels(triton, card, arguments)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("triton", "card", "dtype", "instruction"),
    [
        ("installed", "a100", "bfloat16", "mma.sync"),
        ("installed", "rtx5090", "bfloat16", "mma.sync"),
        ("installed", "a10", "float32", ""),  # tensor cores would round to TF32
        ("oldest", "b200", "float16", "tcgen05"),
    ],
)
def test_the_experts_products_use_the_right_instructions(triton, card, dtype, instruction):
    rows = compile_kernels(triton, card, f"{dtype} --small --only expert_products").splitlines()
    assert [row.split("|")[-2].strip() for row in rows if "grouped_linear" in row] == 3 * [instruction]
