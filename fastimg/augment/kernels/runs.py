"""Draws a mask from COCO's run lengths.

pycocotools draws pixel by pixel and column by column, which with the transpose takes longer than all the transforms.
"""

import numpy as np


def draw_mask(text: np.ndarray, rows: np.ndarray, columns: np.ndarray, mask: np.ndarray) -> bool:
    """`text` is the runs in COCO's compressed form. Returns whether they cover the source exactly.

    Source row `y` becomes the mask's rows from `rows[y]` up to `rows[y + 1]`, and likewise for columns.
    """
    height, pixels = len(rows) - 1, (len(rows) - 1) * (len(columns) - 1)
    mask[:] = 0
    at = start = runs = last = before_last = 0
    while at < len(text):
        # A number is groups of five bits, lowest first. From the fourth on, it is the change from two runs back.
        length, shift, group = 0, 0, 32
        while group & 32:
            if at == len(text) or shift > 55:
                return False
            group = np.int64(text[at]) - 48
            length, shift, at = length | (group & 31) << shift, shift + 5, at + 1
        length += (before_last if runs > 2 else 0) - ((group & 16) << shift >> 4)
        if not 0 <= length <= pixels - start:
            return False
        stop = start + length
        # Runs go down the columns. Only their ends are marked here, as rows are quicker to fill.
        for x in range(start // height, (stop + height - 1) // height if runs % 2 else 0):
            for y in (rows[max(start - x * height, 0)], rows[min(stop - x * height, height)]):
                for column in range(columns[x], columns[x + 1] if y < len(mask) else 0):
                    mask[y, column] ^= 1
        start, runs, last, before_last = stop, runs + 1, length, last
    for y in range(1, len(mask)):
        above, line = mask[y - 1], mask[y]
        for x in range(len(line)):
            line[x] ^= above[x]
    return start == pixels
