"""Compiled image kernels. They are serial and release the GIL; threads are the caller's business.

They work on raw addresses. `plan_batch` derives every window and size from the image's own size,
so `run_batch` stays inside any image whose address and size the caller has checked.
"""
