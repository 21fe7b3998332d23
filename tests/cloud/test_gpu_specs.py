import platform
from importlib import metadata

import pytest

from sweeper.errors import SweeperError
from sweeper.offers import gpu_specs
from sweeper.offers.torch_builds import node_build


@pytest.mark.parametrize(
    ("name", "gib", "expected"),
    [
        ("NVIDIA A10", None, "A10"),
        ("NVIDIA A10G", None, "A10G"),
        ("Tesla T4", None, "T4"),
        ("NVIDIA L40S", None, "L40S"),
        ("NVIDIA L4", None, "L4"),
        ("NVIDIA A100-SXM4-40GB", None, "A100"),
        ("NVIDIA A100 80GB PCIe", None, "A100-80GB"),
        ("A100 PCIE", 80, "A100-80GB"),
        ("A100 SXM4", 40, "A100"),
        ("NVIDIA H100 80GB HBM3", 79.6, "H100"),
        ("NVIDIA H100 PCIe", 79.6, "H100-PCIe"),
        ("H100", 93.6, "H100-NVL"),
        ("H100-MEGA", None, "H100"),
        ("NVIDIA GH200 480GB", 95.6, "GH200"),
        ("Tesla V100-SXM2-32GB", None, "V100-32GB"),
        ("NVIDIA RTX A6000", None, "A6000"),
        ("RTXA6000", None, "A6000"),
        ("Quadro RTX 6000", None, "RTX6000"),
        ("Q RTX 6000", None, "RTX6000"),
        ("NVIDIA RTX 6000 Ada Generation", None, "RTX6000-Ada"),
        ("RTX 6000Ada", None, "RTX6000-Ada"),
        ("RTXPRO6000WS", None, "RTXPRO6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", None, "RTXPRO6000"),
        ("NVIDIA GeForce RTX 4090", 48, "RTX4090"),
        ("NVIDIA GeForce RTX 4080 SUPER", None, "RTX4080S"),
        ("NVIDIA GeForce RTX 3090 Ti", None, "RTX3090Ti"),
    ],
)
def test_a_card_is_known_by_each_of_its_names(name, gib, expected):
    assert gpu_specs.find(name, gib).name == expected


@pytest.mark.parametrize("name", ["MI300X", "NVIDIA GeForce RTX 4090 Laptop GPU", "A1000", "tpu-v3-8", ""])
def test_a_stranger_is_not_taken_for_a_card_with_a_like_name(name):
    assert gpu_specs.find(name) is None


def test_every_card_is_found_by_its_own_name():
    assert all(gpu_specs.find(name) is card for name, card in gpu_specs.GPU_SPECS.items())


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a100", ["A100", "A100-80GB"]),
        ("A100-40GB", ["A100"]),
        ("A100-80GB", ["A100-80GB"]),
        ("H100", ["H100", "H100-PCIe", "H100-NVL"]),
        ("H100 SXM", ["H100"]),
        ("h100-pcie", ["H100-PCIe"]),
        ("4090", ["RTX4090"]),
        ("A10", ["A10"]),
    ],
)
def test_a_bare_model_means_all_its_forms(text, expected):
    assert [card.name for card in gpu_specs.named(text)] == expected


def test_a_mistyped_card_gets_a_suggestion():
    with pytest.raises(SweeperError, match="Did you mean RTX4090"):
        gpu_specs.named("RTX40900")


@pytest.mark.parametrize("version", ["2.14.1", "2.14.1+cpu", "2.14.1+cu126"])
def test_the_node_gets_the_default_cuda_build_whatever_this_machine_has(version):
    build = node_build(version)
    assert (build.torch, build.cudas[0]) == ("2.14.1", 13.0)
    assert [build.runs_on(capability) for capability in (70, 75, 89, 103, 120)] == [False, *[True] * 4]


def test_the_cuda_of_an_unknown_torch_is_read_from_its_wheel_and_never_guessed(monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: "2.99.0")
    monkeypatch.setattr(
        metadata, "requires", lambda _: ['cuda-toolkit[cublas,cudart]==14.1.2; platform_system == "Linux"']
    )
    assert (node_build().known, node_build().least_cuda()) == (False, 14.0)
    monkeypatch.setattr(metadata, "requires", lambda _: ["filelock"])
    assert (node_build().known, node_build().least_cuda()) == (False, 13.0)


def test_an_older_torch_runs_on_older_cards_and_not_on_newer():
    assert node_build("2.6.0").runs_on(70)
    assert not node_build("2.6.0").runs_on(120)


def test_the_table_of_builds_agrees_with_the_installed_torch():
    torch = pytest.importorskip("torch")
    if not torch.version.cuda or "x86" not in platform.machine():
        pytest.skip("this is not a CUDA build for x86-64")
    built = {int(flag[3:]) for flag in torch._C._cuda_getArchFlags().split() if flag.startswith("sm_")}
    assert set(node_build().capabilities) == built
    assert int(node_build().cudas[0]) == int(float(torch.version.cuda))
