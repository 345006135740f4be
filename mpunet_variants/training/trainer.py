"""One network and its optimiser."""

import numpy as np

from mpunet_variants.errors import MpvError
from mpunet_variants.inference.model_file import packed
from mpunet_variants.networks.assembly import assemble
from mpunet_variants.networks.backend import has_bfloat16, keras, ops
from mpunet_variants.networks.onnx_export import to_onnx
from mpunet_variants.settings.schema import Settings
from mpunet_variants.support.machine import cores, free_memory
from mpunet_variants.training.batches import Batch, confusion_of
from mpunet_variants.training.checkpoint import Exported
from mpunet_variants.training.losses import segmentation_loss
from mpunet_variants.training.optimizers import ConvMuon

# A step's measured peak is 1.4 (UNet3+) to 1.9 (UNet) times the size of all layers' outputs.
ACTIVATION_COPIES = 2
WEIGHT_COPIES = 16  # gradients, moments, the best weights, a checkpoint, and the graph while it is exported


class OutOfMemoryError(Exception):
    """The device could not hold the batch; the weights are unchanged."""


class Trainer:
    def __init__(self, settings: Settings, *, mixed_precision: bool = False) -> None:
        self.settings, training = settings, settings.training
        keras.backend.clear_session()  # or the graphs of earlier folds pile up
        keras.utils.set_random_seed(settings.seed)
        policy = keras.config.dtype_policy()
        is_sharded = keras.backend.backend() == "tensorflow" and not mixed_precision
        on_cpu = "mixed_bfloat16" if is_sharded and has_bfloat16() else "float32"
        keras.config.set_dtype_policy("mixed_float16" if mixed_precision else on_cpu)
        try:
            self.network = assemble(settings.network, settings.input_channels, settings.data.class_count)
        finally:
            keras.config.set_dtype_policy(policy)
        options = {"learning_rate": training.learning_rate, "weight_decay": training.weight_decay or None}
        if training.optimizer == "muon":
            self._optimizer = ConvMuon(beta_2=0.99, **options)
        else:
            self._optimizer = keras.optimizers.Adam(epsilon=1e-8, **options)
        optimizer = keras.optimizers.LossScaleOptimizer(self._optimizer) if mixed_precision else self._optimizer
        optimizer.build(self.network.trainable_variables)
        # XLA is slower than oneDNN on a CPU; JAX has nothing else.
        compiled = keras.backend.backend() == "jax"
        loss = segmentation_loss(training.dice_weight)
        self.network.compile(optimizer, loss, jit_compile=compiled, auto_scale_loss=False)
        self._variables = [*self.network.variables, *optimizer.variables]
        self._runner = self.network
        if is_sharded:
            from mpunet_variants.training.sharded import ShardedNetwork  # Deferred: it needs TensorFlow.

            self._runner = ShardedNetwork(self.network, training.dice_weight, cores())

    def step(self, batch: Batch, learning_rate: float) -> float:
        self._optimizer.learning_rate = learning_rate
        try:
            return float(self._runner.train_on_batch(*batch))
        except Exception as error:  # each back end has its own class
            if any(sign in f"{type(error).__name__} {error}".lower() for sign in ("exhausted", "out of memory")):
                raise OutOfMemoryError from error
            raise

    def scores(self, batch: Batch) -> tuple[np.ndarray, float]:
        """Pixel counts, (true class, predicted class), and the loss."""
        pixels, soft_labels = batch
        probabilities = np.asarray(self._runner.predict_on_batch(pixels))
        return confusion_of(soft_labels, probabilities), float(self.network.loss(soft_labels, probabilities))

    def state(self) -> list[np.ndarray]:
        """Everything that the next step depends on."""
        return _finite([ops.convert_to_numpy(variable) for variable in self._variables])

    def exported(self) -> Exported:
        return Exported(to_onnx(self.network), packed(_finite(self.network.get_weights())))

    def restore(self, state: list[np.ndarray]) -> None:
        for variable, value in zip(self._variables, state, strict=True):
            variable.assign(value)

    def batch_that_fits(self, size: int, free_bytes: int | None = None) -> int:
        """Lower `size` by 2 until a step fits in memory: on a CPU, running out kills the process."""
        free_bytes = free_bytes or free_memory()
        crop = self.settings.crop
        every_layer = keras.Model(self.network.input, [layer.output for layer in self.network.operations])
        outputs = every_layer.compute_output_spec(keras.KerasTensor((1, crop, crop, self.settings.input_channels)))
        values = sum(np.prod([side or 1 for side in output.shape]) for output in keras.tree.flatten(outputs))
        while 4 * (ACTIVATION_COPIES * values * size + WEIGHT_COPIES * self.network.count_params()) > free_bytes:
            size = smaller_batch(size)
        return size


def smaller_batch(size: int) -> int:
    if size == 1:
        raise MpvError("Not even one slice fits in memory. Lower planes.crop or network.width in config.yaml.")
    return max(1, size - 2)


def non_finite() -> MpvError:
    return MpvError(
        "The loss became non-finite (NaN or infinite); any earlier checkpoint and model are kept. "
        "Lower training.learning_rate in config.yaml, and train again with --restart."
    )


def _finite(arrays: list[np.ndarray]) -> list[np.ndarray]:
    if not all(np.isfinite(array).all() for array in arrays):
        raise non_finite()
    return arrays
