"""What runs on which GPU. Each choice is a plain function of the hardware and the models' configs."""
