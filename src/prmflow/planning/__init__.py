"""What runs on which card. Each choice is a plain function of the hardware and the models' configs."""
