"""Attribution by a bottleneck, beside captum's methods and trivial maps. It needs `pip install captum`."""

import argparse
import copy
import json
import time
import zipfile
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from captum import attr
from PIL import Image
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.nn import functional as F

import pyro_ib as ib
from benchmarks.common import options, print_table, remembered

MODELS = {
    "resnet": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
}
SIDE, TILE = 224, 14
LARGEST_BOXES = 0.33
REMOVED_TILES = (1 / 6, 1 / 2, 5 / 6)
REMOVED_WORDS = 0.2
REFERENCES = 32
TUNING_PHOTOS = 32
BATCH = 8
Scores = dict[str, float | None]


class Benchmark:
    """A network, and the inputs that it is scored on. ``methods`` return a map for an input's number."""

    loader: Any
    methods: dict[str, Callable[[int], Tensor]]
    records: list[dict[str, Any]]
    reference: Any

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments = arguments
        self.name = MODELS[arguments.model]
        self.dtype = getattr(torch, arguments.dtype)
        network = self.loader.from_pretrained(self.name, attn_implementation="eager")
        self.network = network.to(arguments.device, self.dtype).eval().requires_grad_(False)
        self.maps: dict[tuple[nn.Module, float | None, int], Tensor] = {}

    @cached_property
    def explainer(self) -> ib.AttributionIB:
        return ib.AttributionIB(self.network, reference=self.reference, seed=self.arguments.seeds[0])

    def bottleneck(self, number: int, network: nn.Module | None = None, beta: float | None = None) -> Tensor:
        """Return an input's map, which is fitted along with those of its batch."""
        network, first = network or self.network, number - number % BATCH
        if (network, beta, first) not in self.maps:
            usual = self.explainer
            explainer = ib.AttributionIB(network, usual.layer, usual.prior, beta=beta, seed=usual.seed)
            self.maps[network, beta, first] = explainer.attribute(*self.cases(first, BATCH))
        return self.maps[network, beta, first][number - first]

    @cached_property
    def randomised(self) -> nn.Module:
        """The network with the weights of every layer above the bottleneck drawn afresh."""
        network = copy.deepcopy(self.network)
        names = [name for name, _ in network.named_modules()]
        last = max(
            place for place, name in enumerate(names) if f"{name}.".startswith(f"{self.explainer.layer}.")
        )
        torch.manual_seed(0)
        for module in list(network.modules())[last + 1 :]:
            if isinstance(module, nn.Linear | nn.Conv2d):
                module.reset_parameters()
        return network

    def measured(self, method: str, number: int) -> Scores:
        if method == "randomised":
            original, changed = (
                self.bottleneck(number, each).cpu() for each in (self.network, self.randomised)
            )
            explained = original > 0
            return {"rank correlation": spearmanr(original[explained], changed[explained]).statistic}
        return self.scores(number, self.methods[method](number).detach().float())

    def cases(self, first: int, count: int = 1) -> tuple[Any, list[int]]:
        """Return a batch of inputs, and the classes to explain."""
        raise NotImplementedError

    def scores(self, number: int, relevance: Tensor) -> Scores:
        raise NotImplementedError


