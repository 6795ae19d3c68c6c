"""ResNet-18 with timm's ImageNet weights, which it downloads, and photographs as it takes them."""

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor, nn

from arm.testing.real_data import photographs


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        step = outputs // inputs
        self.conv1, self.conv2 = (
            nn.Conv2d(inputs, outputs, 3, step, 1, bias=False),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
        )
        self.bn1, self.bn2, self.downsample = nn.BatchNorm2d(outputs), nn.BatchNorm2d(outputs), nn.Sequential()
        if step > 1:
            self.downsample.extend([nn.Conv2d(inputs, outputs, 1, step, bias=False), nn.BatchNorm2d(outputs)])

    def forward(self, x: Tensor) -> Tensor:
        return (self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + self.downsample(x)).relu()


def resnet18() -> nn.Module:
    layers = {"conv1": nn.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": nn.BatchNorm2d(64), "relu": nn.ReLU()}
    layers["maxpool"] = nn.MaxPool2d(3, 2, 1)
    for at, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{at}"] = nn.Sequential(_Block(max(64, width // 2), width), _Block(width, width))
    layers |= {"pool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten(), "fc": nn.Linear(512, 1000)}
    model = nn.Sequential()
    for name, layer in layers.items():
        model.add_module(name, layer)
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def images(count: int, side: int = 224) -> Tensor:
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return (photographs(count, side) - mean) / deviation
