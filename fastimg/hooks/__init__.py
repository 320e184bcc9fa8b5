"""Every patch of another library, and every use of its private state.

A patch is installed once and never removed. It forwards every call that isn't for fastimg, so other code is unaffected.
Each file self-tests what it relies on. If a test fails, that patch is skipped: the results are the same, only slower.
"""
