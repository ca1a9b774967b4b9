"""Scripts to audit that use what real stacks do: a compiler, custom ops, ranks and workers.

conformance audit --device=npu examples/models/stacks.py smollm2 npu
"""

import multiprocessing
import sys
import tempfile

import torch
import torch.distributed as dist
from torch import nn

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def decoder(device, tokens, backend=None):
    """Gives a function that generates so many tokens with a static cache."""
    import transformers as hf

    prompt = hf.AutoTokenizer.from_pretrained(SMOLLM2)("The cat sat on the", return_tensors="pt")
    model = hf.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).to(device)
    forward = torch.compile(model.forward, backend=backend, fullgraph=True) if backend else model

    @torch.no_grad()
    def generate():
        given = prompt.input_ids.to(device)
        cache = hf.StaticCache(model.config, max_cache_len=given.shape[1] + tokens)
        made = [model(given, cache=cache).logits[:, -1:].argmax(-1)]
        while len(made) < tokens:
            made.append(forward(made[-1], cache=cache).logits.argmax(-1))
        return torch.cat(made, 1).tolist()

    return generate


def smollm2(device):
    return decoder(device, tokens=6)()


def smollm2_compiled(device, backend="inductor"):
    return decoder(device, tokens=4, backend=backend)()


def qwen3_moe(device):
    """Trains a small mixture of experts for two steps, and generates with it."""
    import transformers as hf

    sizes = {"hidden_size": 64, "moe_intermediate_size": 32, "head_dim": 16, "vocab_size": 256}
    counts = {"num_hidden_layers": 3, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = hf.Qwen3MoeConfig(**sizes, **counts, num_experts=8, num_experts_per_tok=2)
    model = hf.Qwen3MoeForCausalLM(config).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(256, (2, 12)).to(device)
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.eval().generate(tokens[:1], max_new_tokens=4).tolist()


def fsdp2(device):
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(train_a_shard, (device, f"file://{folder}/store"), nprocs=2)
    return "trained"


def train_a_shard(rank, device, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(32, 4, 64, 0, batch_first=True) for _ in range(3)]
    model, mesh = nn.Sequential(*layers).to(device), init_device_mesh(device, (2,))
    for each in (*layers, model):
        fully_shard(each, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.manual_seed(rank)
    for _ in range(3):
        loss = model(torch.randn(4, 8, 32).to(device)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(loss.detach())
    dist.destroy_process_group()


@torch.library.custom_op("serving::gated", mutates_args=())
def gated(input: torch.Tensor) -> torch.Tensor:
    gate, value = input.chunk(2, -1)
    return nn.functional.silu(gate) * value


def server(device):
    """Hands requests to two spawned workers, and terminates them when it is done."""
    with multiprocessing.get_context("spawn").Pool(2, load_the_model, (device,)) as workers:
        return workers.map(answer, range(8), chunksize=1)


def load_the_model(device):
    global up, down
    torch.manual_seed(0)
    up, down = nn.Linear(32, 128).to(device), nn.Linear(64, 10).to(device)


@torch.inference_mode()
def answer(request):
    torch.manual_seed(request)
    return down(gated(up(torch.randn(3, 32).to(up.weight.device)))).softmax(-1).argmax().item()


if __name__ == "__main__":
    name, *arguments = sys.argv[1:]
    torch.manual_seed(0)
    print(globals()[name](*arguments))
