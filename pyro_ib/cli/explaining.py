"""``pyro-ib explain``: a Hugging Face classifier's attributions, as a report and as files."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import transformers
from PIL import Image, ImageOps
from safetensors import SafetensorError
from torch import Tensor
from tqdm import tqdm

from pyro_ib.cli import folder, stock
from pyro_ib.cli.console import say
from pyro_ib.cli.explain import Request
from pyro_ib.cli.page import Picture, Section, plotted, render
from pyro_ib.methods.attribution import Attribution, AttributionIB
from pyro_ib.plots.attribution import plot_photo, plot_sentence, sentence_size
from pyro_ib.storage.saving import save
from pyro_ib.utils import checks
from pyro_ib.utils.files import write_atomically

MOST_REFERENCES = 128
MOST_PICTURES = 50
BATCH = 8
STOCK = "a stock sample"
MEANING = (
    "The bits are what had to pass one layer of the network for it to keep its answer, measured against "
    "that layer's statistics on the reference inputs. Another layer, reference or β gives other numbers. "
    "Bits have no sign, and a part that repeats what another says may get none."
)


@dataclass(frozen=True)
class Item:
    """A photo, as a file or as pixels, or a text."""

    name: str
    content: Path | np.ndarray | str


class Photos:
    """Prepares photos for an image classifier, and lays out what it used of them."""

    loader = transformers.AutoModelForImageClassification

    def __init__(self, model: str, config: transformers.PretrainedConfig) -> None:
        self.processor = transformers.AutoImageProcessor.from_pretrained(model, trust_remote_code=False)
        self.mode = "L" if getattr(config, "num_channels", 3) == 1 else "RGB"
        self.maps: list[np.ndarray] = []
        self.notices = [
            "Each photo is shown as the network saw it, after the model's own resizing and cropping."
        ]

    def encoded(self, items: Sequence[Item]) -> dict[str, Tensor]:
        pixels = [self.processor(self._opened(item), return_tensors="pt")["pixel_values"] for item in items]
        return {"pixel_values": torch.cat(pixels)}

    def add(self, number: int, item: Item, inputs: dict[str, Tensor], nats: Tensor) -> None:
        self.maps.append(nats.numpy() / math.log(2))

    def picture(self, item: Item, inputs: dict[str, Tensor], nats: Tensor) -> Picture:
        return plotted(partial(plot_photo, nats, inputs["pixel_values"]), size=(5, 4))

    def write(self, out: Path) -> None:
        np.save(file := io.BytesIO(), np.stack(self.maps))
        write_atomically(out / "bits.npy", file.getvalue())

    def _opened(self, item: Item) -> Image.Image:
        if isinstance(item.content, np.ndarray):
            return Image.fromarray(item.content).convert(self.mode)
        try:
            with Image.open(item.content) as image:
                return ImageOps.exif_transpose(image).convert(self.mode)
        except (OSError, Image.DecompressionBombError) as error:
            raise ValueError(f"{item.name} cannot be read as a photo: {error}") from error


class Texts:
    """Prepares texts for a text classifier, and lays out what it used of them."""

    loader = transformers.AutoModelForSequenceClassification

    def __init__(self, model: str, config: transformers.PretrainedConfig) -> None:
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        if self.tokenizer.pad_token is None:
            self.tokenizer.pad_token = self.tokenizer.eos_token
            config.pad_token_id = self.tokenizer.pad_token_id
        self.longest = min(self.tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512))
        self.tables: list[pd.DataFrame] = []
        self.notices: list[str] = []

    def encoded(self, items: Sequence[Item]) -> dict[str, Tensor]:
        texts = [item.content for item in items]
        options = {"padding": True, "truncation": True, "max_length": self.longest}
        return dict(self.tokenizer(texts, return_special_tokens_mask=True, return_tensors="pt", **options))

    def add(self, number: int, item: Item, inputs: dict[str, Tensor], nats: Tensor) -> None:
        tokens, nats = self._words(inputs, nats)
        self.tables.append(pd.DataFrame({"input": number, "token": tokens, "bits": nats / math.log(2)}))
        if inputs["attention_mask"].sum() == self.longest:
            self.notices.append(f"Of {item.name}, the model reads only the first {self.longest} tokens.")

    def picture(self, item: Item, inputs: dict[str, Tensor], nats: Tensor) -> Picture:
        tokens, nats = self._words(inputs, nats)
        return plotted(partial(plot_sentence, nats, tokens), str(item.content), sentence_size(tokens))

    def write(self, out: Path) -> None:
        folder.write_csv(out / "bits.csv", pd.concat(self.tables))

    def _words(self, inputs: dict[str, Tensor], nats: Tensor) -> tuple[list[str], Tensor]:
        """Leave out the padding and the special tokens."""
        ordinary = ~inputs["special_tokens_mask"].bool()
        return [
            self.tokenizer.decode([each]).strip() for each in inputs["input_ids"][ordinary].tolist()
        ], nats[ordinary]


def run(request: Request) -> None:
    """Explain every input, and write the report, the maps and the layer's statistics."""
    out = request.out
    if out.exists() and (not out.is_dir() or any(path.name != folder.LOCK for path in out.iterdir())):
        raise FileExistsError(f"{out} exists already; choose another --out")
    items = _items(request.inputs)
    references = _references(request, items)
    network, reader = _loaded(request, Texts if isinstance(items[0].content, str) else Photos)
    classes = network.config.id2label
    target = None if request.target is None else _class_number(request.target, classes)
    reference = reader.encoded(references)
    explainer = AttributionIB(network, request.layer, reference, beta=request.beta, seed=request.seed)

    rows: list[dict[str, Any]] = []
    sections = [Section("What the bits mean", MEANING)]
    with folder.claimed(out):
        explained = _explained(explainer, reader, items, target, classes)
        for number, (item, inputs, nats, figures) in enumerate(explained):
            rows.append({"input": number, "source": item.name, **figures})
            reader.add(number, item, inputs, nats)
            if number < MOST_PICTURES:
                picture = reader.picture(item, inputs, nats)
                sections.append(Section(item.name, _sentence(figures), pictures=[picture]))

        beta = explainer.beta["z"]
        summary = (
            f"{request.model}, at the layer {explainer.layer!r}, with β = {beta:.3g} "
            f"and a prior from {len(references)} inputs."
        )
        notices = [*reader.notices, *_notices(items, references)]
        page = render("What the network used", summary, notices, sections)
        settings = {"model": request.model, "layer": explainer.layer, "beta": beta}

        reader.write(out)
        folder.write_csv(out / "summary.csv", pd.DataFrame(rows))
        save(explainer, out)
        write_atomically(out / "report.html", page.encode())
        folder.write_json(out / folder.METRICS, settings | {"references": len(references)})
    say(summary, *_notices(items, references), f"The report is {out / 'report.html'}.")


