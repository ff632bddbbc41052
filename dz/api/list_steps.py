"""The methods of `Pipeline` that make lists, or make dense rows of them."""

from typing import Any, Literal, Self

from dz.api.chain import Chain
from dz.steps import lists, pack, tokenize
from dz.steps.selectors import Cols, frozen


class ListSteps(Chain):
    """Each method returns a new pipeline. Its result keeps the column's name."""

    def tokenize(self, cols: Cols, tokenizer: Any, *, max_length: int | None = None) -> Self:
        """Turn text into lists of int32 token ids, with the tokenizer's special tokens and no padding.

        The store keeps the tokenizer, so workers, appends and serving download nothing.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        tokenizer
            A `tokenizers.Tokenizer`, the path of a `tokenizer.json`, or a name on the Hugging Face hub.
        max_length
            The most tokens in a row, special ones included. By default, the tokenizer's own limit if it has one.

        Examples
        --------
        >>> from tokenizers import Tokenizer, models, pre_tokenizers
        >>> words = Tokenizer(models.WordLevel({"?": 0, "to": 1, "be": 2}, unk_token="?"))
        >>> words.pre_tokenizer = pre_tokenizers.Whitespace()
        >>> dz.from_numpy({"text": ["to be or not", "be"]}).tokenize("text", words).head()["text"]
        dz.Ragged([[1, 2, 0, 0], [2]], dtype=int32)
        """
        return self._then(tokenize.Tokenize(frozen(cols), tokenize.TokenizerSource.of(tokenizer), max_length))

    def split_text(self, cols: Cols, separator: str | None) -> Self:
        """Cut text into lists of text. An empty cell is an empty list.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        separator
            As for `str.split`: None stands for any run of white space.

        Examples
        --------
        >>> dz.from_numpy({"tags": ["a|b", ""]}).split_text("tags", "|").head()["tags"].tolist()
        [['a', 'b'], []]
        """
        return self._then(lists.SplitText(frozen(cols), separator))

    def multi_hot(
        self,
        cols: Cols,
        *,
        separator: str | None = None,
        min_count: int | None = None,
        max_categories: int | None = None,
    ) -> Self:
        """As `one_hot`, with a 1 for each of a list's items. Those that train does not have are left out.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        separator
            What parts the items, where a column is text such as `a|b`.
        min_count
            Leave out the items that occur fewer times than this.
        max_categories
            Keep only so many, the most frequent.

        Examples
        --------
        >>> dz.from_numpy({"tags": ["a|c", "", "b"]}).multi_hot("tags", separator="|").head()["tags"].tolist()
        [[1.0, 0.0, 1.0], [0.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
        """
        step = lists.MultiHotEncode(
            frozen(cols), max_categories=max_categories, min_count=min_count, separator=separator
        )
        return self._then(step)

    def pad(self, cols: Cols, length: int, *, value: Any = 0, side: Literal["right", "left"] = "right") -> Self:
        """Make lists dense, and add the bool column `<name>_mask`, which is true at their items.

        To pad each batch only to its own longest row, use the loader's `pad=` instead.

        Parameters
        ----------
        cols
            A name, a list of names, or a selector.
        length
            That of every row.
        value
            What fills a short row. For text, the default stands for `""`.
        side
            Where a row is cut or filled: `"left"` keeps the end of a long one.

        Examples
        --------
        >>> rows = dz.from_numpy({"x": dz.Ragged.from_rows([[1, 2, 3], [4]])}).pad("x", 2, side="left").head()
        >>> rows["x"].tolist(), rows["x_mask"].tolist()
        ([[2, 3], [0, 4]], [[True, True], [False, True]])
        """
        return self._then(lists.Pad(frozen(cols), length, value, side))

    def pack(self, column: str, length: int, *, separator: int | None = None) -> Self:
        """Put each split's lists end to end, and cut them into dense rows, as for a language model.

        It adds the int32 column `<name>_segment`, which numbers the lists within each row from 0. Other columns are
        left out, and so is the rest of a split that fills no row.

        Parameters
        ----------
        column
            A list of numbers.
        length
            That of every row.
        separator
            What follows each list, such as the id of an end-of-text token.

        Examples
        --------
        >>> rows = dz.from_numpy({"x": dz.Ragged.from_rows([[1], [2, 3, 4], [5]])}).pack("x", 3, separator=0).head()
        >>> rows["x"].tolist(), rows["x_segment"].tolist()
        ([[1, 0, 2], [3, 4, 0]], [[0, 0, 1], [0, 0, 0]])
        """
        return self._then(pack.Pack(column, length, separator))
