"""A VIB fine-tuned on MiniLM, beside a hand-written loop, on Facebook pages' names. Needs transformers."""

from argparse import Namespace
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoTokenizer

import pyro_ib as ib
from benchmarks.common import by_case, options

NAME, WIDTH = "sentence-transformers/all-MiniLM-L6-v2", 384
TRAIN, TEST, EPOCHS, BATCH = 1500, 2000, 2, 32
ENCODER_RATE, HEAD_RATE = 5e-5, 2e-3


class Sentences(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.transformer = AutoModel.from_pretrained(NAME)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states, mask = (
            self.transformer(input_ids, attention_mask).last_hidden_state,
            attention_mask[..., None],
        )
        return (states * mask).sum(1) / mask.sum(1)


def by_hand(x: dict[str, Tensor], y: Tensor, new: dict[str, Tensor]) -> Tensor:
    encoder, head = Sentences().train(), nn.Linear(WIDTH, 4)
    groups = [{"params": encoder.parameters(), "lr": ENCODER_RATE}, {"params": head.parameters()}]
    optimizer = torch.optim.Adam(groups, HEAD_RATE, fused=True)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(y)).split(BATCH):
            optimizer.zero_grad()
            logits = head(encoder(**{name: part[rows] for name, part in x.items()}))
            nn.functional.cross_entropy(logits, y[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        return head(encoder.eval()(**new))


def measure(arguments: Namespace, settings: dict[str, Any] | None, seed: int) -> dict[str, float]:
    pages = pd.read_csv(arguments.data / "plain_graphs" / "facebook" / "facebook_target.csv")
    pages = pages.sample(TRAIN + TEST, random_state=seed)
    y = torch.tensor(pages["page_type"].factorize(sort=True)[0])
    tokens = AutoTokenizer.from_pretrained(NAME)(
        list(pages["page_name"]), padding=True, truncation=True, max_length=12, return_tensors="pt"
    )
    x, new = (
        {name: tokens[name][rows] for name in ("input_ids", "attention_mask")}
        for rows in (slice(TRAIN), slice(TRAIN, None))
    )
    torch.manual_seed(seed)
    if settings is None:
        scores = by_hand(x, y[:TRAIN], new)
    else:
        pair = ib.VIB(WIDTH, 4, encoder=Sentences())
        ib.fit(pair, (x, y[:TRAIN]), epochs=EPOCHS, batch_size=BATCH, seed=seed, progress=False, **settings)
        scores = pair.predict(new)
    return {"accuracy": (scores.argmax(1) == y[TRAIN:]).float().mean().item()}


def main() -> None:
    arguments = options(__doc__, seeds=3).parse_args()
    torch.set_num_threads(arguments.threads)
    cases = {
        "by hand": None,
        "VIB": {},
        "VIB, one learning rate": {"learning_rate": HEAD_RATE},
    }
    by_case(arguments, "pretrained", "Test accuracy", measure, cases)


if __name__ == "__main__":
    main()
