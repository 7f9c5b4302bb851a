"""The aarch64 build under qemu, beside the native build. `./run cross` runs these."""

import json

import pytest

from binaries import execute
from foreign_build import ModelTests, install


@pytest.fixture(scope="module")
def foreign(folder):
    """The Cortex-A57 of the oldest Jetsons lacks every later extension; the C++ tests run on a newer core."""
    command = install("aarch64", folder / "prefix") / "bin" / "cupola"
    return ("qemu-aarch64", "-cpu", "cortex-a57", "-L", "/usr/aarch64-linux-gnu", command)


class TestModels(ModelTests):
    case = "resnet-small"


def test_it_chooses_neon(foreign):
    backends = json.loads(execute(*foreign, "doctor", "--json").stdout)["backends"]
    assert {backend["name"]: backend["fingerprint"] for backend in backends}["cpu"] == "cpu NEON"
