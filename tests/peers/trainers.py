"""Two epochs in each real trainer, with clipping, accumulation and a checkpoint after each."""

import accelerate
import datasets
import lightning
import tokenizers
import torch
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.data import DataLoader

BATCH, MICRO_BATCHES, LIMIT = 4, 2, 0.05


def fit_in_lightning(model, configure, samples, dtype, folder, resume):
    """``configure`` takes the LightningModule, and gives what `configure_optimizers` does."""

    class Lit(lightning.LightningModule):
        configure_optimizers = configure

        def training_step(self, batch):
            return self.model(**batch)["loss"]

    how = {"precision": "bf16-mixed" if dtype is torch.bfloat16 else "32-true"}
    if dtype is torch.float16:
        scaler = torch.amp.GradScaler("cpu", init_scale=64)
        how = {"plugins": MixedPrecision("16-mixed", "cpu", scaler)}
    trainer = lightning.Trainer(
        **how,
        accelerator="cpu",
        max_epochs=2,
        gradient_clip_val=LIMIT,
        accumulate_grad_batches=MICRO_BATCHES,
        callbacks=lightning.pytorch.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
    )
    (lit := Lit()).model = model
    path = folder / "epoch=0.ckpt" if resume else None
    trainer.fit(lit, DataLoader(samples, BATCH), ckpt_path=path, weights_only=True)


def fit_in_accelerate(model, optimizer, samples, dtype, folder, resume, when_prepared=None):
    precision = "bf16" if dtype is torch.bfloat16 else "no"
    accelerator = accelerate.Accelerator(
        cpu=True, mixed_precision=precision, gradient_accumulation_steps=MICRO_BATCHES
    )
    model, optimizer, batches = accelerator.prepare(model, optimizer, DataLoader(samples, BATCH))
    if when_prepared:
        when_prepared(model, optimizer)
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


def tokenizer_of(rows):
    """For texts of numbers, each of which is its own id."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(rows)}, "0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return words


def pairs_of(ids):
    texts = {"anchor": [f"{a} {b}" for a, b, _ in ids], "positive": [f"{c}" for *_, c in ids]}
    return datasets.Dataset.from_dict(texts)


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
