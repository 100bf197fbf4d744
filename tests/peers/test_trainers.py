"""Real trainers clip, accumulate, cast, save and resume our tables as they do torch's."""

import copy

import accelerate
import datasets
import lightning
import pytest
import tokenizers
import torch
import transformers
from lightning.pytorch.plugins import MixedPrecision
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied

pytestmark = pytest.mark.filterwarnings("error:.*gradient dense")
ROWS, DIM, BATCH, MICRO_BATCHES, LIMIT = 50, 8, 4, 2, 0.05
KINDS = ["sparse", "sparse, deferred", "deferred", "hashed", "hashed, deferred"]
IDS = torch.randint(1, ROWS, (3 * BATCH * MICRO_BATCHES, 3), generator=torch.manual_seed(0))
SAMPLES = [{"ids": ids, "labels": ids[0] % 3} for ids in IDS]


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")  # which Trainer may set, and leave
    yield
    accelerate.state.AcceleratorState._reset_state(True)


def table_of(kind, pooled):
    """All kinds start with the same vectors, and "torch x" is the twin of x."""
    name = "EmbeddingBag" if pooled else "Embedding"
    hashed = getattr(fp, f"Hashed{name}")(30 if kind == "evicting" else ROWS, DIM, seed=1)
    if kind.startswith(("hashed", "evicting")):
        return hashed
    theirs = getattr(nn, name).from_pretrained(vectors(hashed), freeze=False)
    is_twin = kind.startswith("torch")
    return theirs if is_twin else fp.convert(theirs, embeddings=True, sparse="sparse" in kind)


@torch.no_grad()
def vectors(table):
    return copy.deepcopy(table).train()(torch.arange(ROWS)[:, None]).view(ROWS, DIM)


def optimizer_of(kind, model):
    """A lazy Adagrad is a dense one, which makes torch's a reference for sparse tables."""
    defers = kind.endswith(("deferred", "evicting"))
    rules, options = (
        (torch.optim, {}) if kind.startswith("torch") else (fp.optim, {"defer": defers})
    )
    if kind.removeprefix("torch ") == "deferred":
        optimizer = rules.AdamW(model.parameters(), 0.05, eps=1e-3, **options)
    else:
        optimizer = rules.Adagrad(model.parameters(), 0.2, eps=1e-2, **options)

    def check(*_):
        grads = [p.grad for p in model.parameters()]
        assert bool(unmultiplied(grads[0])) == options.get("defer", False) or scalers
        seen.append(float(nn.utils.get_total_norm(grads)))

    optimizer.register_step_post_hook(check)
    return optimizer


seen, scalers = [], []  # each step's norm; a scaler, which writes a sparse CPU gradient out


class Classifier(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table = table_of(kind, pooled=False)
        torch.manual_seed(0)
        self.head = nn.Linear(DIM, 3)

    def forward(self, ids, labels):
        scores = self.head(self.table(ids).mean(1) * self.table(ids[:, 0]))
        return {"loss": nn.functional.cross_entropy(scores, labels)}


class Lit(lightning.LightningModule):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.model = kind, Classifier(kind)

    def training_step(self, batch):
        return self.model(**batch)["loss"]

    def configure_optimizers(self):
        return optimizer_of(self.kind, self.model)


def in_lightning(kind, dtype, folder, resume=False):
    how = {"precision": "bf16-mixed" if dtype is torch.bfloat16 else "32-true"}
    if dtype is torch.float16:
        scalers.append(torch.amp.GradScaler("cpu", init_scale=64))
        how = {"plugins": MixedPrecision("16-mixed", "cpu", scalers[-1])}
    saving = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(
        **how,
        accelerator="cpu",
        max_epochs=2,
        gradient_clip_val=LIMIT,
        accumulate_grad_batches=MICRO_BATCHES,
        callbacks=saving,
        logger=False,
        enable_progress_bar=False,
    )
    path = folder / "epoch=0.ckpt" if resume else None
    trainer.fit(lit := Lit(kind), DataLoader(SAMPLES, BATCH), ckpt_path=path, weights_only=True)
    return lit.model.table


def in_accelerate(kind, dtype, folder, resume=False):
    precision = "bf16" if dtype is torch.bfloat16 else "no"
    accelerator = accelerate.Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=MICRO_BATCHES
    )
    model = Classifier(kind)
    parts = accelerator.prepare(model, optimizer_of(kind, model), DataLoader(SAMPLES, BATCH))
    model, optimizer, batches = parts
    if resume:
        accelerator.load_state(folder / "0")
    for epoch in range(resume, 2):
        for batch in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch)["loss"])
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), LIMIT)
                optimizer.step()
                optimizer.zero_grad()
        accelerator.save_state(folder / str(epoch))
    return model.table


