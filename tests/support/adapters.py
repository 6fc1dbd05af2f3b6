"""Random LoRA adapters, written by peft."""

import peft
import torch
import transformers as hf

from shardline.models.adapters.files import read_files
from shardline.models.contract.prompt import Adapter

DECODER = r"(?!.*(vision|visual|audio)).*layers\.\d+\."
PROJECTIONS = DECODER + r".*(_proj|query_key_value|dense\w*)"


def adapt(model, folder, seed=0, size=0.05, **options):
    """Wraps `model`, changing it, and saves the adapter."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "target_modules": PROJECTIONS} | options)
    if not isinstance(model, hf.PreTrainedModel):
        model.config, model.base_model_prefix = hf.PreTrainedConfig(**vars(model.config)), ""
    wrapped = peft.get_peft_model(model, config)
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in wrapped.named_parameters():
        if ".lora_" in name:
            tensor.data.normal_(0, size, generator=generator)
    wrapped.save_pretrained(folder, save_embedding_layers=False)
    return wrapped


def declared(folder):
    return Adapter(str(folder), read_files(folder)[2])


def merged_reference(subject, base, folder, **options):
    """Writes an adapter, and returns the reference that has it merged in."""
    reference = subject.reference(base)
    adapt(reference.model, folder, **options).merge_and_unload()
    return reference
