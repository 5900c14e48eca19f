"""Federated LoRA: a pretrained language model learns a play, with a client for each speaker.

Usage: lora.py PLAY [MODEL], where PLAY is text whose speeches are headed `NAME:`, and MODEL is the name or
folder of a causal language model from Hugging Face. The last tenth of each speaker's examples is held out.
The adapters are saved in the folder `adapters`, where `peft` can load them.
"""

import collections
import re
import sys
from pathlib import Path

import numpy as np
import peft
import torch
import transformers

import fedtypes as ft
from fedtypes import simulation
from fedtypes.learning import losses, metrics, optimizers

LENGTH, MOST_EXAMPLES, BATCH_SIZE = 32, 20, 4  # An example has `LENGTH` tokens.
ROUNDS, CLIENTS_PER_ROUND, TEST_BATCHES = 10, 4, 32


def read_speakers(play, tokenizer):
    """The start of each speaker's text in pieces, with the next token as each token's label."""
    texts = collections.defaultdict(str)
    for speaker, speech in re.findall(r"^(.+):\n((?:.+\n?)+)", Path(play).read_text("utf-8-sig"), re.M):
        texts[speaker] += speech
    pieces, speakers = [], []
    for speaker, text in texts.items():
        tokens = tokenizer(text, verbose=False)["input_ids"]
        for start in range(0, len(tokens) - LENGTH, LENGTH)[:MOST_EXAMPLES]:
            pieces.append(tokens[start : start + LENGTH + 1])
            speakers.append(speaker)
    if not pieces:
        sys.exit(f"{play} has no speaker with more than {LENGTH} tokens under a line such as `ROMEO:`")
    pieces = np.array(pieces)
    return simulation.ClientData.from_arrays({"x": pieces[:, :-1], "y": pieces[:, 1:]}, speakers)


def main(play, name="distilbert/distilgpt2"):
    torch.manual_seed(0)
    data = read_speakers(play, transformers.AutoTokenizer.from_pretrained(name))
    train, test = data.train_test_split(0.1, shuffle=False)
    speakers = len(train.client_ids)
    sampler = simulation.UniformSampler(speakers, min(CLIENTS_PER_ROUND, speakers))
    selection = simulation.ClientSelection(train, sampler, batch_size=BATCH_SIZE, shuffle=True)

    # peft freezes the pretrained weights, and adds trainable adapters to the attention layers.
    pretrained = transformers.AutoModelForCausalLM.from_pretrained(name)
    module = peft.get_peft_model(pretrained, peft.LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=32))
    model = ft.learning.from_torch_module(
        module,
        selection.element_type,
        losses.SparseCategoricalCrossentropy(from_logits=True),
        [metrics.SparseCategoricalAccuracy()],
    )
    process = ft.algorithms.build_weighted_fed_avg(model, optimizers.build_adam(0.002))
    print(model.description)
    print(ft.analyze_traffic(process.next))

    evaluate = ft.algorithms.build_centralized_evaluation(model)
    held_out = test.create_dataset_from_all_clients().shuffle(seed=0).batch(BATCH_SIZE).take(TEST_BATCHES)
    state = simulation.run_training_process(process, selection, total_rounds=ROUNDS, progress=True)
    weights = process.get_model_weights(state)
    scores = {
        "Pretrained": evaluate(model.initial_weights, held_out),
        "With LoRA": evaluate(weights, held_out),
    }
    for title, score in scores.items():
        print(f"{title}: perplexity {np.exp(score['loss']):.1f}, accuracy {score['accuracy']:.1%}")

    model.write_weights(weights)
    module.save_pretrained("adapters")
    return scores


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    main(*sys.argv[1:])
