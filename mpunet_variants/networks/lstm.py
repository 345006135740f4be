"""A ConvLSTM over two inputs, unrolled into plain layers, which skips the first step's zero state."""

from typing import Any

from mpunet_variants.networks.backend import keras, layers, ops

GATES = 4  # input, forget, candidate, output


def hard_gate(z: Any) -> Any:
    """The hard sigmoid of Keras 2 and of ONNX. Keras 3's has another slope."""
    return ops.clip(0.2 * z + 0.5, 0, 1)


class Gates(keras.layers.Layer):
    """Split the channels into one tensor for each gate."""

    def call(self, z: Any) -> list[Any]:
        return list(ops.split(z, GATES, axis=-1))

    def compute_output_shape(self, shape: tuple[Any, ...]) -> list[tuple[Any, ...]]:
        return [(*shape[:-1], shape[-1] // GATES)] * GATES


def two_step_lstm(first: Any, second: Any, filters: int) -> Any:
    """Return the last hidden state. The weights are those of Keras's `ConvLSTM2D`: kernel, bias, recurrent kernel."""

    def open_forget_gate(shape: tuple[int], dtype: Any = None) -> Any:
        return ops.cast(ops.arange(shape[0]) // filters == 1, dtype or "float32")

    def gated(z: Any, value: Any) -> Any:
        return layers.Multiply()([layers.Activation(hard_gate)(z), value])

    def tanh(z: Any) -> Any:
        return layers.Activation("tanh")(z)

    shape = GATES * filters, 3, 1, "same"
    of_input = layers.Conv2D(*shape, kernel_initializer="he_normal", bias_initializer=open_forget_gate)
    of_state = layers.Conv2D(*shape, kernel_initializer="orthogonal", use_bias=False)
    admit, _, candidate, emit = Gates()(of_input(first))
    cell = gated(admit, tanh(candidate))
    admit, keep, candidate, emit = Gates()(layers.Add()([of_input(second), of_state(gated(emit, tanh(cell)))]))
    return gated(emit, tanh(layers.Add()([gated(keep, cell), gated(admit, tanh(candidate))])))
