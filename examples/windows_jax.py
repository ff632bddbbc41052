"""Windows over the hourly series of several sensors, into a JAX model that forecasts six hours ahead."""

import inputs
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import dz

SENSORS, SIZE, START = 8, 48, np.datetime64("2020-01-01T00", "h")

arguments = inputs.parser(__doc__, "2MB").parse_args()
folder, rng, rows = inputs.folder(arguments, "windows"), np.random.default_rng(0), 0
with open(f"{folder}/sensors.csv", "w") as file:
    for count in inputs.blocks(arguments.size, 36):
        hour, sensor = np.divmod(np.arange(rows, rows + count), SENSORS)
        angle = 2 * np.pi * hour / 24 + sensor
        load = 50 + 10 * np.sin(angle) + 4 * np.sin(2 * angle) + rng.normal(0, 1, count)
        heat = 15 + 5 * np.cos(angle) + rng.normal(0, 1, count)
        frame = pd.DataFrame({"time": START + hour, "sensor": sensor, "load": load.round(2), "heat": heat.round(2)})
        frame.to_csv(file, header=not rows, index=False)
        rows += count

# A compact store holds each hour once, and the loader cuts the windows. None crosses a sensor, a gap or the split.
store = (
    dz.read_csv(f"{folder}/sensors.csv")
    .split_at("time", {"val": START + rows // SENSORS * 4 // 5})
    .standardize(["load", "heat"])
    .window(["load", "heat"], SIZE, by="sensor", order="time", max_gap="1h", target="load", horizon=6)
    .cast("target", "float32")
    .select(x=["load", "heat"], y="target")
    .write(f"{folder}/sensors.zarr", "overwrite", compact=True)
)
print(store)


def predict(weights, x):
    return jnp.tanh(x.reshape(len(x), -1) @ weights[0]) @ weights[1]


@jax.jit
def step(weights, x, y):
    gradients = jax.grad(lambda weights: jnp.mean((predict(weights, x) - y) ** 2))(weights)
    return jax.tree.map(lambda weight, gradient: weight - 0.02 * gradient, weights, gradients)


weights = [jnp.asarray(rng.normal(0, 0.1, shape), jnp.float32) for shape in [(2 * SIZE, 16), (16,)]]
loader = store["train"].loader(256, shuffle=True, last_batch="drop")  # One shape, so `step` compiles once.
for epoch in range(1, arguments.epochs + 1):
    for x, y in loader.jax("x", "y"):
        weights = step(weights, x, y)
    batches = store["val"].loader(4096).jax("x", "y")
    errors = sum(jnp.array([((predict(weights, x) - y) ** 2).sum(), ((y - y.mean()) ** 2).sum()]) for x, y in batches)
    print(f"epoch {epoch}: validation R2 {1 - errors[0] / errors[1]:.3f}")
