"""What any large program needs from the operating system: cores, memory, locks, threads and the terminal."""
