"""Many explorations side by side: running them, and comparing what they found."""
