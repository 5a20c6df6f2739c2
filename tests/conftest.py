from pathlib import Path

import pytest
import torch

from model import assemble

ROOT = Path(__file__).parents[1]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs CUDA")
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    """Real speech and real corpus files, which are kept beside the repository."""
    folder = ROOT.parent / "shared"
    if not folder.is_dir():
        pytest.skip("needs ../shared")
    return folder


@pytest.fixture
def toy():
    """The tiny random model of recipes/toy.toml, in fp32 on the CPU."""
    from support.training.recipe import read_recipe

    return assemble(read_recipe(ROOT / "recipes/toy.toml").model, 0).build(torch.device("cpu"), torch.float32)
