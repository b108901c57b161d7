import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.training import Toy, same_weights

from rlpipe.config.control import NetworkSettings
from rlpipe.config.pipeline import RuntimeSettings
from rlpipe.errors import InputError
from rlpipe.policy.bodies import StackedMLP, dense_mlp
from rlpipe.policy.policy import load_policy
from rlpipe.training.compute import machine, native, plan, sparse_mlp


@pytest.mark.parametrize("bfloat16", [False, True])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)
@given(
    members=st.integers(1, 3),
    rows=st.sampled_from([0, 1, 7, 8, 65, 256, 259, 530, 768, 768]),
    inputs=st.sampled_from([1, 5, 8, 23, 64, 70, 300]),
    hidden=st.lists(st.sampled_from([64, 128, 320]), min_size=1, max_size=3),
    outputs=st.sampled_from([1, 1, 2, 7, 12, 70]),
    layer_norm=st.booleans(),
    frozen=st.booleans(),
    threads=st.integers(2, 7),
)
def test_the_sparse_kernel_equals_torch_and_its_threads_change_no_bit(
    kernel_or_skip, members, rows, inputs, hidden, outputs, layer_norm, frozen, threads, bfloat16
):
    kernel_or_skip("bfloat16" if bfloat16 else "sparse")
    torch.manual_seed(0)
    network = StackedMLP(members, inputs, hidden, outputs, layer_norm)
    x = torch.randn(rows, inputs)
    x[:, : inputs // 2] = x[torch.arange(rows) % 256, : inputs // 2]  # as CQL repeats its states
    x.requires_grad_()
    upstream = torch.randn(members, rows, outputs) * (torch.rand(members, rows, outputs) < 0.7)
    results = []
    oracle = partial(dense_mlp, between_hidden=Rounded.apply) if bfloat16 else dense_mlp
    ours = partial(sparse_mlp.sparse_mlp, bfloat16=bfloat16)
    for network.kernel in (oracle, ours, partial(ours, threads=threads)):
        y = network(x, frozen)
        wanted = [x] if frozen else [x, *network.parameters()]
        results.append([y, *torch.autograd.grad(y, wanted, upstream)])
    # Now and then, a difference in a float's last bit decides which way it is rounded to bfloat16.
    atol = 5e-3 if bfloat16 else 1e-5
    torch.testing.assert_close(results[1][0], results[0][0], rtol=1e-4, atol=atol)
    # By norm, since rounding can put one unit of one row on the other side of a ReLU's kink.
    for expected, found, shared in zip(*results, strict=True):
        assert (found - expected).norm() <= 5e-3 * expected.norm()
        assert torch.equal(found, shared)
    with torch.no_grad():
        assert torch.equal(network(x), results[1][0])


class Rounded(torch.autograd.Function):
    """A layer whose three products round both factors to bfloat16, and add in float32."""

    @staticmethod
    def forward(ctx, bias, inputs, weight):
        ctx.factors = inputs, weight = inputs.bfloat16().float(), weight.bfloat16().float()
        return torch.baddbmm(bias, inputs, weight)

    @staticmethod
    def backward(ctx, gradient):
        (inputs, weight), rounded = ctx.factors, gradient.bfloat16().float()
        return gradient.sum(1, keepdim=True), rounded @ weight.mT, inputs.mT @ rounded


def test_the_threads_serve_several_callers_and_a_forked_child(kernel_or_skip):
    kernel_or_skip("sparse")
    network = StackedMLP(2, 5, [64, 64], 3, layer_norm=True).requires_grad_(False)
    network.kernel, x = partial(sparse_mlp.sparse_mlp, threads=2), torch.randn(600, 5)
    expected = network(x)
    with ThreadPoolExecutor(3) as callers:
        assert all(torch.equal(found, expected) for found in callers.map(network, [x] * 60))
    if not (child := os.fork()):
        os._exit(0 if torch.equal(network(x), expected) else 1)
    assert os.waitpid(child, 0)[1] == 0


def test_a_stage_gives_the_same_weights_on_any_threads(tmp_path, kernel_or_skip):
    sections = {"network": {"hidden": [128, 64]}, "pretrain": {"steps": 20, "batch_size": 128}}
    runtime = {"device": "cpu", "kernel": kernel_or_skip("sparse")}
    one, three = (
        Toy(tmp_path / str(count), runtime=runtime | {"threads": count}, **sections).pretrain()
        for count in (1, 3)
    )
    assert three.runtime["threads"] == 3
    assert same_weights(one.policy, three.policy)


@pytest.fixture
def avx2_kernel(kernel_or_skip):
    if not native.has_avx2():
        pytest.skip("the other forms are compared with that for AVX2")
    kernel_or_skip("sparse")
    return sparse_mlp.build()


def test_a_wider_kernel_is_taken_only_if_it_is_faster_and_gives_the_same_bits(avx2_kernel):
    # Made of AVX2's halves, sixteen lanes are far slower than eight.
    sixteen, wrong = sparse_mlp.build("-DLANES=16", "-O1"), sparse_mlp.build("-O1", "-mno-avx")
    assert sparse_mlp.better_of(sixteen, avx2_kernel) is avx2_kernel
    assert sparse_mlp.better_of(avx2_kernel, sixteen) is avx2_kernel
    assert sparse_mlp.better_of(sixteen, wrong) is sixteen


@pytest.mark.skipif(
    not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")),
    reason="needs Debian's gcc-aarch64-linux-gnu and qemu-user",
)
def test_on_arm_the_kernel_gives_the_same_bits(tmp_path, avx2_kernel):
    def printed(compiler, flags, *emulator):
        files = [Path(__file__).with_name("kernel_digest.c"), "-I", native.SOURCES, "-lm"]
        subprocess.run([compiler, *native.FLAGS, *flags, *files, "-o", tmp_path / "it"], check=True)
        return subprocess.check_output([*emulator, tmp_path / "it"], text=True).split()

    expected = printed("cc", native.AVX2)
    assert len(set(expected)) == 4
    assert printed("aarch64-linux-gnu-gcc", ["-static"], "qemu-aarch64") == expected


@pytest.mark.parametrize("form", ["sparse", "bfloat16"])
def test_the_sparse_kernel_does_not_hide_nan(kernel_or_skip, form):
    network = StackedMLP(1, 3, [64, 64], 1, layer_norm=False).requires_grad_(False)
    network.kernel = partial(sparse_mlp.sparse_mlp, bfloat16=kernel_or_skip(form) == "bfloat16")
    assert network(torch.tensor([[0, torch.nan, 0], [1, 1, 1]])).isnan().tolist() == [[[1], [0]]]


def plan_for(
    monkeypatch, traits, width, updates=1000, rows=256, cores=2, may_round=True, **runtime
):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(native, "cpu_traits", lambda: frozenset(traits.split()))
    monkeypatch.setattr(plan, "available_cores", lambda: cores)
    monkeypatch.setattr(sparse_mlp, "library", lambda: True)
    monkeypatch.setattr(sparse_mlp, "bfloat16_library", lambda: "avx512_bf16" in traits)
    settings, network = (
        RuntimeSettings(device="cpu", **runtime),
        NetworkSettings(hidden=[width] * 2),
    )
    made = plan.make_plan(settings, network, rows=rows, updates=updates, may_round=may_round)
    return made.kernel, made.precision, made.compile, made.threads


ZEN3, ZEN4 = "avx2 fma bmi1", "AuthenticAMD avx2 fma bmi1 avx512f avx512_bf16"
XEON = "avx2 fma bmi1 avx512f avx512_bf16 amx_bf16"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({"traits": ZEN3, "width": 256}, ("sparse", "float32", False, 2)),
        (
            {"traits": ZEN3, "width": 512, "cores": 6, "learners": 3},
            ("sparse", "float32", False, 2),
        ),
        ({"traits": ZEN3, "width": 100}, ("blas", "float32", False, 1)),
        ({"traits": ZEN3, "width": 512, "cores": 6}, ("sparse", "float32", False, 6)),
        ({"traits": ZEN3, "width": 256, "compile": True}, ("blas", "float32", True, 2)),
        ({"traits": ZEN4, "width": 256, "updates": 10**6}, ("sparse", "bfloat16", False, 2)),
        ({"traits": ZEN4, "width": 300}, ("blas", "float32", False, 2)),
        ({"traits": ZEN3, "width": 256, "precision": "bfloat16"}, ("blas", "bfloat16", False, 2)),
        ({"traits": ZEN4, "width": 64, "cores": 6}, ("sparse", "bfloat16", False, 2)),
        ({"traits": ZEN3, "width": 128, "cores": 1}, ("sparse", "float32", False, 1)),
        ({"traits": ZEN3, "width": 128, "threads": 1}, ("sparse", "float32", False, 1)),
        ({"traits": XEON, "width": 256}, ("sparse", "bfloat16", False, 2)),
        ({"traits": XEON, "width": 256, "may_round": False}, ("sparse", "float32", False, 2)),
        ({"traits": XEON, "width": 256, "precision": "float32"}, ("sparse", "float32", False, 2)),
        ({"traits": XEON, "width": 256, "kernel": "sparse"}, ("sparse", "float32", False, 2)),
        ({"traits": "", "width": 64, "kernel": "sparse"}, ("sparse", "float32", False, 1)),
        ({"traits": "", "width": 64, "updates": 10**6}, ("blas", "float32", True, 1)),
    ],
)
def test_auto_goes_by_the_processor_and_the_budget(monkeypatch, given, expected):
    assert plan_for(monkeypatch, **given) == expected