class Photos(Benchmark):
    """The photos with small boxes are scored from the first on. The defaults were chosen on the last 32."""

    loader = transformers.AutoModelForImageClassification

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        self.network.to(memory_format=torch.channels_last)
        self.archive = zipfile.ZipFile(arguments.data / "photos/images.zip")
        self.processor = transformers.AutoImageProcessor.from_pretrained(self.name)
        records = json.loads((arguments.data / "photos/labels.json").read_text())
        self.records = [each for each in records if each["area"] <= LARGEST_BOXES][:-TUNING_PHOTOS]
        others = [each for each in records if each["area"] > LARGEST_BOXES]
        self.reference = torch.cat([self.pixels(each) for each in others[:REFERENCES]])
        self.methods = {
            "bottleneck": self.bottleneck,
            "beta-0": partial(self.bottleneck, beta=0.0),
            "grad-cam": self.grad_cam,
            "integrated-gradients": self.integrated_gradients,
            "occlusion": self.occlusion,
            "centre": self.centre,
        }

    def pixels(self, record: dict[str, Any]) -> Tensor:
        image = Image.open(self.archive.open(record["file"])).convert("RGB").resize((SIDE, SIDE))
        x = self.processor(image, do_resize=False, return_tensors="pt")["pixel_values"]
        return x.to(self.arguments.device, self.dtype, memory_format=torch.channels_last)

    def cases(self, first: int, count: int = 1) -> tuple[Tensor, list[int]]:
        records = self.records[first : first + count]
        return torch.cat([self.pixels(each) for each in records]), [each["label"] for each in records]

    def logits(self, x: Tensor) -> Tensor:
        return self.network(x.to(self.dtype, memory_format=torch.channels_last)).logits.float()

    def grad_cam(self, number: int) -> Tensor:
        x, (label,) = self.cases(number)
        x.requires_grad_()
        if self.arguments.model == "resnet":
            method = attr.LayerGradCam(self.logits, self.network.resnet.encoder.stages[-1])
            cells = method.attribute(x, label, relu_attributions=True)
        else:  # captum's takes no tokens, so this is its formula on the last block's normalised input.
            layer = [module for name, module in self.network.named_modules() if name.endswith("_before")][-1]
            features = attr.LayerActivation(self.logits, layer).attribute(x)[:, 1:].float()
            method = attr.LayerGradientXActivation(self.logits, layer, multiply_by_inputs=False)
            weights = method.attribute(x, label)[:, 1:].float().mean(1, keepdim=True)
            cells = (features * weights).sum(-1).relu().view(1, 1, 14, 14)
        return F.interpolate(cells.float(), (SIDE, SIDE), mode="bilinear")[0, 0]

    def integrated_gradients(self, number: int) -> Tensor:
        x, (label,) = self.cases(number)
        found = attr.IntegratedGradients(self.logits).attribute(
            x.float(), target=label, internal_batch_size=5
        )
        return found[0].abs().sum(0)

    def occlusion(self, number: int) -> Tensor:
        x, (label,) = self.cases(number)
        window = (3, 32, 32)
        return attr.Occlusion(self.logits).attribute(
            x.float(), window, window, target=label, perturbations_per_eval=7
        )[0, 0]

    def centre(self, number: int) -> Tensor:
        squares = torch.linspace(-1, 1, SIDE, device=self.arguments.device).square()
        return -(squares[:, None] + squares)

    def scores(self, number: int, relevance: Tensor) -> Scores:
        inside = torch.zeros(SIDE, SIDE, dtype=torch.bool)
        for box in self.records[number]["boxes"]:
            left, top, right, bottom = (round(SIDE * share) for share in box)
            inside[top:bottom, left:right] = True
        top_pixels = _ranks(relevance.cpu().flatten()) >= SIDE**2 - inside.sum()

        x, (label,) = self.cases(number)
        tiles = F.avg_pool2d(relevance[None], TILE)[0].cpu()
        ranks = (_ranks(tiles.flatten()) / tiles.numel()).view_as(tiles)
        ranks = ranks.repeat_interleave(TILE, 0).repeat_interleave(TILE, 1).to(x.device)
        removed = [ranks < share for share in REMOVED_TILES] + [ranks >= 1 - share for share in REMOVED_TILES]
        degraded = torch.cat([x.where(~each, x.mean((2, 3), keepdim=True)) for each in removed])
        least_first, most_first = self.logits(degraded).softmax(1)[:, label].chunk(2)
        return {
            "boxes": inside.flatten()[top_pixels].float().mean().item(),
            "degradation": (least_first - most_first).mean().item(),
        }


