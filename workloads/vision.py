"""Image classifiers made from torchvision's models."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor, nn
from torchvision import models

from orchestrator.errors import InputError, suggest
from orchestrator.workloads.base import ImageClassifier, shapes_only
from orchestrator.workloads.settings import VIT_SIZES, AlgoPerfSettings, TorchvisionSettings, VitSettings

_AUXILIARY_WEIGHT = 0.3
# The deviation of a standard normal that is cut at two deviations.
_TRUNCATED_STD = 0.87962566103423978


class TorchvisionClassifier(ImageClassifier):
    """Any of torchvision's classifiers, by name."""

    settings_type = TorchvisionSettings

    def network(self) -> nn.Module:
        if self.name not in (known := models.list_models(models)):
            raise InputError(f"torchvision has no classifier {self.name}; {suggest(self.name, known)}")
        try:
            network = models.get_model(self.name, **self._arguments())
        except TypeError as error:
            raise InputError(
                f"{self.name} does not take workload.args={self.settings.args}: {error}"
            ) from None
        if self.settings.pretrained and not shapes_only():
            self._load_weights(network)
        return network

    def loss(self, outputs: Any, targets: Tensor, **options: Any) -> Tensor:
        if isinstance(outputs, Tensor):
            return super().loss(outputs, targets, **options)
        # GoogLeNet and Inception also return auxiliary heads, whose parameters need gradients too.
        main, *auxiliary = (self.loss(head, targets, **options) for head in outputs if head is not None)
        return main + _AUXILIARY_WEIGHT * sum(auxiliary)

    def _arguments(self) -> dict[str, Any]:
        arguments: dict[str, Any] = {"num_classes": self.num_classes}
        if self.name.startswith("vit_"):
            arguments["image_size"] = self.image_size
        elif self.name.startswith("maxvit_"):
            arguments["input_size"] = (self.image_size, self.image_size)
        elif self.name in ("googlenet", "inception_v3"):
            arguments |= {"init_weights": True, "transform_input": self.settings.pretrained}
        return arguments | self.settings.args

    def _load_weights(self, network: nn.Module) -> None:
        """Tensors of another shape, such as the head for another number of classes, stay random."""
        try:
            trained = models.get_model(self.name, weights="DEFAULT", progress=False).state_dict()
        except OSError as error:
            url = models.get_model_weights(self.name)["DEFAULT"].url
            raise InputError(
                f"cannot download {url} ({error}); put it in $TORCH_HOME/hub/checkpoints, "
                "or set workload.pretrained=false"
            ) from None
        shapes = {key: tensor.shape for key, tensor in network.state_dict().items()}
        network.load_state_dict({k: v for k, v in trained.items() if shapes.get(k) == v.shape}, strict=False)


class VisionTransformer(ImageClassifier):
    settings_type = VitSettings

    def network(self) -> nn.Module:
        layers, width, heads = VIT_SIZES[self.settings.size]
        return models.VisionTransformer(
            image_size=self.image_size,
            patch_size=self.settings.patch_size,
            num_layers=layers,
            num_heads=heads,
            hidden_dim=width,
            mlp_dim=4 * width,
            dropout=self.settings.dropout,
            num_classes=self.num_classes,
        )

    def tensor_plan(self, model: nn.Module) -> dict[str, str]:
        layers = {"": "sequence", ".self_attention": "attention", ".mlp.0": "colwise", ".mlp.3": "rowwise"}
        return {f"encoder.layers.*{name}": style for name, style in layers.items()}

    def pipeline_plan(self, model: nn.Module) -> dict[str, str]:
        return {"encoder.layers.*": "block"}


class AlgoPerfResNet(ImageClassifier):
    """ResNet-50 v1.5 with the activations and initial weights of AlgoPerf's `imagenet_resnet` workloads."""

    settings_type = AlgoPerfSettings

    def network(self) -> nn.Module:
        network = models.resnet50(num_classes=self.num_classes)
        network.relu = self._activation()
        for layer in list(network.modules()):
            if isinstance(layer, models.resnet.Bottleneck):
                layer.relu = self._activation()
                nn.init.constant_(layer.bn3.weight, self.settings.last_bn_scale)
            elif isinstance(layer, nn.Conv2d) and not shapes_only():
                std = 1 / math.sqrt(math.prod(layer.weight.shape[1:])) / _TRUNCATED_STD
                nn.init.trunc_normal_(layer.weight, std=std, a=-2 * std, b=2 * std)
        nn.init.normal_(network.fc.weight, std=0.01)
        nn.init.zeros_(network.fc.bias)
        return network

    def _activation(self) -> nn.Module:
        if self.settings.activation == "gelu":
            return nn.GELU(approximate="tanh")
        return nn.SiLU(inplace=True) if self.settings.activation == "silu" else nn.ReLU(inplace=True)
