"""The manual's recipes for several ranks, against one process with torch's tables and optimizer."""

import os
import re
import warnings
from pathlib import Path

import accelerate
import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from ranks import on_ranks
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fused_pool as fp

PAGE = (Path(__file__).parents[2] / "docs/trainers.md").read_text()
SECTION = PAGE.partition("## Several ranks")[2].partition("\n## ")[0]
RECIPES = {"fp": fp, "torch": torch}
exec("".join(re.findall(r"```py\n(.*?)```", SECTION, re.DOTALL)), RECIPES)

ROWS, BATCH, MICRO_BATCHES = 50, 6, 2
IDS = torch.randint(ROWS, (2 * BATCH * MICRO_BATCHES, 3), generator=torch.manual_seed(0))
SAMPLES = [{"ids": ids, "labels": 30.0 * (ids[0] % 3)} for ids in IDS]


class Model(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.items = nn.Embedding(ROWS, 4, sparse=kind == "sparse")
        self.users = fp.HashedEmbeddingBag(4 * ROWS, 4, sparse=kind == "sparse", seed=1)
        self.head = nn.Identity() if kind == "tables alone" else nn.Linear(4, 4)
        self.double()

    def forward(self, ids, labels):
        scores = self.head(self.items(ids[:, 0]) * self.users(ids[:, 1:]))
        return nn.functional.mse_loss(scores.sum(1), labels.double())

    @torch.no_grad()
    def seen(self):
        ids = torch.arange(ROWS)
        return self.items(ids), self.users.eval()(ids[:, None]), *self.head.parameters()


def reference(kind):
    model = Model("dense" if kind == "sparse" else kind)
    optimizer = torch.optim.Adagrad(model.parameters(), 0.1)
    for _ in range(2):
        for batch in DataLoader(SAMPLES, BATCH * MICRO_BATCHES):
            optimizer.zero_grad()
            model(**batch).backward()
            assert nn.utils.clip_grad_norm_(model.parameters(), 1.0) > 2
            optimizer.step()
    return model.seen()


class Lit(RECIPES["Recommender"]):
    def __init__(self, kind):
        super().__init__()
        self.model = Model(kind)

    def training_step(self, batch):
        return self.model(**batch)

    test_step = training_step

    def configure_optimizers(self):
        return fp.optim.Adagrad(self.parameters(), 0.1, defer=True)


def as_torchrun_does(rank, world):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "GROUP_RANK": "0"}
    os.environ |= {"WORLD_SIZE": str(world), "LOCAL_WORLD_SIZE": str(world), "OMP_NUM_THREADS": "1"}
    os.environ |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}  # the group exists already


def trainer_on(rank, world, folder, plugins=(), **options):
    as_torchrun_does(rank, world)
    return lightning.Trainer(
        **options,
        accelerator="cpu",
        devices=world,
        plugins=[TorchElasticEnvironment(), *plugins],
        max_epochs=2,
        gradient_clip_val=1.0,
        accumulate_grad_batches=MICRO_BATCHES,
        default_root_dir=folder,
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
    )


