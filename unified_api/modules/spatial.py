"""The base class of the convolution and pooling layers, which adapts PyTorch's layout to our ops.

The layers take channels first, with or without a batch axis, and have one or two spatial axes. The
ops take only batches of images with channels last. So a signal is treated as an image of one row.
"""

from collections.abc import Callable
from typing import Any, ClassVar

from unified_api.core import Data, Tensor
from unified_api.modules import checks
from unified_api.modules.module import Module
from unified_api.ops.manipulation import permute_dims


class SpatialLayer(Module):
    """A layer that works on signals or on images."""

    _spatial_axes: ClassVar[int] = 2  # 1 for signals, and 2 for images

    def _apply_to_images(
        self, f: Callable[[Tensor], Tensor], x: Data, channels: int | None = None
    ) -> Tensor:
        """Apply `f`, which maps `(batch, height, width, channels)` to the same layout, to an input.

        `channels` is the number of channels that the input must have, or `None` for any number.
        """
        axes = self._spatial_axes
        is_signal = axes == 1
        spatial_names = "length" if is_signal else "height, width"
        x = checks.input_tensor(
            self,
            x,
            ranks=(axes + 1, axes + 2),
            axis=-axes - 1,
            size=channels,
            expected=f"([batch,] {channels or 'channels'}, {spatial_names})",
        )
        has_batch = x.ndim == axes + 2
        images = x if has_batch else x[None]
        if is_signal:
            images = images[:, :, None]
        y = f(permute_dims(images, (0, 2, 3, 1)))
        y = permute_dims(y, (0, 3, 1, 2))
        if is_signal:
            y = y[:, :, 0]
        return y if has_batch else y[0]

    def _for_images(self, option: tuple[Any, ...], for_height: Any = 1) -> tuple[Any, ...]:
        """Return an option as a pair for height and width. A signal's height gets `for_height`."""
        return option if self._spatial_axes == 2 else (for_height, *option)
