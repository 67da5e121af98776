"""Lightning's own callbacks and loggers, in exploring and in adapting."""

import csv
from pathlib import Path

import lightning
import pytest
from lightning.pytorch.callbacks import EarlyStopping, LearningRateMonitor, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

import worldmodel as wm
from tests.environments import Slider, near
from tests.learners import same
from worldmodel.runs.checkpoints import read_tensors

pytestmark = pytest.mark.usefixtures("untracked")


def logged(logger, name):
    rows = csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines())
    return {int(float(row["step"])): float(row[name]) for row in rows if row.get(name)}


def test_callbacks_and_a_logger_see_exploring_and_change_nothing(tmp_path):
    seen, logger = [], CSVLogger(tmp_path)

    class Watch(lightning.Callback):
        def on_train_epoch_end(self, trainer, module):
            seen.append(trainer.callback_metrics["model/kl"].item())

    best = ModelCheckpoint(tmp_path / "best", monitor="model/prediction")
    callbacks = [Watch(), best, LearningRateMonitor()]
    run = wm.explore(Slider, out=tmp_path / "a", preset="tiny", steps=2000, callbacks=callbacks, logger=logger)
    curve = {row["steps"]: row["model/kl"] for row in run.metrics() if "model/kl" in row}
    assert logged(logger, "model/kl") == pytest.approx(curve)
    assert seen == pytest.approx(list(curve.values()))
    assert list(logged(logger, "episodes")) == [500, 1000, 1500, 2000]
    assert Path(best.best_model_path).exists()
    plain = wm.explore(Slider, out=tmp_path / "b", preset="tiny", steps=2000)
    assert same(*(read_tensors(each.path / "checkpoints/latest.safetensors") for each in (run, plain)))


@pytest.mark.parametrize("monitor", ["model/prediction", "recorded_return"])
def test_early_stopping_ends_exploring_with_a_run_that_adapts_and_goes_on(monitor, tmp_path):
    stopping = EarlyStopping(monitor, min_delta=1e9, patience=1)
    run = wm.explore("dmc/cartpole", out=tmp_path / "run", preset="tiny", steps=6000, callbacks=[stopping])
    steps = run.info()["steps"]
    assert steps == {"model/prediction": 1504, "recorded_return": 4000}[monitor]
    assert run.adapt("env", adapt={"updates": 1, "reward_updates": 1}).steps == steps
    assert wm.explore("dmc/cartpole", out=run.path, steps=steps + 80).info()["steps"] == steps + 80


def test_early_stopping_and_a_logger_work_in_adapting(slider, tmp_path):
    logger, stopping = CSVLogger(tmp_path), EarlyStopping("actor/return", min_delta=1e9, patience=1, mode="max")
    policy = slider.adapt(near(1), adapt={"updates": 5000, "reward_updates": 200}, callbacks=stopping, logger=logger)
    assert list(logged(logger, "actor/return")) == [251, 301]
    assert list(logged(logger, "reward/loss"))[:4] == [50, 100, 150, 201]
    assert policy.evaluate(3).mean > -8


def test_what_is_not_a_callback_or_a_logger_is_refused(slider, tmp_path):
    with pytest.raises(wm.UserError, match="Lightning's Callback"):
        wm.explore(Slider, out=tmp_path / "run", callbacks=[EarlyStopping])
    assert not (tmp_path / "run").exists()
    with pytest.raises(wm.UserError, match="Lightning's Logger"):
        slider.adapt("env", logger="csv")
