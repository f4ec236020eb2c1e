"""What runs where: processors, GPUs, number formats and the memory plan."""
