"""Llama from transformers under FSDP2 with bf16 compute, built on the meta device; tensor parallel on request."""

import argparse
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import LlamaConfig, LlamaForCausalLM

SIZES = {"1b": (16, 2048, 8192, 32), "8b": (32, 4096, 14336, 32), "70b": (80, 8192, 28672, 64)}
parser = argparse.ArgumentParser()
parser.add_argument("--size", choices=SIZES, default="1b")
parser.add_argument("--seq", type=int, default=2048)
parser.add_argument("--batch", type=int, default=1)
parser.add_argument("--steps", type=int, default=3)
parser.add_argument("--tp", type=int, default=1)
parser.add_argument("--checkpoint", action="store_true")
args = parser.parse_args()

dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
mesh = init_device_mesh("cuda", (dist.get_world_size() // args.tp, args.tp), mesh_dim_names=("dp", "tp"))
layers, width, inner, heads = SIZES[args.size]
config = LlamaConfig(
    vocab_size=128256,
    hidden_size=width,
    intermediate_size=inner,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=8,
    max_position_embeddings=8192,
    use_cache=False,
)
with torch.device("meta"):
    model = LlamaForCausalLM(config)
if args.checkpoint:
    model.gradient_checkpointing_enable({"use_reentrant": False})
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
for layer in model.model.layers:
    if args.tp > 1:
        columns = ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj", "mlp.gate_proj", "mlp.up_proj"]
        rows = ["self_attn.o_proj", "mlp.down_proj"]
        parallelize_module(
            layer,
            mesh["tp"],
            {name: ColwiseParallel() for name in columns} | {name: RowwiseParallel() for name in rows},
        )
    fully_shard(layer, mesh=mesh["dp"], mp_policy=policy)
fully_shard(model, mesh=mesh["dp"], mp_policy=policy)
model.to_empty(device="cuda")
with torch.no_grad():
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.fill_(0.01)

# The fused kernel takes tensors of one mesh at a time.
groups = {}
for parameter in model.parameters():
    groups.setdefault(parameter.device_mesh, []).append(parameter)
optimizer = torch.optim.AdamW([{"params": group} for group in groups.values()], lr=1e-5, fused=True)
model.train()
for step in range(args.steps):
    tokens = torch.randint(config.vocab_size, (args.batch, args.seq), device="cuda")
    loss = model(input_ids=tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {step}: loss {loss.item():.3f}")
dist.destroy_process_group()
