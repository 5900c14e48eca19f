"""DistilBERT with LoRA, against a plain PyTorch loop. It downloads the model. Usage: lora.py [ROUNDS]

Each side runs in a process of its own, with 8 clients and 2 devices or threads. Dropout is off, so that
`moved`, the norm of the change in the weights, shows that both did the same work.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

MODEL, CLIENTS, DEVICES = "distilbert/distilbert-base-uncased", 8, 2
BATCHES, BATCH_SIZE, LENGTH, LEARNING_RATE = 2, 8, 64, 0.01


def load():
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    torch.set_num_threads(DEVICES)
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    pretrained = transformers.AutoModelForSequenceClassification.from_pretrained(MODEL, **rates)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=8, target_modules=["q_lin", "v_lin"])
    return peft.get_peft_model(pretrained, config).train()


def client_batches():
    rng = np.random.default_rng(0)

    def batch():
        mask = (np.arange(LENGTH) < rng.integers(LENGTH // 2, LENGTH + 1, (BATCH_SIZE, 1))).astype(np.int64)
        x = {"input_ids": rng.integers(1000, 30000, mask.shape) * mask, "attention_mask": mask}
        return {"x": x, "y": rng.integers(2, size=BATCH_SIZE)}

    return [[batch() for _ in range(BATCHES)] for _ in range(CLIENTS)]


def fedtypes_rounds(module, clients):
    """Gives the trainable weights after each round."""
    import torch

    import fedtypes as ft

    model = ft.learning.from_torch_module(
        module, ft.type_from_tensors(clients[0][0]), torch.nn.CrossEntropyLoss()
    )
    if not model.converted:
        sys.exit(model.description)
    process = ft.algorithms.build_weighted_fed_avg(model, ft.learning.optimizers.build_sgdm(LEARNING_RATE))
    state = process.initialize()
    with ft.LocalExecutor(devices=DEVICES):
        while True:
            state = process.next(state, clients).state
            yield process.get_model_weights(state).trainable


def torch_rounds(module, clients):
    """One module serves all clients in turn, and only its trainable weights are reset and averaged."""
    import torch

    parameters = [p for p in module.parameters() if p.requires_grad]
    server, sgd = [p.detach().clone() for p in parameters], torch.optim.SGD(parameters, LEARNING_RATE)
    while True:
        total = [torch.zeros_like(weight) for weight in server]
        for batches in clients:
            for parameter, weight in zip(parameters, server):
                parameter.data.copy_(weight)
            for batch in batches:
                sgd.zero_grad()
                logits = module(**{name: torch.from_numpy(x) for name, x in batch["x"].items()}).logits
                torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch["y"])).backward()
                sgd.step()
            for part, parameter in zip(total, parameters):
                part += parameter.detach()
        server = [part / len(clients) for part in total]
        yield [weight.numpy() for weight in server]


def measure(side, count):
    module = load()
    initial = [p.detach().clone().numpy() for p in module.parameters() if p.requires_grad]
    rounds, seconds = SIDES[side](module, client_batches()), []
    for _ in range(1 + count):
        start = time.perf_counter()
        weights = next(rounds)
        seconds.append(time.perf_counter() - start)
    rounds.close()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    moved = sum(float(np.sum(np.square(a - b, dtype=np.float64))) for a, b in zip(weights, initial)) ** 0.5
    return {
        "setup_and_first_round_s": seconds[0],
        "round_s": statistics.median(seconds[1:]),
        "peak_mb": peak,
        "moved": moved,
    }


def compare(count):
    results = {}
    for side in SIDES:
        environment = {**os.environ, "OMP_NUM_THREADS": str(DEVICES)}
        output = subprocess.check_output([sys.executable, __file__, count, side], env=environment, text=True)
        results[side] = json.loads(output.splitlines()[-1])
    print(f"{'':24}{'fedtypes':>10}{'PyTorch':>10}{'ratio':>8}")
    for name, theirs in results["torch"].items():
        ours = results["fedtypes"][name]
        print(f"{name:24}{ours:10.4g}{theirs:10.4g}{ours / theirs:8.2f}")


SIDES = {"fedtypes": fedtypes_rounds, "torch": torch_rounds}

if __name__ == "__main__":
    if len(sys.argv) == 3:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[1]))))
    else:
        compare(sys.argv[1] if len(sys.argv) == 2 else "3")
