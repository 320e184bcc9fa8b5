"""Seeing through user code: it runs on stand-ins for the images, which note the calls that have kernels.

Any other use of a stand-in makes it the real image there and then, so the code is always right, and runs once.
"""