class Sentences(Benchmark):
    """The sentences that the network was not trained on are scored. The defaults were chosen on others."""

    loader = transformers.AutoModelForSequenceClassification

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__(arguments)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.name)
        lines = (arguments.data / "text/sst_rationales.jsonl").read_text().splitlines()
        self.records = [
            each for each in map(json.loads, lines) if each["sst2_split"] in ("validation", "test")
        ]
        lines = (arguments.data / "text/sst2_dev.txt").read_text().splitlines()
        self.reference = self.encoded([line.split()[1:] for line in lines[-2 * REFERENCES :]])
        self.methods = {
            "bottleneck": lambda number: self.by_word(number, self.bottleneck(number)),
            "beta-0": lambda number: self.by_word(number, self.bottleneck(number, beta=0.0)),
            "integrated-gradients": self.integrated_gradients,
            "occlusion": self.occlusion,
            "word-length": lambda number: torch.tensor([len(word) for word in self.records[number]["words"]]),
        }

    def encoded(self, sentences: list[list[str]]) -> transformers.BatchEncoding:
        encoded = self.tokenizer(sentences, is_split_into_words=True, padding=True, return_tensors="pt")
        return encoded.to(self.arguments.device)

    def probabilities(self, ids: Tensor) -> Tensor:
        return self.network(ids).logits.float().softmax(1)

    def cases(self, first: int, count: int = 1) -> tuple[transformers.BatchEncoding, list[int]]:
        inputs = self.encoded([each["words"] for each in self.records[first : first + count]])
        return inputs, self.network(**inputs).logits.argmax(1).tolist()

    def by_word(self, number: int, by_token: Tensor) -> Tensor:
        """Sum over the pieces of each word."""
        words = self.records[number]["words"]
        owners = torch.tensor(self.encoded([words]).word_ids()[1:-1])
        return torch.zeros(len(words)).index_add(0, owners, by_token[1 : 1 + len(owners)].float().cpu())

    def integrated_gradients(self, number: int) -> Tensor:
        inputs, (label,) = self.cases(number)
        blank = inputs["input_ids"].clone()
        blank[:, 1:-1] = self.tokenizer.pad_token_id
        embedded, baseline = (
            self.network.get_input_embeddings()(ids).float() for ids in (inputs["input_ids"], blank)
        )
        method = attr.IntegratedGradients(
            lambda x: self.network(inputs_embeds=x.to(self.dtype)).logits.float().softmax(1)
        )
        return self.by_word(number, method.attribute(embedded, baseline, label)[0].sum(-1))

    def occlusion(self, number: int) -> Tensor:
        inputs, (label,) = self.cases(number)
        method = attr.Occlusion(lambda ids: self.network(ids.long()).logits.float().log_softmax(1))
        found = method.attribute(
            inputs["input_ids"].float(),
            (1,),
            baselines=self.tokenizer.mask_token_id,
            target=label,
            perturbations_per_eval=16,
        )
        return self.by_word(number, found[0])

    def scores(self, number: int, relevance: Tensor) -> Scores:
        words, masks = self.records[number]["words"], self.records[number]["masks"]
        marked = np.mean(masks, 0) >= 0.5
        inputs, (label,) = self.cases(number)
        kept = _ranks(relevance) < len(words) - max(1, round(REMOVED_WORDS * len(words)))
        shortened = self.encoded([[word for word, stays in zip(words, kept, strict=True) if stays]])
        before, after = (self.probabilities(each["input_ids"])[0, label] for each in (inputs, shortened))
        return {
            "rationales": roc_auc_score(marked, relevance) if 0 < marked.sum() < len(words) else None,
            "fall": (before - after).item(),
        }


def _ranks(values: Tensor) -> Tensor:
    """Rank from the least, with ties in a random order."""
    shuffled = torch.randperm(len(values), generator=torch.Generator().manual_seed(0))
    return shuffled[values[shuffled].argsort(stable=True)].argsort()


def planted(seed: int) -> Scores:
    """Return the share of the bits on the columns, the pixels and the token that decide."""
    torch.manual_seed(seed)
    rows = torch.randn(1064, 20)
    perceptron = nn.Sequential(nn.Linear(20, 32), nn.ReLU(), nn.Linear(32, 2))
    _train(perceptron, rows[64:], (rows[64:, 3] + rows[64:, 11] > 0).long())

    images, classes = 0.3 * torch.randn(1064, 3, 24, 24), torch.randint(3, (1064,))
    patches = torch.zeros(1064, 24, 24, dtype=torch.bool)
    for patch, (top, left) in zip(patches, torch.randint(19, (1064, 2)), strict=True):
        patch[top : top + 6, left : left + 6] = True
    images[range(1064), classes] += 2 * patches
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.ReLU()
    convolutional = nn.Sequential(*layers, nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(8, 3))
    _train(convolutional, images[64:], classes[64:])

    tokens, moods = torch.randint(2, 30, (1064, 12)), torch.randint(2, (1064,))
    tokens[range(1064), torch.randint(12, (1064,))] = moods
    reader = nn.Sequential(nn.Embedding(30, 16), nn.Flatten(), nn.Linear(12 * 16, 2))
    _train(reader, tokens[64:], moods[64:])

    shares: Scores = {}
    for suffix, beta in (("", None), (", β = 0", 0.0)):
        nats = ib.AttributionIB(perceptron, None, rows[64:], beta=beta, batch_size=64).attribute(rows[:64])
        shares[f"columns{suffix}"] = (nats[:, [3, 11]].sum() / nats.sum()).item()
        nats = ib.AttributionIB(convolutional, "1", images[64:192], beta=beta, batch_size=64).attribute(
            images[:64]
        )
        shares[f"pixels{suffix}"] = (nats[patches[:64]].sum() / nats.sum()).item()
        nats = ib.AttributionIB(reader, "0", tokens[64:], beta=beta, batch_size=64).attribute(tokens[:64])
        shares[f"tokens{suffix}"] = (nats[tokens[:64] < 2].sum() / nats.sum()).item()
    return shares


def _train(network: nn.Module, x: Tensor, y: Tensor) -> None:
    optimiser = torch.optim.AdamW(network.parameters(), 0.01, weight_decay=0.1)
    for batch in torch.randint(len(x), (300, 32)):
        optimiser.zero_grad()
        F.cross_entropy(network(x[batch]), y[batch]).backward()
        optimiser.step()


