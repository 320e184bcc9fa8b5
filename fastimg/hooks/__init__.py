"""Every patch of another library, and every use of its private state."""
