"""Every patch of another library, and every use of its private state.

A patch is made once and stays. It hands on whatever isn't fastimg's, so code that doesn't use fastimg runs as it did.
Each file tests what it relies on, and does without the patch if that fails: the results are the same, only slower.
"""
