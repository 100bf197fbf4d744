"""Real trainers keep a gradient deferred on the ``triton`` back end, in mixed precision too."""

import copy

import accelerate
import lightning
import pytest
import torch
from devices import DEVICE, HAS_GPU
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("triton")]
SAMPLES, LIMIT = torch.randint(50, (12, 3), generator=torch.manual_seed(0)), 0.05


def in_lightning(model, optimizer, precision):
    class Lit(lightning.LightningModule):
        def training_step(self, ids):
            return self.model(ids).square().mean()

        def configure_optimizers(self):
            return optimizer

    scaler = torch.amp.GradScaler(DEVICE, init_scale=64) if precision == "16-mixed" else None
    trainer = lightning.Trainer(
        accelerator=DEVICE,
        devices=1,
        plugins=[LightningEnvironment(), MixedPrecision(precision, DEVICE, scaler)],
        max_epochs=1,
        gradient_clip_val=LIMIT,
        barebones=True,
    )
    (lit := Lit()).model = model
    trainer.fit(lit, DataLoader(SAMPLES, 4))


def in_accelerate(model, optimizer, _):
    accelerator = accelerate.Accelerator(cpu=not HAS_GPU, mixed_precision="bf16")
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(SAMPLES, 4))
    for ids in batches:
        accelerator.backward(model(ids).square().mean())
        accelerator.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        optimizer.zero_grad()
    accelerate.state.AcceleratorState._reset_state(True)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    ("train", "precision"),
    [(in_lightning, "16-mixed"), (in_lightning, "bf16-mixed"), (in_accelerate, "bf16")],
)
def test_it_trains_as_torchs_does(train, precision, sparse):
    theirs, deferred = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 1)), []
    ours = fp.convert(copy.deepcopy(theirs), embeddings=True, sparse=sparse)
    optimizer = fp.optim.Adagrad(ours.parameters(), 0.2, eps=1e-2, defer=True)
    optimizer.register_step_post_hook(lambda *_: deferred.append(unmultiplied(ours[0].weight.grad)))
    train(ours, optimizer, precision)
    train(theirs, torch.optim.Adagrad(theirs.parameters(), 0.2, eps=1e-2), precision)
    assert len(deferred) == 3 and all(deferred)
    assert_close(ours.state_dict(), theirs.state_dict())