def _notices(items: list[Item], references: list[Item]) -> Iterator[str]:
    if filled := sum(item.name == STOCK for item in references):
        yield f"{filled} of the prior's inputs are stock samples. Give your own with --reference."
    if len(items) > MOST_PICTURES:
        yield f"The page shows {MOST_PICTURES} of {len(items)} inputs. The files hold all."


def _items(paths: Sequence[Path]) -> list[Item]:
    """Read the inputs. A file is a photo if Pillow knows its suffix, and otherwise holds texts."""
    suffixes = Image.registered_extensions()
    items = []
    for path in paths:
        if path.is_dir():
            found = [
                Item(str(file), file) for file in sorted(path.iterdir()) if file.suffix.lower() in suffixes
            ]
        elif not path.exists():
            raise FileNotFoundError(f"{path} does not exist")
        elif path.suffix.lower() in suffixes:
            found = [Item(str(path), path)]
        else:
            found = _lines(path)
        if not found:
            raise ValueError(f"{path} holds no {'photo' if path.is_dir() else 'text'}")
        items += found
    return items


def _lines(path: Path) -> list[Item]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is neither a photo nor text in UTF-8") from None
    return [
        Item(f"{path}, line {number}", line.strip()) for number, line in enumerate(lines, 1) if line.strip()
    ]


