"""What the preload libraries record in llama.cpp, turned into our tables."""
