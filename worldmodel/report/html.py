"""The report: one HTML page that needs nothing beside it."""

from importlib import resources
from typing import Any

import jinja2

from worldmodel.report.figures import as_uri
from worldmodel.report.tables import evaluation_cells, number, outcome_cells


def render(**content: Any) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": number, "cells": evaluation_cells, "outcomes": outcome_cells, "png": as_uri}
    return environment.from_string((resources.files(__package__) / "page.html").read_text("utf-8")).render(content)
