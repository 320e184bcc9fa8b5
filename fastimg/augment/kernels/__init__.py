"""Compiled code that ops share. All of it is serial and releases the GIL; threads are the caller's business.

It works on raw addresses. The planner checks every window and size against the image's own size,
so the executor stays inside any image whose address and size the caller has checked.
"""