def arguments(dtype, folder):
    return {
        "output_dir": folder,
        "use_cpu": True,
        "bf16": dtype is torch.bfloat16,
        "num_train_epochs": 2,
        "per_device_train_batch_size": BATCH,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "max_grad_norm": LIMIT,
        "save_strategy": "epoch",
        "report_to": "none",
        "disable_tqdm": True,
    }


def in_trainer(kind, dtype, folder, resume=False):
    model, settings = Classifier(kind), transformers.TrainingArguments(**arguments(dtype, folder))
    optimizers = optimizer_of(kind, model), None
    trainer = transformers.Trainer(model, settings, train_dataset=SAMPLES, optimizers=optimizers)
    trainer.train(str(folder / "checkpoint-3") if resume else None)
    return model.table


class HashedStaticEmbedding(StaticEmbedding):
    """As the manual has it: their own `load` would take the rows without their ids."""

    @classmethod
    def load(cls, path, subfolder="", **options):
        module = super().load(path, subfolder, **options)
        module.__class__ = cls
        module.embedding = fp.HashedEmbeddingBag(*module.embedding.weight.shape)
        module.load_state_dict(cls.load_torch_weights(path, subfolder))
        return module


def in_sentence_transformers(kind, dtype, folder, resume=False):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(ROWS)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    table = table_of(kind, pooled=True)
    static = StaticEmbedding if isinstance(table, nn.EmbeddingBag) else HashedStaticEmbedding
    model = SentenceTransformer(modules=[static(words, embedding_dim=DIM)], device="cpu")
    model[0].embedding = table
    texts = {"anchor": [f"{a} {b}" for a, b, _ in IDS], "positive": [f"{c}" for *_, c in IDS]}
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**arguments(dtype, folder)),
        datasets.Dataset.from_dict(texts),
        loss=MultipleNegativesRankingLoss(model),
        optimizers=(optimizer_of(kind, model), None),
    )
    trainer.train(str(folder / "checkpoint-3") if resume else None)
    served = SentenceTransformer(str(folder / "checkpoint-6"), device="cpu", trust_remote_code=True)
    assert_close(served[0].embedding.state_dict(), table.state_dict())
    return table


TRAINERS = [in_lightning, in_accelerate, in_trainer, in_sentence_transformers]
RUNS = [(train, dtype) for train in TRAINERS for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize("kind", [*KINDS, "evicting"])
@pytest.mark.parametrize(("train", "dtype"), [*RUNS, (in_lightning, torch.float16)])
def test_it_trains_as_torchs_does_and_resumes(tmp_path, train, dtype, kind):
    seen.clear(), scalers.clear()
    ours = train(kind, dtype, tmp_path / "ours")
    assert seen == pytest.approx([LIMIT] * 6, rel=1e-3)
    resumed = train(kind, dtype, tmp_path / "ours", resume=True)
    assert len(seen) == 9
    assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)
    if kind == "evicting":
        assert ours.counts()["evictions"] > 0
    else:
        assert_close(vectors(ours), vectors(train(f"torch {kind}", dtype, tmp_path / "theirs")))
