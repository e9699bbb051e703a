import copy
import signal

import pytest
import torch

from hetkern.training.checkpoint import Checkpoint
from hetkern.training.loop import Trainer
from hetkern.training.stopping import EarlyStopping
from hetkern.training.task import Settings
from hetkern.training.world import World, choose_device
from tests.support import DEVICES
from tests.training.tasks import Regression, assert_same_bits

pytestmark = pytest.mark.filterwarnings("error")


def trainer_on(graph, device="cpu", **settings):
    torch.manual_seed(0)
    world = World(choose_device(device))
    return Trainer(Regression(graph, world), Settings(**{"epochs": 6, "lr": 0.05} | settings), world)


@pytest.mark.parametrize("device", DEVICES)
def test_follows_a_plain_loop_on_torch_adam(graph, device):
    trainer = trainer_on(graph, device, epochs=30)
    trainer.fit()

    task = trainer_on(graph, device).task
    optimizer = torch.optim.Adam(task.model.parameters(), lr=0.05, weight_decay=0.001, fused=True)
    weights = []
    for epoch, line in enumerate(trainer.history):
        task.model.train()
        total = 0.0
        for batch in task.batches(epoch, 0):
            optimizer.zero_grad()
            loss = task.loss(batch)
            loss.backward()
            optimizer.step()
            total += loss.item() * len(batch)
        task.model.eval()
        assert line["loss"] == pytest.approx(total / 250)
        assert line["val_loss"] == task.validate()["loss"].item()
        weights.append(copy.deepcopy(task.model.state_dict()))
    assert 1 < trainer.stopping.kept_epoch < 30
    assert_same_bits(trainer.task.model.state_dict(), weights[trainer.stopping.kept_epoch - 1])


def test_patience_restarts_on_either_score_and_weights_need_both():
    stopping, seen = EarlyStopping(), []
    for epoch, (loss, accuracy) in enumerate([(1, 0.5), (0.8, 0.4), (0.9, 0.6), (0.9, 0.5), (1, 0.5), (0.8, 0.6)], 1):
        seen.append((stopping.keeps(epoch, {"loss": loss, "accuracy": accuracy}), stopping.waited))
    assert seen == [(True, 0), (False, 0), (True, 0), (False, 1), (False, 2), (True, 0)]


def test_a_stray_record_of_accuracy_does_not_hold_on_to_early_weights():
    stopping = EarlyStopping()
    for epoch, (loss, accuracy) in enumerate([(1.08, 0.7), (1.09, 0.9), (0.8, 0.8), (0.6, 0.86), (0.5, 0.85)], 1):
        stopping.keeps(epoch, {"loss": loss, "accuracy": accuracy})
    assert stopping.kept_epoch == 4


def test_stops_when_patience_runs_out(graph):
    trainer = trainer_on(graph, epochs=500, patience=3)
    trainer.fit()
    before, last = trainer.history[:-3], trainer.history[-3:]
    assert len(trainer.history) < 100
    assert min(line["val_loss"] for line in last) > min(line["val_loss"] for line in before)
    assert max(line["val_accuracy"] for line in last) < max(line["val_accuracy"] for line in before)


def test_without_validation_the_last_weights_stay(graph):
    trainer = trainer_on(graph, patience=1, cuda_graphs=False)
    trainer.task.validate = dict
    trainer, saved = Trainer(trainer.task, trainer.settings, trainer.world), []
    trainer.fit(save=lambda checkpoint: saved.append(copy.deepcopy(checkpoint)))
    assert len(trainer.history) == 6
    assert torch.equal(trainer.task.model[1].weight, saved[-1].tensors["weights.1.weight"])


@pytest.mark.parametrize("device", DEVICES)
def test_every_checkpoint_resumes_to_the_same_bits(graph, device):
    unbroken, saved = trainer_on(graph, device, checkpoint_seconds=0), []
    unbroken.fit(save=lambda checkpoint: saved.append(checkpoint.encode()))
    assert len(saved) > 6 * 3
    for data in saved:
        resumed = trainer_on(graph, device)
        resumed.restore(Checkpoint.decode(data, "saved"))
        resumed.fit()
        assert resumed.history == unbroken.history
        assert_same_bits(resumed.task.model.state_dict(), unbroken.task.model.state_dict())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_first(graph, number):
    handler, saved = signal.getsignal(number), []
    with pytest.raises(KeyboardInterrupt, match=str(int(number))):
        trainer_on(graph).fit(lambda epochs, _: epochs > 2 and signal.raise_signal(number), saved.append)
    assert [(len(record["history"]), record["steps"]) for record, _ in saved] == [(2, 1)]
    assert signal.getsignal(number) is handler


def test_divergence_is_an_error(graph):
    with pytest.raises(ValueError, match=r"loss became (nan|inf) in epoch 1"):
        trainer_on(graph, lr=1e38).fit()


@pytest.mark.parametrize("bad", [{"epochs": 0}, {"lr": float("nan")}, {"patience": 0}, {"seed": -1}, {"seed": 2**64}])
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"{next(iter(bad))} must be"):
        Settings(**bad)
