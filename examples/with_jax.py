"""Train with JAX.

python examples/with_jax.py
"""

import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
from sample_data import PIXELS, write_digits

import memferry as mf

COLUMNS = {"pixels": PIXELS, "label": "label"}


def loss(weights: jax.Array, batch: dict) -> jax.Array:
    chances = jax.nn.log_softmax(batch["pixels"] @ weights)
    return -jnp.take_along_axis(chances, batch["label"][:, None], 1).mean()


@jax.jit
def step(weights: jax.Array, batch: dict) -> jax.Array:
    return weights - jax.grad(loss)(weights, batch)


def main(training: Path, held_out: Path) -> None:
    # With drop_last every batch has one shape, so the step is compiled once.
    loader = mf.Loader(training, 64, columns=COLUMNS, shuffle=True, drop_last=True, framework="jax")
    weights = jnp.zeros((len(PIXELS), 10))
    for _ in range(5):
        for batch in loader:
            weights = step(weights, batch)
    (batch,) = mf.Loader(held_out, 1024, columns=COLUMNS, framework="jax")
    print(f"accuracy {((batch['pixels'] @ weights).argmax(1) == batch['label']).mean():.1%}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(*write_digits(Path(folder)))
