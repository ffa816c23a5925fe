"""What reinforcement learning needs beside generation: new weights, pauses and sleep."""