def by_hand(photos: Photos, number: int) -> Tensor:
    """The same steps in plain torch, written for this ResNet, whose lower stages run once."""
    explainer, (x, (label,)) = photos.explainer, photos.cases(number)
    resnet = photos.network.resnet
    below = nn.Sequential(resnet.embedder, *resnet.encoder.stages[:-1])
    above = nn.Sequential(resnet.encoder.stages[-1], resnet.pooler, photos.network.classifier)
    mean, scale = (each[0, :, None, None] for each in (explainer.prior.loc, explainer.prior.scale))
    standard = (below(x) - mean) / scale
    logits = torch.full_like(standard, 3.0, requires_grad=True)
    bell = (-torch.arange(-2.0, 3.0, device=x.device).square() / (2 * explainer.guide.blur**2)).softmax(0)
    kernel = (bell[:, None] * bell).expand(len(mean), 1, 5, 5)
    optimiser = torch.optim.Adam([logits], 1.0)
    for _ in range(explainer.steps):
        padded = F.pad(logits.sigmoid(), [2] * 4, "replicate")
        mask = F.conv2d(padded, kernel, groups=len(mean)).clamp(max=1 - 1e-6)
        divergence = 0.5 * ((mask * standard).square() + (1 - mask).square() - 1) - (1 - mask).log()
        z = mean + scale * (mask * standard + (1 - mask) * torch.randn_like(mask))
        loss = -above(z.to(x.dtype)).float().log_softmax(1)[0, label] + np.log(1000) * divergence.mean()
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    return divergence.detach().sum(1)


def seconds(photos: Photos, count: int) -> pd.DataFrame:
    """Time each method on ``count`` photos, after one that warms it up."""
    methods = {
        "bottleneck": lambda number: photos.explainer.attribute(*photos.cases(number)),
        "the same loop by hand": partial(by_hand, photos),
        "integrated gradients, 50 steps": photos.integrated_gradients,
    }
    times: dict[str, list[float]] = {name: [] for name in methods}
    for number in range(count + 1):
        for name, method in methods.items():
            start = time.perf_counter()
            method(number).cpu()
            times[name].append(time.perf_counter() - start)
    table = pd.DataFrame(times)[1:]
    ratios = table.div(table["bottleneck"], axis=0)
    return pd.DataFrame({"seconds a photo": table.agg(_mean), "over the bottleneck's": ratios.agg(_mean)})


def _mean(values: pd.Series) -> str:
    values = values.dropna()
    return f"{values.mean():.3f} ± {values.sem():.3f}" if len(values) else ""


def table(runs: pd.DataFrame) -> pd.DataFrame:
    """Return each method's scores, and the bottleneck's lead over it on the same inputs."""
    scores = runs.set_index(["method", "input"]).astype(float)
    rows = {}
    for method in runs["method"].unique():
        own = scores.loc[method].dropna(axis=1, how="all")
        rows[method] = {"inputs": len(own)} | {name: _mean(own[name]) for name in own}
        if method not in ("bottleneck", "randomised") and "bottleneck" in scores.index:
            rows[method] |= {
                f"lead in {name}": _mean(scores.loc["bottleneck"][name] - own[name]) for name in own
            }
    return pd.DataFrame(rows).T


def main() -> None:
    parser = options(__doc__, seeds=5, data=False)
    parser.add_argument("model", choices=[*MODELS, "planted", "time"])
    parser.add_argument("--count", type=int, default=100, help="how many inputs to score")
    parser.add_argument("--fewer", type=int, default=100, help="how many of them the slow methods get")
    parser.add_argument(
        "--slow", nargs="*", default=["beta-0", "integrated-gradients", "occlusion", "randomised"]
    )
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    if arguments.model == "planted":
        shares = pd.DataFrame(map(planted, arguments.seeds))
        print_table(
            f"Planted inputs, seeds {arguments.seeds}", shares.agg(_mean).to_frame("share of the bits")
        )
        return
    if arguments.data is None:
        parser.error("give --data")
    if arguments.model == "time":
        arguments.model = "resnet"
        print_table(MODELS["resnet"], seconds(Photos(arguments), arguments.count))
        return

    benchmark = (Sentences if arguments.model == "distilbert" else Photos)(arguments)
    folder = arguments.results / "attribution" / f"{arguments.model}-{arguments.dtype}-{arguments.seeds[0]}"
    runs = [
        remembered(folder, {"method": method, "input": number}, partial(benchmark.measured, method, number))
        for number in range(min(arguments.count, len(benchmark.records)))
        for method in [*benchmark.methods, "randomised"]
        if method not in arguments.slow or number < arguments.fewer
    ]
    print_table(f"{benchmark.name}, mean ± standard error", table(pd.DataFrame(runs)))


if __name__ == "__main__":
    main()
