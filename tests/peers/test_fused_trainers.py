"""With the one line, real trainers keep a table's gradient deferred and train as they did."""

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
    pytest.mark.filterwarnings("error:.*speed-up"),
]
# Few rows: torch's float32 norm of a large gradient is off by enough to show in the weights.
ROWS, DIM = 50, 8
IDS = torch.randint(50, (3 * BATCH * MICRO_BATCHES, 3), generator=torch.manual_seed(0))
SAMPLES = [{"ids": ids, "labels": ids[0] % 3} for ids in IDS]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = nn.Embedding(ROWS, DIM), nn.Linear(DIM, 3)

    def forward(self, ids, labels):
        scores = self.head(self.table(ids).mean(1) * self.table.weight[ids[:, 0]])
        penalty = 1e-5 * self.table.weight.pow(2).sum()
        return {"loss": nn.functional.cross_entropy(scores, labels) + penalty}


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 0.05, eps=1e-3)


def in_lightning(one_line, dtype, folder, resume=False):
    def configure(lit):
        one_line(lit, optimizer := adamw(lit))
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    fit_in_lightning(model := Classifier(), configure, SAMPLES, dtype, folder, resume)
    return model


def in_accelerate(one_line, dtype, folder, resume=False):
    optimizer = adamw(model := Classifier())
    if not resume:  # else the line comes after prepare()
        one_line(model, optimizer)
    fit_in_accelerate(model, optimizer, SAMPLES, dtype, folder, resume, resume and one_line)
    return model


def with_rates(dtype, folder):
    return arguments(dtype, folder) | {"learning_rate": 0.05, "adam_epsilon": 1e-3}


def in_trainer(one_line, dtype, folder, resume=False):
    settings = transformers.TrainingArguments(**with_rates(dtype, folder))
    trainer = transformers.Trainer(model := Classifier(), settings, train_dataset=SAMPLES)
    one_line(model, trainer.create_optimizer())  # the trainer's own
    trainer.train(str(folder / "checkpoint-3") if resume else None)
    return model


def in_sentence_transformers(one_line, dtype, folder, resume=False):
    rows = torch.randn(ROWS, DIM, generator=torch.manual_seed(0))
    model = SentenceTransformer(modules=[StaticEmbedding(tokenizer_of(ROWS), rows)], device="cpu")
    trainer = SentenceTransformerTrainer(
        model,
        SentenceTransformerTrainingArguments(**with_rates(dtype, folder)),
        pairs_of(IDS),
        loss=MultipleNegativesRankingLoss(model),
    )
    one_line(model, trainer.create_optimizer())
    trainer.train(str(folder / "checkpoint-3") if resume else None)
    return model


TRAINERS = in_lightning, in_accelerate, in_trainer, in_sentence_transformers
RUNS = [(train, dtype) for train in TRAINERS for dtype in (torch.float32, torch.bfloat16)]


@pytest.mark.parametrize(("train", "dtype"), [*RUNS, (in_lightning, torch.float16)])
def test_it_trains_as_without_the_line_and_resumes(tmp_path, train, dtype, any_size):
    deferred = []

    def one_line(model, optimizer):
        fp.fuse(model, optimizer)
        weight = next(model.parameters())
        own = getattr(optimizer, "optimizer", optimizer)
        own.register_step_post_hook(lambda *_: deferred.append(bool(unmultiplied(weight.grad))))

    ours = train(one_line, dtype, tmp_path / "ours")
    assert_close(ours.state_dict(), train(lambda *_: None, dtype, tmp_path / "plain").state_dict())
    resumed = train(one_line, dtype, tmp_path / "ours", resume=True)
    assert_close(resumed.state_dict(), ours.state_dict(), rtol=0, atol=0)
    assert deferred == [True] * 9


def test_a_language_model_is_resized_trained_and_saved(tmp_path):
    def run(fuses):
        torch.manual_seed(0)
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
        config = transformers.BertConfig(vocab_size=40_000, num_hidden_layers=1, **sizes)
        model = transformers.BertForSequenceClassification(config).double()
        optimizer = adamw(model)
        fusion = fuses and fp.fuse(model, optimizer)
        model.resize_token_embeddings(40_008)
        for ids in (IDS + 40_008 - ROWS).split(8):
            optimizer.zero_grad()
            model(ids, labels=ids[:, 0] % 2).loss.backward()
            optimizer.step()
        assert not fuses or "[40,008 × 16], AdamW: deferred;" in str(fusion)
        model.save_pretrained(tmp_path)
        return type(model).from_pretrained(tmp_path).state_dict()

    assert_close(run(True), run(False))
