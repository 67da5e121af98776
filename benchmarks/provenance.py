"""The commit and hardware that go with every measured figure."""

import platform
import subprocess
from pathlib import Path

import torch

from tasks.workers import available_cores
from worldmodel.core.nn.compute import has_bfloat16


def provenance():
    described = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=Path(__file__).parent, capture_output=True, text=True
    )
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    processor = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), platform.machine())
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    return {
        "commit": described.stdout.strip() or "unknown",
        "hardware": torch.cuda.get_device_name() if device.type == "cuda" else processor,
        "cores": available_cores(),
        "bfloat16": has_bfloat16(device),
    }
