"""`read_images`, and the methods of `Pipeline` for files and images."""

from typing import TYPE_CHECKING, Literal, Self

from dz.api.chain import Chain
from dz.core.arguments import check_int
from dz.steps.files import Folder, LoadFiles
from dz.steps.images import DecodeImage
from dz.steps.selectors import Cols, frozen
from dz.storage import Location, PathLike, StorageOptions

if TYPE_CHECKING:
    from dz.api.pipeline import Pipeline
    from dz.sources.listing import Paths


def read_images(
    pattern: "Paths",
    *,
    max_side: int | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    storage_options: StorageOptions = None,
) -> "Pipeline":
    """A pipeline with one row for each image file, whose bytes are the column `image`.

    Parameters
    ----------
    pattern
        A glob, a folder or a list. Each placeholder becomes a text column: `"photos/{label}/*.jpg"`.
    max_side
        An image with a longer side is scaled down and encoded again, so that it is smaller and decodes faster.
    on_error
        With `"skip"`, a file that is no whole image is listed in `store.skipped`.
    storage_options
        Passed to the fsspec filesystem.

    Examples
    --------
    >>> from PIL import Image
    >>> Image.new("RGB", (64, 48), "red").save("rose-1.png")
    >>> batch = dz.read_images("{label}-*.png").head()
    >>> batch["image"][0][1:4], batch["label"].tolist()
    (b'PNG', ['rose'])
    """
    from dz.api.pipeline import Pipeline
    from dz.sources.images import ImageSource
    from dz.sources.listing import locate

    max_side = None if max_side is None else check_int(max_side, "max_side", 1)
    return Pipeline(ImageSource(locate(pattern, storage_options), max_side, on_error))


class ImageSteps(Chain):
    """From paths to the bytes of files, and from those to pixels."""

    def load_files(
        self,
        cols: Cols,
        *,
        root: PathLike | None = None,
        on_error: Literal["raise", "skip"] = "raise",
        storage_options: StorageOptions = None,
    ) -> Self:
        """Replace text columns of paths by the bytes of those files.

        Parameters
        ----------
        root
            The folder or URL that the paths are relative to, and that none may lead out of. Without it, any path or
            URL is read, and a relative one from the working folder.
        on_error
            With `"skip"`, a row whose file is missing or outside `root` is left out, and listed in `store.skipped`.
        storage_options
            Passed to the fsspec filesystem.

        Examples
        --------
        >>> _ = open("note.txt", "w").write("hello")
        >>> dz.from_numpy({"file": ["note.txt"]}).load_files("file", root=".").head()["file"].tolist()
        [b'hello']
        """
        location = Location.of("." if root is None else root, storage_options)
        return self._then(LoadFiles(frozen(cols), Folder(location, root is not None, storage_options), on_error))

    def decode_image(
        self,
        cols: Cols,
        size: int | tuple[int, int],
        *,
        mode: str = "RGB",
        crop: bool = True,
        on_error: Literal["raise", "skip"] | None = None,
    ) -> Self:
        """Replace bytes columns by their pixels: uint8 of `(height, width, channels)`, upright by EXIF.

        A compact store keeps the bytes, and the loader's threads decode them.

        Parameters
        ----------
        size
            Both sides, or `(height, width)`.
        mode
            `"RGB"`, `"RGBA"`, or `"L"` for grey. Unless it is `"RGBA"`, what is transparent becomes white.
        crop
            Scale each image until it covers `size`, and cut it at the centre. With False, stretch it.
        on_error
            With `"skip"`, a row whose file is no whole image is left out, and listed in `store.skipped`. By default
            it is that of the last `load_files` before this step, or else `"raise"`.

        Examples
        --------
        >>> from PIL import Image
        >>> Image.new("RGB", (64, 48), "red").save("rose.png")
        >>> pixels = dz.read_images("rose.png").decode_image("image", 32).head()["image"]
        >>> pixels.shape, pixels[0, 0, 0].tolist()
        ((1, 32, 32, 3), [255, 0, 0])
        """
        inherited = next((step.on_error for step in reversed(self.steps) if isinstance(step, LoadFiles)), "raise")
        sides = tuple(size) if isinstance(size, list) else size
        return self._then(DecodeImage(frozen(cols), sides, mode, crop, inherited if on_error is None else on_error))