def test_what_the_machine_cannot_do_is_refused(monkeypatch):
    with pytest.raises(InputError, match="multiples of 64"):
        plan_for(monkeypatch, ZEN3, 100, kernel="sparse")
    with pytest.raises(InputError, match="bfloat16 only with Intel's AMX or AMD's AVX-512"):
        plan_for(monkeypatch, ZEN3, 64, kernel="sparse", precision="bfloat16")
    with pytest.raises(InputError, match="cuda:99 is not available"):
        plan.make_plan(RuntimeSettings(device="cuda:99"), NetworkSettings(), rows=1, updates=1)


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("0::/pod/task", {"pod/cpu.max": "350000 100000", "pod/task/cpu.max": "max 100000"}, 3),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {}, 64),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "400000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu,cpuacct/cpu.cfs_quota_us": "-1"}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, membership, files, cores):
    for name, text in {
        "cpu,cpuacct/cpu.cfs_period_us": "100000",
        "self": membership,
        **files,
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    assert machine.available_cores() == cores


def test_without_a_compiler_training_quietly_goes_on(tmp_path, monkeypatch, caplog):
    sections = {"network": {"hidden": [64]}, "pretrain": {"steps": 20}}
    plain = Toy(
        tmp_path / "plain", runtime={"kernel": "blas", "device": "cpu"}, **sections
    ).pretrain()
    monkeypatch.setenv("CC", str(tmp_path / "no-compiler"))
    monkeypatch.setattr(sparse_mlp, "library", sparse_mlp.library.__wrapped__)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    with torch._inductor.config.patch({"cpp.cxx": (str(tmp_path / "no-compiler"),)}):
        for name, runtime in {"auto": {}, "compiled": {"compile": True}}.items():
            result = Toy(
                tmp_path / name, runtime=runtime | {"device": "cpu"}, **sections
            ).pretrain()
            assert result.runtime == plain.runtime
            assert same_weights(result.policy, plain.policy)
    assert not [record for record in caplog.records if record.levelname == "WARNING"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("compiled", [False, True])
def test_on_a_gpu_it_learns_and_the_checkpoint_loads_on_the_cpu(tmp_path, compiled):
    toy = Toy(tmp_path, runtime={"device": "cuda", "compile": compiled}, pretrain={"steps": 400})
    result = toy.finetune()
    assert (result.runtime["device"], result.runtime["compile"]) == ("cuda", compiled)
    assert load_policy(result.policy).module.scaler.mean.device.type == "cpu"
    assert toy.score(result.policy) > -2
