"""Hugging Face's Trainer on a model of Qwen2.5-0.5B's shape: full fine-tuning, or LoRA through peft."""

import argparse
import tempfile

import torch
from transformers import AutoModelForCausalLM, Qwen2Config, Trainer, TrainingArguments

parser = argparse.ArgumentParser()
parser.add_argument("--seq", type=int, default=1024)
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--lora", type=int, default=0)
parser.add_argument("--checkpoint", action="store_true")
args = parser.parse_args()

config = Qwen2Config(
    vocab_size=151936,
    hidden_size=896,
    intermediate_size=4864,
    num_hidden_layers=24,
    num_attention_heads=14,
    num_key_value_heads=2,
    tie_word_embeddings=True,
    use_cache=False,
)
model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if args.lora else torch.float32)
if args.lora:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(model, LoraConfig(r=args.lora, target_modules="all-linear", task_type="CAUSAL_LM"))
data = [
    {"input_ids": row, "labels": row} for row in torch.randint(config.vocab_size, (16 * args.batch, args.seq))
]
with tempfile.TemporaryDirectory() as folder:
    arguments = TrainingArguments(
        folder,
        max_steps=3,
        per_device_train_batch_size=args.batch,
        gradient_accumulation_steps=2,
        bf16=True,
        gradient_checkpointing=args.checkpoint,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    Trainer(model, arguments, train_dataset=data).train()
