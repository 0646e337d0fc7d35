import importlib.util
import json
import re
from pathlib import Path

import pytest

import iptx_jax
from iptx_jax.cli import main
from tests import builders

ROOT = Path(__file__).parent.parent
FULL_SIZE = str(ROOT / "configs/lfm2_8b_a1b.py")


def test_the_full_size_plan_has_the_published_shape_and_fits_a_v5p_pod(capsys):
    assert main(["plan", "--config", FULL_SIZE, "--devices", "256", "--mfu", "0.4", "--json"]) == 0
    plan = json.loads(capsys.readouterr().out)
    first, second = plan["stages"].values()
    new_rows = (128_000 - 65_536) * 2048
    assert plan["fits"]
    assert plan["parameters"] - new_rows == pytest.approx(8.3e9, rel=0.01)
    assert (first["trained_parameters"], second["trained_parameters"]) == (new_rows, plan["parameters"])
    assert (first["tokens"], second["tokens"]) == pytest.approx((600e9, 400e9), rel=1e-4)
    assert second["flops"] == pytest.approx(6 * (1.5e9 + new_rows) * 400e9, rel=0.1)  # 1.5B are active.
    assert second["hours"] == pytest.approx(second["flops"] / (256 * 459e12 * 0.4) / 3600)
    assert second["bytes_per_device"]["optimiser"] == pytest.approx(8 * plan["parameters"] / 256, rel=0.02)


def test_a_plan_needs_only_config_json_and_says_what_does_not_fit(tmp_path, capsys):
    builders.write(tmp_path / "config.json", builders.CONFIGS["gpt2"])
    flags = [
        "--accelerator",
        "h100",
        "--new-tokens",
        "10",
        "--config.stage1.trains=lora_body",
        "--config.stage2.passes=1",
    ]
    assert main(["plan", "--model", str(tmp_path), *flags]) == 0
    assert "fits in 80 GB" in capsys.readouterr().out
    assert main(["plan", "--config", FULL_SIZE, "--accelerator", "tpu-v5e", "--devices", "4"]) == 0
    assert "does not fit in 16 GB" in capsys.readouterr().out
    with pytest.raises(iptx_jax.UserError, match="4 key and value heads"):
        iptx_jax.plan({"model": str(tmp_path), "mesh": {"tensor": 3}})


@pytest.mark.parametrize("stage", [pytest.param("stage1", marks=pytest.mark.exhaustive), "stage2"])
def test_the_full_size_config_lowers_for_256_devices_with_its_kernels(stage):
    platforms = ["tpu", "cuda"] if importlib.util.find_spec("tokamax") else ["tpu"]
    printed = builders.script("scripts/compile_full_size.py", FULL_SIZE, "--stages", stage, "--platforms", *platforms)
    calls = [int(count) for count in re.findall(r"with (\d+) kernel calls", printed.stdout)]
    assert len(calls) == len(platforms)
    assert min(calls) >= 4


@pytest.mark.exhaustive
def test_the_full_size_config_compiles_for_256_devices_and_fits_them():
    printed = builders.script("scripts/compile_full_size.py", FULL_SIZE, "--platforms", "cpu")
    memory = re.findall(r"for 256 devices .*: ([\d.]+) GB a device, planned ([\d.]+)", printed.stdout)
    assert len(memory) == 2
    assert max(float(figure) for pair in memory for figure in pair) < 95  # A v5p's memory.
