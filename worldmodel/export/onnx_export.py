"""An exported program as an ONNX model."""

import importlib.util
import logging
import warnings
from pathlib import Path

import torch

from tasks.errors import UserError
from worldmodel.export.torch_export import ABOUT, Program
from worldmodel.process import quiet_loggers
from worldmodel.runs.atomic import check_file, write_atomically


def save_onnx(program: Program, path: Path) -> Path:
    if not importlib.util.find_spec("onnxscript"):
        raise UserError("Writing ONNX needs the onnx extra: pip install 'worldmodel-explorer[onnx]'.")
    check_file(path, ".onnx", lambda each: b'"action_repeat"' in each.read_bytes())
    with warnings.catch_warnings(action="ignore"), quiet_loggers(logging.ERROR, "torch.onnx", "onnxscript", "onnx_ir"):
        converted = torch.onnx.export(program.exported(), output_names=["action", "next_state"], verbose=False)
    assert converted
    converted.model.metadata_props[ABOUT] = program.about
    for node in converted.model.graph.all_nodes():  # they name files on this machine
        node.metadata_props.clear()
    write_atomically(path, converted.model_proto.SerializeToString())
    return path.resolve()
