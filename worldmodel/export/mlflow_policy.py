"""The code of an exported MLflow model. It is copied into the model, so it imports nothing of this project."""

from typing import Any

import mlflow
import torch


class ExportedPolicy(mlflow.pyfunc.PythonModel):  # type: ignore[name-defined,misc]
    def load_context(self, context: Any) -> None:
        self._program = torch.export.load(context.artifacts["program"]).module()

    def predict(self, context, model_input, params=None):  # type: ignore[no-untyped-def]  # MLflow would enforce hints
        names = [name for name in ("observation", "state", "goal") if name in model_input]
        with torch.no_grad():
            action, state = self._program(*(torch.tensor(model_input[name]) for name in names))
        return {"action": action.numpy(), "state": state.numpy()}


mlflow.models.set_model(ExportedPolicy())