def loader(rank, world):
    return DataLoader(SAMPLES[rank::world], BATCH // world)


def in_lightning(rank, world, kind, folder, resume):
    own = folder / f"on {world}" if resume else folder
    saving = ModelCheckpoint(own, "{epoch}", save_top_k=-1, save_last=True)
    trainer = trainer_on(rank, world, own, strategy=RECIPES["ShardedTables"](), callbacks=saving)
    path = folder / "epoch=0.ckpt" if resume else None
    trainer.fit(lit := Lit(kind), loader(rank, world), ckpt_path=path)
    trained = lit.model.seen()
    trainer.test(lit := Lit(kind), loader(rank, world), ckpt_path=own / "last.ckpt", verbose=False)
    assert_close(lit.model.seen(), trained, rtol=0, atol=0)
    return trained


def in_accelerate(rank, world, kind, folder, resume):
    as_torchrun_does(rank, world)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
    model, batches = Model(kind), DataLoader(SAMPLES, BATCH // world)
    paths = (folder / f"on {world}", folder / "1") if resume else (folder,)
    RECIPES["train"](accelerator, model, batches, 2, *paths)
    if world > 1:
        with pytest.raises(RuntimeError, match="only this rank's rows"):
            accelerator.save_state(folder / "theirs")
    return model.seen()


@pytest.mark.parametrize(("kind", "later"), [("sparse", 3), ("dense", 1), ("tables alone", 2)])
@pytest.mark.parametrize("train", [in_lightning, in_accelerate])
def test_it_trains_as_one_process_and_resumes_on_other_ranks(tmp_path, train, kind, later):
    first = on_ranks(2, train, kind, tmp_path, False, alone=True)
    assert_close(first, [reference(kind)] * 2)
    exactly = {"rtol": 0, "atol": 0} if later == 2 else {}
    assert_close(on_ranks(later, train, kind, tmp_path, True, alone=True)[-1], first[0], **exactly)


class Inner(Lit):
    def configure_model(self):
        fp.distributed.shard_tables(self.model)


class Manual(Lit):
    """Its backward pass runs inside DDP's forward pass, and its items are replicated."""

    def configure_model(self):
        self.automatic_optimization = False
        fp.distributed.shard_tables(self, min_rows=ROWS + 1)

    def training_step(self, batch, index):
        self.manual_backward(self.model(**batch) / MICRO_BATCHES)
        if (index + 1) % MICRO_BATCHES == 0:
            self.clip_gradients(optimizer := self.optimizers(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def _without_the_recipe(rank, world, folder):
    with pytest.raises(RuntimeError, match="only this rank's rows"):
        trainer_on(rank, world, folder, strategy="ddp").fit(Lit("sparse"), loader(rank, world))
    assert not list(folder.rglob("*.ckpt"))

    options = {"strategy": "ddp", "enable_checkpointing": False}
    for kind, stage in ("sparse", "fit"), ("tables alone", "fit"), ("sparse", "test"):
        lit = Inner(kind)
        with pytest.raises(ValueError, match="shard_tables last"):
            getattr(trainer_on(rank, world, folder, **options), stage)(lit, loader(rank, world))
        assert torch.equal(lit.model.seen()[0], Model(kind).items.weight)

    trainer = trainer_on(rank, world, folder, **options)
    trainer.fit(lit := Lit("tables alone"), loader(rank, world))
    trainer.test(
        lit, loader(rank, world), verbose=False
    )  # which broadcasts the first rank's weights
    assert_close(lit.model.seen(), reference("tables alone"))

    trainer = trainer_on(rank, world, folder, **options)
    trainer.gradient_clip_val, trainer.accumulate_grad_batches = None, 1
    trainer.fit(lit := Manual("sparse"), loader(rank, world))
    assert_close(lit.model.seen(), reference("sparse"))

    scaler = torch.amp.GradScaler("cpu", init_scale=64)
    trainer = trainer_on(
        rank, world, folder, [MixedPrecision("16-mixed", "cpu", scaler)], **options
    )
    lit = Lit("tables alone")
    before = lit.model.items.weight.detach().clone()
    lit.model.items.weight.register_hook(lambda grad: grad * (torch.inf if rank else 1))
    trainer.fit(lit, loader(rank, world))
    assert scaler.get_scale() == 4 and torch.equal(lit.model.seen()[0], before)


def test_lightnings_own_ways_are_right_or_refused(tmp_path):
    on_ranks(2, _without_the_recipe, tmp_path, alone=True)


def _failed_load(rank, world, folder):
    accelerator, model = accelerate.Accelerator(cpu=True), Model("sparse")
    fp.distributed.save(folder, model, fp.optim.Adagrad(model.parameters(), 0.5))
    optimizer = accelerator.prepare(fp.optim.Adagrad(model.parameters(), 0.1))
    optimizer.optimizer.register_load_state_dict_post_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fp.distributed.load(folder, model, optimizer)
    return optimizer.param_groups[0]["lr"]


def test_a_failed_load_leaves_a_wrapped_optimizer_alone(tmp_path):
    assert on_ranks(1, _failed_load, tmp_path, alone=True) == [0.1]


class Large(nn.Module):
    """Its table is large enough for the one line. Each rank builds another."""

    def __init__(self, rank, has_layers):
        super().__init__()
        torch.manual_seed(rank)
        self.items = nn.Embedding(1 << 17, 4, dtype=torch.float64)
        self.head = nn.Linear(4, 4, dtype=torch.float64) if has_layers else nn.Identity()

    def forward(self, ids, labels):
        scores = self.head(self.items(ids[:, 0]) * self.items(ids[:, 1:]).sum(1))
        return nn.functional.mse_loss(scores.sum(1), labels.double())


class Plain(lightning.LightningModule):
    def __init__(self, rank, has_layers, is_manual):
        super().__init__()
        self.model, self.automatic_optimization = Large(rank, has_layers), not is_manual

    def training_step(self, batch):
        if self.automatic_optimization:
            return self.model(**batch)
        for _ in range(2):
            self.manual_backward(self.model(**batch))
            (optimizer := self.optimizers()).step()
            optimizer.zero_grad()

    def validation_step(self, batch):
        self.model(**batch)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Fused(RECIPES["Ranker"], Plain):
    pass


def fused_in_lightning(rank, world, folder, is_fused, resumes, has_layers=True, is_manual=False):
    saving = ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=2)
    trainer = trainer_on(rank, world, folder, strategy="ddp", callbacks=saving)
    trainer.fit_loop.max_epochs = 4
    if is_manual:
        trainer.gradient_clip_val, trainer.accumulate_grad_batches = None, 1
    lit = (Fused if is_fused else Plain)(rank, has_layers, is_manual)
    if resumes:
        saving.save_top_k = 0
    path = folder / f"step={8 if is_manual else 4}.ckpt" if resumes else None
    trainer.fit(lit, loader(rank, world), loader(1 - rank, world), ckpt_path=path)
    return lit.model.state_dict()


def fused_in_accelerate(rank, world, folder, is_fused, resumes, has_layers=True):
    as_torchrun_does(rank, world)
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
    optimizer = torch.optim.Adam((own := Large(rank, has_layers)).parameters())
    if is_fused:
        fp.fuse(own, optimizer)
    model, optimizer, batches = accelerator.prepare(own, optimizer, DataLoader(SAMPLES, BATCH // 2))
    if resumes:
        accelerator.load_state(folder / "1")
    for epoch in range(2 * resumes, 4):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        if epoch == 1:
            accelerator.save_state(folder / "1")
    return own.state_dict()


def _strictly(rank, world, train, *arguments):
    warnings.filterwarnings("error", ".*speed-up")
    return train(rank, world, *arguments)


@pytest.mark.parametrize(
    ("train", "options"),
    [
        *(
            (x, (has_layers,))
            for x in (fused_in_lightning, fused_in_accelerate)
            for has_layers in (True, False)
        ),
        (fused_in_lightning, (True, True)),
    ],
)
def test_the_one_line_is_plain_ddp_and_resumes_from_the_trainers_checkpoint(
    tmp_path, train, options
):
    def run(name, *how):
        return on_ranks(2, _strictly, train, tmp_path / name, *how, *options, alone=True)

    plain = run("plain", False, False)[0]
    for resumes in False, True:
        first, second = run("fused", True, resumes)
        assert_close(first, second, rtol=0, atol=0)
        assert_close(first, plain)
