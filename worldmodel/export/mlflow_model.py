"""An exported program as an MLflow model, with a signature."""

import json
import warnings
from pathlib import Path

import numpy as np
import torch

from worldmodel.export.target import staged
from worldmodel.export.torch_export import ABOUT
from worldmodel.tracking.backend import import_mlflow


def save_model(program: Path, folder: Path) -> Path:
    import_mlflow()
    import mlflow
    from mlflow.types import Schema, TensorSpec

    files = {ABOUT: ""}
    torch.export.load(program, extra_files=files)
    about = json.loads(files[ABOUT])

    def schema(*names: str) -> Schema:
        return Schema([TensorSpec(np.dtype(np.float32), (-1, about[f"{name}_size"]), name) for name in names])

    with staged(folder) as draft, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its advice on type hints and input examples
        mlflow.pyfunc.save_model(
            draft,
            python_model=str(Path(__file__).with_name("mlflow_policy.py")),
            artifacts={"program": str(program)},
            signature=mlflow.models.ModelSignature(schema("observation", "state"), schema("action", "state")),
            pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", "numpy"],
            metadata=about,
        )
    return folder.resolve()
