"""The kernel as machine code, which needs no GPU, and then on a GPU at sizes that the interpreter cannot reach."""

import re
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from test_losses import arguments, evaluate, oracle, problem, same
from test_losses_bugs import error, in_dtype

import losses

triton = pytest.importorskip("triton")


def compile_for(arch, dtype="bf16", teacher=True, softcap=30.0):
    """The kernel as a launch at Gemma's vocabulary would compile it: torch's allocations are 16-byte aligned."""
    module = sys.modules["losses"]
    constants = {"V": 262144, "SOFTCAP": softcap, "TILE": module.KERNEL_TILE}
    constants |= {} if teacher else {"teacher_logits": None}
    types = dict.fromkeys(module.kernel.arg_names, "*fp32") | {"targets": "*i64"}
    types |= dict.fromkeys(["logits", "teacher_logits"], f"*{dtype}") | dict.fromkeys(constants, "constexpr")
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(1 + teacher)}
    source = triton.compiler.ASTSource(module.kernel, types, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", arch, 32)
    return triton.compile(source, target, module.KERNEL_OPTIONS)


every_build = pytest.mark.parametrize(
    "build", [(90,), (80,), (90, "bf16", True, None), (90, "bf16", False), (80, "fp32")], ids=str
)


@every_build
def test_no_register_spills(build, tmp_path):
    (tmp_path / "kernel.cubin").write_bytes(compile_for(*build).asm["cubin"])
    command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", tmp_path / "kernel.cubin"]
    usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert " STACK:0 " in usage and " LOCAL:0 " in usage, usage


@every_build
def test_tiles_move_sixteen_bytes_at_a_time(build):
    accesses = re.findall(r"\b(ld|st)\.global(\S*)", compile_for(*build).asm["ptx"])
    narrow = [kind for kind, suffix in accesses if not suffix.endswith((".v4.b32", ".v2.b64"))]
    # A row's own scalars are narrow: in come its target, the target's logit and two weights, and out go ce and kl.
    assert narrow.count("ld") <= 4 and narrow.count("st") <= 2 and len(narrow) < len(accesses)


@every_build
def test_the_offset_of_a_row_has_64_bits(build):
    products = re.findall(r"arith\.muli .*c262144.* : (i\d+)", compile_for(*build).asm["ttir"])
    assert set(products) == {"i64"}


@pytest.mark.gpu
def test_a_row_past_two_to_the_31_logits_is_right():
    """Liger 1335, PyTorch 90793: 8,192 rows of 262,144 are exactly 2**31, so this has one more."""
    N, V = 8193, 262144
    z, t = (torch.randn(N, V, dtype=torch.bfloat16, device="cuda") for _ in range(2))
    targets, weight = torch.randint(V, (N,), device="cuda"), torch.ones(N, device="cuda")
    want = z[-2:].double()
    want_terms = losses.differentiate(want, t[-2:].double(), targets[-2:], *[weight[-2:].double()] * 2, 30.0)
    same(losses.differentiate(z, t, targets, weight, weight, 30.0)[:, -2:], want_terms)
    assert error(z[-2:], want.cpu()) < 4e-3


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize(("V", "softcap"), [(50257, None), (262144, 30.0)])
def test_real_vocabularies_match_float64_and_repeat_exactly(V, softcap, dtype, tolerance):
    x = in_dtype(problem("bbcknb" * 20, V, softcap), dtype)
    first, second = (evaluate("cuda", x, chunk=64, tile=losses.KERNEL_TILE) for _ in range(2))
    assert max(map(error, first, oracle(x))) < tolerance
    assert all(map(torch.equal, first, second))


@pytest.mark.parametrize(
    ("path", "backend"), [("fused", "aot_eager"), pytest.param("cuda", "inductor", marks=pytest.mark.gpu)]
)
def test_a_compiled_caller_may_use_a_softcap(path, backend):
    """Liger 1362."""
    x = problem(softcap=2.5)
    args = arguments(path, replace(x, hidden=x.hidden / 2))
    loss = torch.compile(lambda hidden, *rest: losses.mixture_loss(2 * hidden, *rest)[0], backend=backend)(*args)
    loss.backward()
    same((args[0].grad.cpu() / 2, args[1].grad.cpu()), oracle(x)[3:])
