"""Word concreteness ratings, in the layout of Brysbaert, Warriner and Kuperman (2014)."""

from mql_tf.errors import MqlError
from mql_tf.io import files
from tfrecords_builder.annotations.tables import read_table


def read_ratings(path: files.PathLike, encoding: str = "auto") -> dict[str, float]:
    """Returns each word's rating, from 1 to 5, from the columns `Word` and `Conc.M`."""
    table = read_table(path, ["word", "conc_m"], encoding=encoding)
    if not {"word", "conc_m"} <= set(table.columns) or not table.rows:
        raise MqlError(f"{path} needs rows under the columns Word and Conc.M.")
    ratings = {}
    for row in table.rows:
        word = str(row.cells.get("word") or "").strip().casefold()
        if row.error or not word:
            raise MqlError(f"{row.location}: {row.error or 'the word is empty'}.")
        text = str(row.cells.get("conc_m"))
        try:
            rating = float(text.replace(",", "."))  # A comma is always a decimal separator.
        except ValueError:
            rating = 0.0
        if not 1 <= rating <= 5:
            raise MqlError(f"{row.location}: the rating {text!r} is not a number from 1 to 5.")
        ratings[word] = rating
    return ratings
