"""The instructions that the kernels run. A program is a float64 table with a line for each."""

# Columns of a line: what to do, the form of the result, where its constants start, which random
# stream it draws from (a mask's program shares its image's), and its arguments.
CODE, ITEM_SIZE, CHANNELS, CONSTANTS, STREAM, ARGS = range(6)
LINE_WIDTH = ARGS + 8

# Arguments: height, width
CENTRE_CROP, RANDOM_CROP = 1, 2
# Arguments: least and most area as a share, least and most aspect ratio, and for ERASE: chance, is noise
AREA_CROP, ERASE = 3, 4
# Arguments: chance
FLIP_X, FLIP_Y = 5, 6
# Arguments: left, top, right, bottom, least height, least width, whether a shortfall is split, mode
PAD = 7
# Arguments: height, width, shorter side, most for the longer side (each 0 if unused), filter, style,
# and whether a mostly vertical shrink goes down before it goes across
RESIZE = 8
# Arguments: style
GREY = 9
# uint8 through a table of results for each channel, or through a formula that gives the same
TABLE, FORMULA = 10, 11
# From float32. Arguments of NARROW: the type to make
NORMALIZE, NARROW = 12, 13

# What a line comes to for one image. SKIP does nothing, and every crop becomes WINDOW.
SKIP, WINDOW = 0, 14
KIND, TOP, LEFT, HEIGHT, WIDTH = range(5)

PADDING_MODES = ("constant", "edge", "reflect", "symmetric")
CONSTANT, EDGE, REFLECT, SYMMETRIC = range(4)
FILTERS = ("nearest", "nearest-exact", "bilinear", "bicubic")
NEAREST, NEAREST_EXACT, BILINEAR, BICUBIC = range(4)
# Pillow and torch differ in where they sample and how they round.
PILLOW, TORCH, TORCH_ALIASED, TORCH_V1 = range(4)
NARROW_TYPES = ("uint8", "float16", "bfloat16")
TO_UINT8, TO_FLOAT16, TO_BFLOAT16 = range(3)

MOST_SIDE = 1 << 24
"""Keeps every product of sizes far inside 64 bits."""
PERIOD = 384
"""Constants for each channel are repeated to this length, a multiple of 1, 2, 3, 4 and of any vector."""
