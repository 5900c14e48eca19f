"""Softmax regression in JAX, trained by federated averaging. Needs `pip install "fedtypes[jax]"`."""

import jax
import jax.numpy as jnp
import numpy as np

import fedtypes as ft

FEATURES, CLASSES, LEARNING_RATE = 8, 3, 0.5
batch_type = ft.to_type({"x": (np.float32, [None, FEATURES]), "y": (np.int32, [None])})


def loss(model, batch):
    log_p = jax.nn.log_softmax(batch["x"] @ model["weights"] + model["bias"])
    return -jnp.mean(jnp.take_along_axis(log_p, batch["y"][:, None], axis=1))


@ft.jax_computation
def create_initial_model():
    return {"weights": jnp.zeros((FEATURES, CLASSES)), "bias": jnp.zeros(CLASSES)}


model_type = create_initial_model.type_signature.result


@ft.jax_computation(model_type, batch_type)
def train_on_one_batch(model, batch):
    gradients = jax.grad(loss)(model, batch)
    return {name: value - LEARNING_RATE * gradients[name] for name, value in model.items()}


@ft.jax_computation(model_type, batch_type)
def compute_loss_on_one_batch(model, batch):
    return loss(model, batch)


@ft.federated_computation(model_type, ft.SequenceType(batch_type))
def train_on_one_client(model, batches):
    return ft.sequence_reduce(batches, model, train_on_one_batch)


@ft.federated_computation(ft.type_at_server(model_type), ft.type_at_clients(ft.SequenceType(batch_type)))
def train_one_round(model, datasets):
    return ft.federated_mean(ft.federated_map(train_on_one_client, (ft.federated_broadcast(model), datasets)))


def main():
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLASSES, FEATURES))

    def examples(count):
        y = rng.integers(CLASSES, size=count)
        return {"x": centres[y] + rng.normal(size=(count, FEATURES)), "y": y}

    datasets = [ft.Dataset.from_tensor_slices(examples(40)).batch(10) for _ in range(5)]
    held_out, model = examples(200), create_initial_model()
    print(train_on_one_batch.type_signature)
    for round_num in range(1, 6):
        model = train_one_round(model, datasets)
        print(f"round {round_num}: held-out loss {compute_loss_on_one_batch(model, held_out):.3f}")


if __name__ == "__main__":
    main()