def _references(request: Request, items: list[Item]) -> list[Item]:
    """Return those of ``--reference``, or else the inputs. If they are few, stock samples fill them up."""
    references = _items(request.reference) or items
    are_texts = {isinstance(item.content, str) for item in (*items, *references)}
    if len(are_texts) > 1:
        raise ValueError("the inputs and the reference must be all photos, or all texts")
    if len(references) < stock.COUNT:
        samples = stock.TEXTS if True in are_texts else stock.photos()
        return references + [Item(STOCK, sample) for sample in samples[len(references) :]]
    return references[:: math.ceil(len(references) / MOST_REFERENCES)]


def _loaded(
    request: Request, kind: type[Photos | Texts]
) -> tuple[transformers.PreTrainedModel, Photos | Texts]:
    """Load safetensors alone, into a class that ``transformers`` itself defines."""
    device = checks.device(request.device)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(request.model, trust_remote_code=False)
        reader = kind(request.model, config)
        network, report = kind.loader.from_pretrained(
            request.model,
            config=config,
            trust_remote_code=False,
            use_safetensors=True,
            output_loading_info=True,
        )
    except (OSError, ValueError, ImportError, SafetensorError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(
            f"cannot load {request.model} as a classifier of {kind.__name__.lower()}, from safetensors and "
            f"without code of its own: {reason}"
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ValueError(f"{request.model} is no trained classifier: it has no weights for {missing[0]}")
    return network.to(device), reader


def _class_number(target: str, classes: dict[int, str]) -> int:
    """Find a class by its name, by one of the synonyms between its commas, or by its number."""
    wanted = target.casefold()
    names = {number: name.casefold() for number, name in classes.items()}
    whole = [number for number, name in names.items() if name == wanted]
    found = whole or [number for number, name in names.items() if wanted in (*name.split(", "), str(number))]
    if len(found) != 1:
        examples = "; ".join(f"{number} ({classes[number]})" for number in (found or list(classes))[:5])
        raise ValueError(f"--target {target!r} names {len(found)} classes; give one such as {examples}")
    return found[0]


def _explained(
    explainer: AttributionIB,
    reader: Photos | Texts,
    items: list[Item],
    target: int | None,
    classes: dict[int, str],
) -> Iterator[tuple[Item, dict[str, Tensor], Tensor, dict[str, Any]]]:
    """Yield each item, its tensors, its map and its figures."""
    with tqdm(total=len(items), unit="input", disable=None, leave=False) as progress:
        for start in range(0, len(items), BATCH):
            some = items[start : start + BATCH]
            inputs = reader.encoded(some)
            found = explainer.explain(inputs, target)
            for row, item in enumerate(some):
                tensors = {name: part[row] for name, part in inputs.items()}
                yield item, tensors, found.nats[row].cpu(), _figures(found, row, classes)
            progress.update(len(some))


def _figures(found: Attribution, row: int, classes: dict[int, str]) -> dict[str, Any]:
    bits = {"bits": found.total[row].item() / math.log(2)}
    if found.probability is None or found.original_probability is None:
        return {"output": found.target[row].item(), **bits}
    return {
        "class": classes[int(found.target[row])],
        "probability": found.original_probability[row].item(),
        "probability_under_bottleneck": found.probability[row].item(),
        **bits,
    }


def _sentence(figures: dict[str, Any]) -> str:
    kept = f"a bottleneck that keeps {figures['bits']:,.1f} bits"
    if "class" not in figures:
        return f"The output is {figures['output']:.3g}, explained by {kept}."
    before, after = figures["probability"], figures["probability_under_bottleneck"]
    return f"{figures['class']}: probability {before:.2f}, and {after:.2f} under {kept}."
