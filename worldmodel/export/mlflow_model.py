"""An exported program as an MLflow model, with a signature."""

import json
import shutil
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

from worldmodel.export.torch_export import ABOUT
from worldmodel.runs.atomic import staged
from worldmodel.tracking.backend import quiet_mlflow


def save_model(program: Path, folder: Path) -> Path:
    # MLflow reads a path as a URI, and so %41 as A. It therefore works in a folder with a plain name.
    with staged(folder) as draft, tempfile.TemporaryDirectory() as scratch, quiet_mlflow():
        _save(Path(shutil.copy(program, Path(scratch, "policy.pt2"))), Path(scratch, "model"))
        shutil.move(Path(scratch, "model"), draft)
    return folder.resolve()


def _save(program: Path, folder: Path) -> None:
    import mlflow
    from mlflow.types import Schema, TensorSpec

    files = {ABOUT: ""}
    torch.export.load(program, extra_files=files)
    about = json.loads(files[ABOUT])

    def schema(*names: str) -> Schema:
        return Schema([TensorSpec(np.dtype(np.float32), (-1, about[f"{name}_size"]), name) for name in names])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # its advice on type hints and input examples
        mlflow.pyfunc.save_model(
            folder,
            python_model=str(Path(__file__).with_name("mlflow_policy.py")),
            artifacts={"program": str(program)},
            signature=mlflow.models.ModelSignature(
                schema("observation", "state", *["goal"] * ("goal_size" in about)), schema("action", "state")
            ),
            pip_requirements=[f"torch=={torch.__version__.partition('+')[0]}", "numpy"],
            metadata=about,
        )
    # MLflow notes where the two files came from. It loads the copies, so those paths only tell of this machine.
    model = mlflow.models.Model.load(folder)
    flavor = model.flavors["python_function"]
    flavor["model_code_path"] = Path(flavor["model_code_path"]).name
    flavor["artifacts"]["program"]["uri"] = program.name
    model.save(str(folder / "MLmodel"))
