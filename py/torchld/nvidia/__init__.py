"""What is known of NVIDIA's GPUs and drivers."""
