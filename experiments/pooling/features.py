"""Features from pretrained models, which are downloaded on first use."""

from pathlib import Path

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

FORTUNES = Path("/usr/share/games/fortunes")  # where Debian's package `fortunes` puts them
TOPICS = (
    "art computers definitions law linux men-women perl politics science songs-poems startrek work"
)


def fortunes(folder: Path) -> tuple[list[str], Tensor]:
    """The distinct texts of twelve topics, and their labels."""
    found: dict[str, int] = {}
    for label, topic in enumerate(TOPICS.split()):
        for text in (folder / topic).read_text(errors="replace").split("\n%\n"):
            if words := text.split():
                found.setdefault(" ".join(words), label)
    return list(found), torch.tensor(list(found.values()))


@torch.no_grad()
def minilm_tokens(texts: list[str]) -> list[Tensor]:
    """Each text's first 64 tokens ``(n, 384)``, from all-MiniLM-L6-v2."""
    from transformers import AutoModel, AutoTokenizer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()
    words = [torch.tensor(x) for x in tokenizer(texts, truncation=True, max_length=64).input_ids]
    tokens = {}
    for rows in torch.tensor([len(each) for each in words]).argsort().split(64):
        batch = pad_sequence([words[row] for row in rows], batch_first=True)
        states = model(batch, attention_mask=batch != 0).last_hidden_state
        tokens |= {int(row): x[: len(words[row])] for row, x in zip(rows, states, strict=True)}
    return [tokens[row] for row in range(len(texts))]


@torch.no_grad()
def resnet_maps(count: int) -> Tensor:
    """ResNet-18's last maps ``(count, 512, 7, 7)`` of crops of scikit-learn's two photographs."""
    import timm
    from sklearn.datasets import load_sample_images
    from torchvision.transforms import v2

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    normalise = v2.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    photographs = [torch.tensor(x).permute(2, 0, 1) / 255 for x in load_sample_images().images]
    crops = [v2.RandomResizedCrop(224)(photographs[k % 2]) for k in range(count)]
    return model.forward_features(normalise(torch.stack(crops)))
