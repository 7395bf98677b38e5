"""Interchangeable implementations of the spectrogram and the 3x3 convolution.

In Winograd's F(4x4, 3x3) (Lavin and Gray, 2016), each 4x4 block of outputs needs a 6x6 tile of inputs. Once
tile and kernel are transformed, the convolution is 36 matrix products over the channels. Height and width
must be multiples of 4.
"""

import dataclasses
from collections.abc import Callable

import numpy as np
import tensorflow as tf

_FRAMES_PER_CHUNK = 2000
# With fewer channels, the transforms' overhead exceeds Winograd's speedup, which is lower in bfloat16.
_MIN_WINOGRAD_CHANNELS = {tf.float32: 64, tf.bfloat16: 128}
# The finite interpolation points. Their rounding error is lower than that of the usual 1 and 2, and the
# entries of _TILE_MATRIX and _BLOCK_MATRIX are exact in bfloat16.
_POINTS = np.array([0, 0.625, -0.625, 1.5, -1.5])


@dataclasses.dataclass(frozen=True)
class Kernels:
    """TensorFlow's built-in ops. `dtype` applies to the activations; weights stay float32."""

    dtype: tf.DType = tf.float32
    noise_floor: float = 0.0  # the RMS of white noise whose mean power is added to every spectrum

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        """Convolves [windows, height, width, channels] with [3, 3, channels, filters]."""
        return tf.nn.conv2d(x, kernel, 1, "SAME")

    def compute_spectrogram(
        self,
        waveform: tf.Tensor,
        window_samples: int,
        hop_samples: int,
        fft_samples: int,
        to_bands: Callable[[tf.Tensor], tf.Tensor],
    ) -> tf.Tensor:
        """Maps [samples] to [frames, bands], with uncentred frames and a periodic Hann window.

        `to_bands` takes the power [frames, frequencies]. Long audio is processed in chunks, to bound memory.
        """

        def write_chunk(index: tf.Tensor, chunks: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
            start = index * _FRAMES_PER_CHUNK * hop_samples
            samples = waveform[start : start + (_FRAMES_PER_CHUNK - 1) * hop_samples + window_samples]
            spectrum = tf.signal.stft(samples, window_samples, hop_samples, fft_samples)
            # Several times faster than tf.abs, which guards against an overflow that audio cannot cause.
            power = tf.square(tf.math.real(spectrum)) + tf.square(tf.math.imag(spectrum))
            return index + 1, chunks.write(index, to_bands(power + self.compute_floor_power(window_samples)))

        frame_count = 1 + (tf.size(waveform) - window_samples) // hop_samples
        chunk_count = (frame_count + _FRAMES_PER_CHUNK - 1) // _FRAMES_PER_CHUNK
        band_count = to_bands(tf.zeros([1, fft_samples // 2 + 1])).shape[1]
        chunks = tf.TensorArray(tf.float32, chunk_count, infer_shape=False, element_shape=[None, band_count])
        _, chunks = tf.while_loop(
            lambda index, _: index < chunk_count, write_chunk, (0, chunks), parallel_iterations=1
        )
        return chunks.concat()

    def compute_floor_power(self, window_samples: int) -> float:
        return self.noise_floor**2 * 3 / 8 * window_samples  # the mean square of a Hann window is 3/8


DEFAULT_KERNELS = Kernels()


@dataclasses.dataclass(frozen=True)
class ScoringKernels(Kernels):
    """Winograd's method for the forward pass only, in float32 and with built-in ops."""

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        is_wide = x.shape[-1] >= _MIN_WINOGRAD_CHANNELS[tf.float32]
        return _convolve_winograd(x, kernel) if is_wide else super().convolve(x, kernel)


@dataclasses.dataclass(frozen=True)
class WinogradKernels(Kernels):
    """For training on a CPU. In bfloat16 only the backward pass uses Winograd's method: in the forward
    pass, its larger rounding error would change which ReLUs are active and which inputs are the maxima.
    """

    def convolve(self, x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
        if x.shape[-1] < _MIN_WINOGRAD_CHANNELS[self.dtype]:
            return super().convolve(x, kernel)
        run_forward = _convolve_winograd if self.dtype == tf.float32 else super().convolve

        @tf.custom_gradient
        def convolve(x: tf.Tensor, kernel: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], object]]:
            return run_forward(x, kernel), lambda upstream: _compute_winograd_gradients(x, kernel, upstream)

        return convolve(x, kernel)


def _compute_transform_matrices() -> list[np.ndarray]:
    """Returns the three Toom-Cook matrices, as Kronecker products that transform both axes at once."""
    basis = [np.poly(np.delete(_POINTS, index)) for index in range(len(_POINTS))]  # unscaled Lagrange basis
    tile = np.array([*(np.append(row[::-1], 0) for row in basis), np.poly(_POINTS)[::-1]])
    kernel, block = (np.vstack([np.vander(_POINTS, n, increasing=True), np.eye(n)[-1]]) for n in (3, 4))
    kernel[:-1] /= np.array([[np.polyval(row, point)] for row, point in zip(basis, _POINTS, strict=True)])
    return [np.kron(matrix, matrix) for matrix in (tile, kernel, block)]


_TILE_MATRIX, _KERNEL_MATRIX, _BLOCK_MATRIX = _compute_transform_matrices()  # [36, 36], [36, 9], [36, 16]


def _convolve_winograd(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    return _assemble_image(tf.matmul(_transform_tiles(x), _apply_transform(_KERNEL_MATRIX, kernel)), x.shape)


def _compute_winograd_gradients(x: tf.Tensor, kernel: tf.Tensor, upstream: tf.Tensor) -> list[tf.Tensor]:
    """Returns the gradients of `x` and `kernel`. Both are convolutions of `upstream`, and reuse its tiles."""
    flipped_matrix = _KERNEL_MATRIX[:, ::-1]
    tiles = _transform_tiles(tf.ensure_shape(upstream, [*x.shape[:-1], kernel.shape[-1]]))
    # Otherwise these would be computed during the forward pass, and stay in memory until the backward pass.
    with tf.control_dependencies([upstream]):
        weights, blocks = _apply_transform(flipped_matrix, kernel), _transform_blocks(x)
    kernel_gradient = _apply_transform(flipped_matrix.T, tf.matmul(blocks, tiles, transpose_a=True))
    input_gradient = _assemble_image(tf.matmul(tiles, weights, transpose_b=True), x.shape)
    return [input_gradient, tf.reshape(kernel_gradient, kernel.shape)]


def _apply_transform(matrix: np.ndarray, x: tf.Tensor) -> tf.Tensor:
    """Maps [input positions, ..., channels] to [output positions, flattened middle axes, channels]."""
    product = tf.matmul(tf.constant(matrix, x.dtype), tf.reshape(x, [matrix.shape[1], -1]))
    return tf.reshape(product, [matrix.shape[0], -1, x.shape[-1]])


def _transform_tiles(image: tf.Tensor) -> tf.Tensor:
    """Returns the transformed overlapping 6x6 tiles, [36, tiles, channels]."""
    _, height, width, channels = image.shape
    padded = tf.pad(tf.reshape(image, [-1, height, width * channels]), [[0, 0], [1, 1], [channels, channels]])
    rows, columns = (np.arange(6)[:, None] + np.arange(0, size, 4) for size in (height, width))
    offsets = (rows[:, None, :, None] * (width + 2) + columns[None, :, None, :]).reshape(36, 1, -1)
    starts = tf.range(tf.shape(image)[0])[:, None] * ((height + 2) * (width + 2))
    return _apply_transform(_TILE_MATRIX, tf.gather(tf.reshape(padded, [-1, channels]), starts + offsets))


def _transform_blocks(image: tf.Tensor) -> tf.Tensor:
    """Returns the transformed disjoint 4x4 blocks, [36, tiles, channels]."""
    _, _, width, channels = image.shape
    blocks = tf.transpose(tf.reshape(image, [-1, 4, width // 4, 4, channels]), [1, 3, 0, 2, 4])
    return _apply_transform(_BLOCK_MATRIX, blocks)


def _assemble_image(products: tf.Tensor, input_shape: tf.TensorShape) -> tf.Tensor:
    """Maps [36, tiles, channels] to [windows, height, width, channels]."""
    (_, height, width, _), channels = input_shape, products.shape[-1]
    blocks = tf.reshape(_apply_transform(_BLOCK_MATRIX.T, products), [4, 4, -1, width // 4, channels])
    return tf.reshape(tf.transpose(blocks, [2, 0, 3, 1, 4]), [-1, height, width, channels])
