"""Real trainers clip, accumulate, cast, save and resume our tables as they do torch's."""

import copy

import accelerate
import pytest
import torch
import transformers
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from sentence_transformers.sentence_transformer.modules import StaticEmbedding
from torch import nn
from torch.testing import assert_close
from trainers import (
    BATCH,
    LIMIT,
    MICRO_BATCHES,
    arguments,
    fit_in_accelerate,
    fit_in_lightning,
    pairs_of,
    tokenizer_of,
)

import fused_pool as fp
from fused_pool._grad.deferred import unmultiplied

pytestmark = [
    pytest.mark.usefixtures("fresh_accelerate"),
    pytest.mark.filterwarnings("error:.*gradient dense"),
]
ROWS, DIM = 50, 8
KINDS = ["sparse", "sparse, deferred", "deferred", "hashed", "hashed, deferred"]
IDS = torch.randint(1, ROWS, (3 * BATCH * MICRO_BATCHES, 3), generator=torch.manual_seed(0))
SAMPLES = [{"ids": ids, "labels": ids[0] % 3} for ids in IDS]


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


seen, scalers = [], []  # each step's norm; the runs with a scaler, which writes a sparse gradient


class Classifier(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table = table_of(kind, pooled=False)
        torch.manual_seed(0)
        self.head = nn.Linear(DIM, 3)

    def forward(self, ids, labels):
        scores = self.head(self.table(ids).mean(1) * self.table(ids[:, 0]))
        return {"loss": nn.functional.cross_entropy(scores, labels)}


def in_lightning(kind, dtype, folder, resume=False):
    if dtype is torch.float16:
        scalers.append(dtype)
    model = Classifier(kind)
    fit_in_lightning(model, lambda _: optimizer_of(kind, model), SAMPLES, dtype, folder, resume)
    return model.table


def in_accelerate(kind, dtype, folder, resume=False):
    model = Classifier(kind)
    fit_in_accelerate(model, optimizer_of(kind, model), SAMPLES, dtype, folder, resume)
    return model.table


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
    words = tokenizer_of(ROWS)
    table = table_of(kind, pooled=True)
    static = StaticEmbedding if isinstance(table, nn.EmbeddingBag) else HashedStaticEmbedding
    model = SentenceTransformer(modules=[static(words, embedding_dim=DIM)], device="cpu")
    model[0].embedding = table
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**arguments(dtype, folder)),
        pairs_of(IDS),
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


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("quantised", [False, True])
def test_accelerate_loads_a_checkpoint_by_name(tmp_path, device, quantised):
    def make(device, seed):
        table = fp.HashedEmbeddingBag(ROWS, DIM, seed=seed, device=device)
        table(IDS.to(device) + seed)
        return nn.Sequential(fp.quantize(table) if quantised else table).eval()

    source, model = make("cpu", 0), make(device, 1)
    torch.save(source.state_dict(), file := tmp_path / "model.bin")
    accelerate.load_checkpoint_in_model(model, str(file), {"": "cpu"} if device == "meta" else None)
    assert_close(model.state_dict(), source.state_dict())
    assert torch.equal(model(IDS), source(IDS))
