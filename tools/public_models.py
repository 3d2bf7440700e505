"""Public models with dynamic shapes, as ONNX files. Writing any but MiniLM needs torch and transformers."""

from pathlib import Path


def minilm(path: Path, file: str = "onnx/model.onnx") -> None:
    from huggingface_hub import hf_hub_download

    path.symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", file))


def minilm_quantized(path: Path) -> None:
    minilm(path, "onnx/model_quantized.onnx")


def distilbert(path: Path) -> None:
    from transformers import AutoModel

    _export_text(AutoModel.from_pretrained("distilbert/distilbert-base-uncased"), "last_hidden_state", path)


def distilgpt2_prompt(path: Path) -> None:
    """The logits of a whole prompt, with no cache."""
    from transformers import GPT2LMHeadModel

    _export_text(GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", use_cache=False), "logits", path)


def whisper_encoder(path: Path) -> None:
    import torch
    from transformers import WhisperModel

    model = WhisperModel.from_pretrained("openai/whisper-tiny").encoder
    _export(model, [torch.zeros(1, 80, 3000)], path, {"input_features": {}, "last_hidden_state": {}})


def resnet50(path: Path) -> None:
    import torch
    from transformers import ResNetForImageClassification

    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50", return_dict=False)
    axes = {"pixel_values": {0: "batch_size", 2: "height", 3: "width"}, "logits": {0: "batch_size"}}
    _export(model, [torch.zeros(2, 3, 224, 224)], path, axes)


def distilgpt2(path: Path) -> None:
    """With the names that Hugging Face's Optimum gives a decoder and its cache."""
    import torch
    from transformers import DynamicCache, GPT2LMHeadModel

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2", attn_implementation="eager")

        def forward(self, ids, mask, positions, *past):
            cache = DynamicCache()
            for layer in range(len(past) // 2):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            logits = self.model(
                ids, past_key_values=cache, attention_mask=mask, position_ids=positions
            ).logits
            return logits, *(each for layer in cache.layers for each in (layer.keys, layer.values))

    new, total = {1: "sequence_length"}, "past_sequence_length + sequence_length"
    parts = [f"{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
    axes = {"input_ids": new, "attention_mask": {1: total}, "position_ids": new}
    axes |= {f"past_key_values.{part}": {2: "past_sequence_length"} for part in parts}
    axes |= {"logits": new} | {f"present.{part}": {2: total} for part in parts}
    ids, past = torch.ones(1, 3, dtype=torch.int64), [torch.zeros(1, 12, 5, 64) for _ in parts]
    _export(WithCache(), [ids, torch.ones(1, 8, dtype=torch.int64), ids + 5, *past], path, axes)


def _export_text(model, output: str, path: Path) -> None:
    import torch

    class ByPosition(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, ids, mask):
            return self.model(input_ids=ids, attention_mask=mask)[output]

    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "attention_mask", output)}
    _export(ByPosition(), [torch.ones(2, 8, dtype=torch.int64) for _ in range(2)], path, axes)


def _export(model, examples: list, path: Path, axes: dict) -> None:
    import torch

    names = {"input_names": list(axes)[: len(examples)], "output_names": list(axes)[len(examples) :]}
    torch.onnx.export(model.eval(), tuple(examples), path, dynamic_axes=axes, dynamo=False, **names)
