"""A character LSTM trained by FedAvg on a play, with a client for each speaker, against a bigram model.

Usage: shakespeare_lstm.py PLAY, where PLAY is ASCII text whose speeches are headed `NAME:`. The last tenth of
each speaker's lines is held out.
"""

import sys

import numpy as np

import fedtypes as ft
from fedtypes import simulation
from fedtypes.learning import layers, losses, metrics, optimizers

TOKENS, SEQUENCE_LENGTH = 128, 80  # A token is an ASCII code, and 0 is padding.
ROUNDS, CLIENTS_PER_ROUND, BATCH_SIZE = 100, 10, 4

model = ft.learning.from_layers(
    [
        layers.Embedding(TOKENS, 16, mask_zero=True),
        layers.LSTM(128, return_sequences=True),
        layers.Dense(TOKENS),
    ],
    dict.fromkeys("xy", ft.TensorType(np.int32, [None, SEQUENCE_LENGTH])),
    loss=losses.SparseCategoricalCrossentropy(from_logits=True),
    metrics=[metrics.SparseCategoricalAccuracy()],
)
process = ft.algorithms.build_weighted_fed_avg(
    model, optimizers.build_sgdm(2.0), optimizers.build_sgdm(1.0, momentum=0.9)
)
evaluation = ft.algorithms.build_centralized_evaluation(model)


def train_lstm(train, test):
    speakers = len(train.client_ids)
    sampler = simulation.UniformSampler(speakers, min(CLIENTS_PER_ROUND, speakers))
    selection = simulation.ClientSelection(train, sampler, batch_size=BATCH_SIZE, shuffle=True)
    state = simulation.run_training_process(process, selection, total_rounds=ROUNDS, progress=True)
    return evaluation(process.get_model_weights(state), test.create_dataset_from_all_clients().batch(64))


def count_pairs(data):
    """How often each character follows each other one."""
    arrays, counts = data.to_arrays(), np.zeros((TOKENS, TOKENS))
    spoken = arrays["y"] != 0
    np.add.at(counts, (arrays["x"][spoken], arrays["y"][spoken]), 1)
    return counts


def kneser_ney(counts, discount):
    """The probability of each next character. What is discounted goes to those that follow many others."""
    seen = counts > 0
    prior = (seen.sum(axis=0) + 1) / (seen.sum() + TOKENS)
    spare = discount * np.maximum(seen.sum(axis=1, keepdims=True), 1)
    smoothed = np.maximum(counts - discount, 0) + spare * prior
    return smoothed / smoothed.sum(axis=1, keepdims=True)


def score_bigram(probabilities, counts):
    hits = counts[np.arange(TOKENS), probabilities.argmax(axis=1)]
    return {
        "loss": -np.sum(counts * np.log(probabilities)) / counts.sum(),
        "accuracy": hits.sum() / counts.sum(),
    }


def best_bigram(train, test):
    """Its discount is chosen on the held-out lines themselves, which can only flatter it."""
    known, held_out = count_pairs(train), count_pairs(test)
    scores = [score_bigram(kneser_ney(known, discount), held_out) for discount in np.arange(1, 20) / 20]
    return min(scores, key=lambda score: score["loss"])


def main(play):
    train, test = simulation.ClientData.from_play(play, SEQUENCE_LENGTH).train_test_split(0.1, shuffle=False)
    print(f"{len(train.client_ids)} speakers, {count_pairs(test).sum():,.0f} held-out characters")
    for name, score in {"Bigram": best_bigram(train, test), "LSTM": train_lstm(train, test)}.items():
        print(f"{name}: cross-entropy {score['loss']:.3f} nats, accuracy {score['accuracy']:.2%}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
