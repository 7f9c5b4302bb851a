"""Saves the scripted and traced models that the bridge's tests compile, and one export."""

import sys
from pathlib import Path

import torch
import torchvision
from torch.jit._script import script
from torch.jit._trace import trace
from transformers import BertConfig, BertModel


class Tagger(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = torch.nn.LSTM(8, 16, num_layers=2, batch_first=True, bidirectional=True)
        self.head = torch.nn.Linear(32, 4)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        states, _ = self.lstm(x)
        scores: torch.Tensor = self.head(states.reshape(x.size(0) * x.size(1), -1))
        return scores


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 64}
        self.bert = BertModel(BertConfig.from_dict({"vocab_size": 100, **sizes}))

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        result = self.bert(ids, mask)
        return result.last_hidden_state, result.pooler_output


def with_statistics(model: torch.nn.Module, image: torch.Tensor) -> torch.nn.Module:
    """Without its inputs' statistics, an untrained network's result hardly depends on them."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(image)
    return model


def main(folder: Path, device: str = "cpu") -> None:
    # A trace records where its tensors are made, and whether its convolutions may use TF32.
    torch.backends.cudnn.allow_tf32 = False
    torch.set_default_device(device)
    folder.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    image, sequence = torch.randn(8, 3, 64, 64), torch.randn(2, 5, 8)
    models = {
        "resnet": (with_statistics(torchvision.models.resnet50(), image), image),
        "efficientnet": (with_statistics(torchvision.models.efficientnet_b0(), image), image),
        "lstm": (Tagger(), sequence),
    }
    for name, (model, example) in models.items():
        script(model.eval()).save(folder / f"{name}_scripted.pt")
        trace(model, example[:2], check_trace=False).save(folder / f"{name}_traced.pt")
    torch.backends.mha.set_fastpath_enabled(False)
    attention = torch.nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    trace(attention, sequence, check_trace=False).save(folder / "attention_traced.pt")
    ids, mask = torch.randint(100, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    trace(Encoder().eval(), (ids, mask), check_trace=False).save(folder / "bert_traced.pt")
    torch.set_default_device(None)
    torch.export.save(torch.export.export(models["lstm"][0].cpu(), (sequence.cpu(),)), folder / "lstm.pt2")


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]), *sys.argv[2:])
